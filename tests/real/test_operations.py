"""An operator's routine tasks, on the real servers."""

import asyncio
import itertools
from functools import partial

import pytest
from aiokafka.admin import NewPartitions

from coordinator import Fence, Phase
from coordinator.dev.local.processes import terminate
from coordinator.replay.log_reader import replay
from coordinator.transport.kafka.bus import admin
from coordinator.transport.kafka.topics import topic_name
from coordinator.transport.ports import Topic
from tests.real.conftest import coordinator, coordinator_json, until
from tests.sdk.test_cellfile import EXAMPLE
from tests.sdk.test_fence import KEY, Attaching


async def test_apply_and_the_commands_that_show_and_undo_it(deploy, tmp_path):
    async with deploy() as cell:
        run = partial(coordinator_json, config=cell.path)
        assert run("apply", "-f", tmp_path / "cell.yaml") == {
            "ok": True,
            "dry_run": False,
            "changes": [],
            "kept": [],
            "sandboxes_ended": 0,
        }
        shown = coordinator("apply", "-f", EXAMPLE, "--dry-run", config=cell.path).stdout
        assert "+ pool nodes (placement: node, remote_fallback: true)" in shown
        assert len(run("pool", "list")) == 1
        assert len(run("apply", "-f", EXAMPLE)["changes"]) == 16
        assert run("apply", "-f", EXAMPLE)["changes"] == []

        (tmp_path / "bad.yaml").write_text("version: 1\npools:\n  acme:\n    placement: node\n")
        assert "bad.yaml:4: " in run("apply", "-f", tmp_path / "bad.yaml", code=2)["message"]
        assert run("workspace", "delete", "7", code=1)["error"] == "unknown_name"
        run("workspace", "delete", "007")
        run("authority", "revoke", "gateway-east")
        states = {found["id"]: found["state"] for found in run("workspace", "list")}
        assert states == {
            "007": "workspace_deleted",
            "acme": "authority_revoked",
            "default": "live",
        }


async def test_the_cell_key_rotates_under_a_running_session(deploy, tmp_path):
    async with deploy(lease_ms=10_000) as cell:
        run = partial(asyncio.to_thread, coordinator_json, config=cell.path)
        handler = await cell.add_replica("a")
        await cell.authority.admit("box")
        new = await run("key", "generate", tmp_path / "keys" / "next.pem")
        await run("key", "generate", tmp_path / "keys" / "next.pem", code=2)
        await run("key", "certify", new["key"])
        old = cell.config.key("cell").public.id
        assert (await run("key", "revoke", old, code=1))["error"] == "key_in_use"
        cell.path.write_text(cell.path.read_text().replace("keys/cell.pem", "keys/next.pem"))
        await cell.add_worker()
        await asyncio.to_thread(terminate, cell.workers, 30)
        await run("key", "revoke", old)
        assert [k["id"] for k in await run("key", "list") if k["role"] == "cell"] == [new["id"]]
        await cell.authority.revise("box")
        assert ((await cell.authority.wait_for("box")).epoch, handler.cancelled) == (1, [])


@pytest.mark.long
async def test_a_drain_with_a_deadline_and_a_canary_with_its_rollback(deploy, tmp_path):
    async with deploy() as cell:
        run = partial(coordinator_json, config=cell.path)
        await cell.start_replica("a")
        names = [f"s{number}" for number in range(60)]
        await asyncio.gather(*map(cell.authority.admit, names))
        stuck = run("replica", "drain", "a", "--deadline", "0.5", code=1)
        assert "60 of 60 sessions are left" in stuck["message"]
        await cell.start_replica("b")
        [drained] = run("replica", "drain", "a", "--deadline", "60", "--batch", "8")
        assert (drained["state"], drained["sessions"]) == ("drained", 0)
        await asyncio.gather(*map(cell.active, names))

        key = run("key", "generate", tmp_path / "keys" / "canary.pem")["key"]
        await cell.declare(pools={"canary": {"receipts": "waived", "enrolment_keys": [key]}})
        migrate = "workspace", "migrate", "default", "--to", "canary", "--percent", "30"
        assert run(*migrate, code=1)["error"] == "no_capacity"
        cell.path.write_text(cell.path.read_text().replace("enrolment.pem", "canary.pem"))
        await cell.start_replica("c", "--pool", "canary")
        moved = run(*migrate, "--timeout", "60")["moved"]
        there = [s for s in await cell.authority.sandboxes() if s.generation != "1"]
        assert 10 < moved == len(there) < 30
        assert {(s.pool, s.owner, s.phase) for s in there} == {("canary", "c", "active")}

        run("replica", "cordon", "b")
        assert run("workspace", "rollback", "default", code=1)["error"] == "no_capacity"
        run("replica", "uncordon", "b")
        assert run("workspace", "rollback", "default", "--timeout", "60")["moved"] == moved
        assert {status.owner for status in await cell.authority.sandboxes()} == {"b"}


