"""Any one machine's wall clock, an hour out either way, while owners are lost."""

import pytest

from coordinator import Fence, Fenced
from coordinator.chaos.checker.check import check_history
from coordinator.chaos.simulation.faults import HOUR_MS
from coordinator.chaos.simulation.run import simulate


@pytest.mark.parametrize(
    ("machine", "sign", "refusal"),
    [
        ("client", 1, "clock_ahead"),
        ("client", -1, "expired"),
        ("worker", 1, None),
        ("worker", -1, None),
        ("broker", 1, None),
        ("broker", -1, None),
        ("replica", 1, None),
        ("replica", -1, None),
        ("runtime", 1, "wall clock"),
        ("runtime", -1, None),
    ],
)
def test_never_two_owners_and_whatever_is_refused_names_the_clock(
    monkeypatch, machine, sign, refusal
):
    by_runtimes, accept = set(), Fence.accept

    def noting_refusals(fence, *tokens):
        try:
            return accept(fence, *tokens)
        except Fenced as error:
            by_runtimes.update(["wall clock"] if "wall clock" in str(error) else [])
            raise

    async def nemesis(cluster, end):
        first, *_, last = cluster.replicas
        [leader] = [node for node, runner in cluster.workers.items() if runner.role == "leader"]
        nodes = {"client": cluster.client, "worker": leader, "replica": first}
        clocks = {name: node.process.clock for name, node in nodes.items()}
        clock = {**clocks, "runtime": cluster.runtime_clock, "broker": cluster.network.clock}[
            machine
        ]
        clock.wall_error_ms = sign * HOUR_MS
        paused = last.process
        paused.pause()
        await cluster.clock.sleep(2 * cluster.history.lease_s)
        paused.resume()
        await cluster.clock.sleep(cluster.history.lease_s)
        clock.wall_error_ms = 0

    monkeypatch.setattr(Fence, "accept", noting_refusals)
    history, _ = simulate(2, nemesis)
    verdict = check_history(history)
    assert (verdict.violations, verdict.counts["replica_ended: expired"] > 0) == ([], True)
    by_the_cell = {call.reason for call in history.calls} & {"expired", "clock_ahead"}
    assert by_the_cell | by_runtimes == ({refusal} if refusal else set())


def test_a_worker_that_takes_the_cell_with_a_fast_clock_expires_no_command():
    async def nemesis(cluster, end):
        for node in list(cluster.workers):
            cluster.kill(node)
        while not cluster.workers:
            await cluster.clock.sleep(0.001)
        for node in cluster.workers:
            node.process.clock.wall_error_ms = HOUR_MS
        [fast, *_] = cluster.workers.values()
        fast.control.assign(True)
        while fast.role != "leader":
            await cluster.clock.sleep(0.1)
        await cluster.clock.sleep(30)

    history, _ = simulate(1, nemesis)
    assert check_history(history).violations == []
    assert "expired" not in {call.reason for call in history.calls}
