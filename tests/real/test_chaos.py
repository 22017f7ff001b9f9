"""`chaos run`, and the faults as users' own tests get them."""

import asyncio
import sys
from contextlib import aclosing, asynccontextmanager, suppress

import pytest

from coordinator import Authority, Config, Phase, Replica, Unavailable
from coordinator.chaos.real import deployment
from coordinator.chaos.real.lab import FaultBypassed
from coordinator.chaos.real.scenarios import SCENARIOS, WITH_A_SUPERVISOR, WITH_AGENTS
from coordinator.tasks import background
from coordinator.transport.kafka.bus import KafkaBus
from coordinator.transport.ports import Message, Topic
from tests.real.conftest import coordinator_json, until
from tests.sdk.conftest import Recorder


@asynccontextmanager
async def serving(lab, *sandboxes):
    handler = Recorder()
    async with (
        Authority.connect(lab.config("gateway"), timeout=120) as authority,
        Replica.connect(lab.config("mine"), timeout=120) as replica,
        background(replica.serve(handler)),
    ):
        for sandbox in sandboxes:
            await authority.admit(sandbox)
        await until(lambda: len(handler.usable()) == len(sandboxes))
        yield authority, handler


@pytest.mark.long
def test_a_run_from_the_command_line(tmp_path):
    names = [scenario["name"] for scenario in coordinator_json("chaos", "list")]
    assert names == [*SCENARIOS, "mixed", *WITH_AGENTS, *WITH_A_SUPERVISOR]
    options = "--scenario", "kill-both", "--duration", 6, "--lease", 4, "--seed", 1, "--rate", 20
    done = coordinator_json("chaos", "run", *options, cwd=tmp_path)
    assert (done["ok"], done["violations"], done["faults"] >= 2) == (True, 0, True)
    assert "kill: worker-" in (tmp_path / "chaos-report.html").read_text()


@pytest.mark.lab(workers=0)
async def test_each_direction_is_blocked_on_its_own_and_for_one_party_alone(lab):
    def bus(party):
        kafka = Config.load(lab.config(party)).kafka
        return aclosing(KafkaBus(kafka.model_copy(update={"timeout_ms": 1000})))

    async def landed(count):
        return (await other.bounds(Topic.COMMANDS, 0))[1] >= count

    message, sent = [Message(Topic.COMMANDS, 0, b"x")], 0
    async with bus("mine") as mine, bus("other") as other, mine.writer() as writer:
        for inject, direction, during, afterwards in (
            (lab.cut, "up", 0, 0),
            (lab.cut, "down", 1, 1),
            (lab.blackhole, "up", 0, 1),
            (lab.blackhole, "down", 1, 1),
        ):
            [sent] = await until(lambda: writer.send(message))
            async with inject("mine", "kafka", direction) as fault:
                with pytest.raises(Unavailable):
                    await writer.send(message)
                await until(lambda count=sent + 1 + during: landed(count))
                assert not await landed(sent + 2 + during)
            await until(lambda count=sent + 1 + afterwards: landed(count))
            assert fault.proof.startswith("it met")
        async with lab.delay("mine", "kafka", 5):
            with pytest.raises(Unavailable):
                await mine.bounds(Topic.COMMANDS, 0)
    await until(lambda: asyncio.all_tasks() == {asyncio.current_task()})
    async with lab.cut("mine", "redis") as idle:
        pass
    assert idle.proof is None


@pytest.mark.lab(workers=0)
async def test_a_client_that_follows_the_advertised_address_is_detected(lab, monkeypatch):
    monkeypatch.setattr(deployment, "kafka_address", lambda port: b"nothing to replace")
    lab.start("mine", [sys.executable, "-m", "coordinator", "replica", "run", "--name", "mine"])
    assert not await lab._advertises_only_its_proxy("mine")
    await until(lambda: lab._bypasses_proxy("mine", "kafka"))
    with pytest.raises(FaultBypassed, match="bypasses its proxy"):
        async with lab.blackhole("mine", "kafka"):
            pass


@pytest.mark.lab(lease=4, workers=1)
async def test_a_replica_whose_renewals_vanish_stops_and_comes_back(lab):
    async with serving(lab, "box") as (authority, handler):
        async with lab.blackhole("mine", "kafka", "up") as fault:
            await until(lambda: handler.cancelled)
            await authority.wait_for("box", Phase.PENDING)
        await until(lambda: handler.usable() == [("box", 2)])
        async with lab.roll_back_redis() as rollback:
            await authority.revise("box")
            await authority.wait_for("box")
        async with lab.flush_redis() as flush, lab.pause(lab.leader()) as pause:
            await until(lambda: lab._processes[lab.leader()].paused)
        async with lab.stop_redis() as outage:
            await authority.revoke("box", generation="1")
        await until(lambda: authority.wait_for("box", Phase.STOPPED))
        assert all(done.proof for done in (fault, rollback, flush, pause, outage))


@pytest.mark.lab(lease=60, workers=1, replicated=True)
@pytest.mark.timeout(480)
@pytest.mark.long
async def test_three_brokers_and_sentinel_lose_no_command_and_no_session(lab):
    async with serving(lab, "box", "doomed") as (authority, handler):
        async with lab.fail_over_redis() as failover:
            await authority.revoke("doomed", generation="1")
            await authority.wait_for("doomed", Phase.STOPPED)
        fresh = Authority.connect(lab.config("newcomer"), timeout=120)
        async with fresh as newcomer:
            await until(lambda: newcomer.wait_for("doomed", Phase.STOPPED))
        assert "missed 0" not in failover.proof
        proofs = [failover]
        for revision, inject in enumerate((lab.kill_log_leader, lab.isolate_log_leader), 2):
            async with inject() as fault:
                assert (await authority.revise("box")).policy_revision == revision
            proofs.append(fault)
        await until(lambda: handler.usable() == [("box", 1)])
        assert [session.sandbox for session in handler.cancelled] == ["doomed"]
        assert all(fault.proof for fault in proofs)


@pytest.mark.lab(workers=0, replicated=True)
@pytest.mark.timeout(480)
@pytest.mark.long
async def test_a_broker_that_was_replaced_without_knowing_is_not_trusted_and_holds_no_reader(lab):
    """It goes on answering with its old end, which would look like a truncated log."""
    kafka = lab._servers.kafka
    stale = kafka.settings(await lab._log_leader(), prefix=lab._prefix)
    async with aclosing(KafkaBus(stale)) as bus, aclosing(KafkaBus(stale)) as other:
        _, end = await bus.bounds(Topic.LOG, 0)
        async with bus.reader(Topic.LOG, 0, end) as reader, lab.isolate_log_leader():
            async with other.writer() as writer:
                [offset] = await until(lambda: writer.send([Message(Topic.LOG, 0, b"newer")]))
            assert (await until(lambda: bus.bounds(Topic.LOG, 0)))[1] > offset
            with suppress(Unavailable):
                assert await reader.read(120), "it waited on the old leader"