@pytest.mark.long
async def test_a_rolling_restart_of_everything_under_load_loses_no_sandbox(deploy):
    async with deploy(workers=2, lease_ms=14_000) as cell:
        replicas = [(await cell.start_replica(f"old-{number}"))[0] for number in range(3)]
        names = [f"s{number}" for number in range(400)]
        await asyncio.gather(*map(cell.authority.admit, names))
        rolling, cycles = True, 0

        async def churn(some):
            nonlocal cycles
            for name in itertools.takewhile(lambda _: rolling, itertools.cycle(some)):
                await cell.authority.suspend(name)
                await cell.authority.resume(name)
                await cell.authority.admit(f"new-{(cycles := cycles + 1) % 100}")

        load = asyncio.gather(*(churn(names[start:100:4]) for start in range(4)))
        for number, replica in enumerate(replicas):
            await cell.start_replica(f"new-{number}")
            await asyncio.to_thread(terminate, [replica], 30)
        for worker in cell.workers:
            await cell.add_worker()
            await asyncio.to_thread(terminate, [worker], 30)
        rolling = False
        await load

        async def all_active():
            statuses = await cell.authority.sandboxes()
            assert Phase.STOPPED not in {status.phase for status in statuses}
            return len(statuses) == 500 and all(status.acknowledged for status in statuses)

        await until(all_active)
        assert list((await replay(cell.connection)).state.ended.values()) == ["left"] * 3


async def test_adding_partitions_leaves_cells_where_they_are(deploy):
    async with deploy(lease_ms=10_000) as cell:
        handler = await cell.add_replica("a")
        await cell.authority.admit("box")
        async with admin(cell.config.kafka) as client:
            more = {topic_name(cell.config.kafka, topic): NewPartitions(12) for topic in Topic}
            await client.create_partitions(more)
        await until(lambda: cell.connection.bus.bounds(Topic.REPLIES, 11))
        await cell.add_worker()
        later = await cell.add_replica("b")
        for number in range(4):  # each new client picks one of the new partitions, or an old one
            await (await cell.authority_of("default")).admit(f"s{number}")
            await cell.active(f"s{number}")
        assert (("box", 1) in handler.usable(), bool(later.usable())) == (True, True)
        ends = [
            await until(partial(cell.connection.bus.bounds, Topic.LOG, n)) for n in range(1, 12)
        ]
        assert set(ends) == {(0, 0)}


@pytest.mark.long
async def test_with_outage_grace_a_session_runs_on_while_kafka_is_stopped(deploy):
    async with deploy(receipts=True, lease_ms=6000) as cell:
        await cell.declare(pools={"default": {"outage_grace_ms": 120_000}})
        handler = Attaching()
        handler.fence = Fence(KEY, root=cell.config.roots, sandbox="box")
        await cell.add_replica("a", handler)
        await cell.authority.admit("box", runtime_key=KEY.public)
        await until(handler.usable)
        terminate(cell.stack.running("kafka"), 0)
        table = handler.sessions[0]._table
        await until(lambda: not table.leased)
        assert handler.usable() == [("box", 1)]
        impatient = await cell.authority_of("default", timeout=1)
        [refused] = await asyncio.gather(
            impatient.admit("new", runtime_key=KEY.public), return_exceptions=True
        )
        assert refused.service == "kafka"
        await cell.stack.start_servers("kafka")
        await until(lambda: table.leased)
        assert (handler.usable(), len(handler.sessions)) == ([("box", 1)], 1)
