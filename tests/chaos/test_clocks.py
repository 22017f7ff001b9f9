"""Any one machine's wall clock, an hour out either way, while owners are lost."""

import pytest

from coordinator import Fence, Fenced
from coordinator.chaos.checker.verdict import judge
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

    async def storm(world, end):
        first, *_, last = world.replicas
        [leader] = [link for link, runner in world.workers.items() if runner.role == "leader"]
        links = {"client": world.client, "worker": leader, "replica": first}
        clocks = {name: link.process.clock for name, link in links.items()}
        clock = {**clocks, "runtime": world.runtime_clock, "broker": world.network.clock}[machine]
        clock.wall_error_ms = sign * HOUR_MS
        paused = last.process
        paused.pause()
        await world.clock.sleep(2 * world.history.lease_s)
        paused.resume()
        await world.clock.sleep(world.history.lease_s)
        clock.wall_error_ms = 0

    monkeypatch.setattr(Fence, "accept", noting_refusals)
    history, _ = simulate(1, storm)
    verdict = judge(history)
    assert (verdict.violations, verdict.met["replica_ended: expired"] > 0) == ([], True)
    by_the_cell = {call.reason for call in history.calls} & {"expired", "clock_ahead"}
    assert by_the_cell | by_runtimes == ({refusal} if refusal else set())


def test_a_worker_that_takes_the_cell_with_a_fast_clock_expires_no_command():
    async def storm(world, end):
        for link in list(world.workers):
            world.kill(link)
        while not world.workers:
            await world.clock.sleep(0.001)
        for link in world.workers:
            link.process.clock.wall_error_ms = HOUR_MS
        [fast, *_] = world.workers.values()
        fast.control.assign(True)
        while fast.role != "leader":
            await world.clock.sleep(0.1)
        await world.clock.sleep(30)

    history, _ = simulate(1, storm)
    assert judge(history).violations == []
    assert "expired" not in {call.reason for call in history.calls}
