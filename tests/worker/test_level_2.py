"""The SDKs and a worker in memory: compaction in Redis, the move to level 2, and being too old."""

import asyncio
from functools import partial

import msgpack
import pytest

from coordinator import Refused, TooOld, Verifier
from coordinator.engine.log.genesis import genesis
from coordinator.ops.audit import diff
from coordinator.protocol.codec import decode
from coordinator.protocol.frames import Frame, Purpose, signed_bytes
from coordinator.replay.follower import Follower
from coordinator.tasks import background
from coordinator.testing import MemoryCell
from coordinator.testing.servers import MemoryTransport
from coordinator.transport.ports import HORIZON, SHARED_TOPICS, PoolTopic, Topic
from tests.ops.test_recovery import log_of, recover
from tests.sdk.conftest import where


@pytest.fixture
async def brief():
    """A deleted sandbox keeps its status for 3 s."""
    cell = MemoryCell()
    cell._timing = cell._timing.model_copy(update={"deleted_ms": 3000})
    async with cell:
        for name in ("kept", "gone"):
            await cell.authority.admit(name)
        yield cell


@pytest.fixture
async def old(monkeypatch, handler):
    monkeypatch.setattr("coordinator.testing.cell.genesis", partial(genesis, level=1))
    async with MemoryCell() as cell:
        cell.replica = await cell.add_replica("a", handler)
        await cell.authority.admit("secret-id", policy=b"secret policy", pins={"pin": "secret"})
        await cell.advance(2)
        yield cell


def in_redis(cell):
    return set(cell._servers.store.sandboxes["default"]) - {HORIZON}


async def first_change(cell, after):
    task = asyncio.ensure_future(anext(cell.authority.watch(after=after)))
    await cell.advance(0.5)
    return None if task.cancel() else task.result()


async def test_redis_forgets_a_deleted_id_and_a_watcher_that_missed_it_must_list_again(brief):
    behind = (await brief.authority.inspect("gone")).version
    current = (await brief.authority.delete("gone")).version
    await brief.advance(5)
    assert (in_redis(brief), await brief.authority.lookup("gone")) == ({"kept"}, None)
    assert (await brief.authority.wait_for("gone", "deleted")).phase == "deleted"
    with pytest.raises(Refused, match=r"cursor_gone.*list the sandboxes again"):
        await first_change(brief, behind)
    assert (await first_change(brief, current)).id == (await first_change(brief, 0)).id == "kept"
    [listed] = await brief.authority.sandboxes()
    assert await first_change(brief, listed.version) is None


@pytest.mark.parametrize("flushed", [False, True])
async def test_a_compaction_that_redis_missed_is_repaired(brief, flushed):
    behind = (await brief.authority.inspect("gone")).version
    await brief.authority.delete("gone")
    await brief.advance(1)
    brief._links[brief._worker].redis_down = True
    await brief.advance(5)
    assert in_redis(brief) == {"kept", "gone"}
    if flushed:
        brief._servers.store.__init__()
    brief._links[brief._worker].heal()
    await brief.advance(3)
    assert in_redis(brief) == {"kept"}
    with pytest.raises(Refused, match="cursor_gone"):
        await first_change(brief, behind)
    connection, state = brief._connect(MemoryTransport(brief._servers)), brief._worker.chain.state
    assert [problem async for problem in diff._sandboxes(connection, state)] == []


@pytest.mark.parametrize("route", ["both", "kafka", "redis"])
async def test_the_move_to_level_2_loses_no_session_by_either_route(old, handler, route):
    [replica] = [
        each for each in (await old.operator.upgrade_status()).running if each.names == ("a",)
    ]
    assert replica.problem is None
    link = old._links[old.replica]
    link.redis_down, link.unreadable = (
        route == "kafka",
        {Topic.OWNERSHIP} if route == "redis" else set(),
    )
    assert (await old.operator.finalize_upgrade()).level == 2
    await old.advance(40)
    assert (handler.usable(), handler.cancelled) == ([("secret-id", 1)], [])
    assert [pool for pool, _ in old._servers.store.policies] == ["default"]


async def test_from_level_2_the_shared_topics_hold_nothing_readable(old, handler):
    topics = old._servers.topics

    def shared():
        return b"".join(
            r.value for at, p in topics.items() if at[0] in SHARED_TOPICS for r in p.records
        )

    assert b"secret-id" in shared()
    await old.operator.finalize_upgrade()
    for (topic, _), partition in topics.items():
        if topic in SHARED_TOPICS:
            partition.trim(partition.end)
    await old.authority.restart("secret-id", generation="2")
    await old.operator.describe()
    refused = await old.add_replica("b", handler, pool="secret-pool")
    assert "not secret-pool" in old._tasks.pop(refused).exception().detail
    assert await where(old, "secret-id") == ("active", "a", 2)
    assert b"secret" not in shared()
    assert old._keys.authority.public.id.encode() not in shared()
    assert any(b"secret-id" in r.value for r in topics[PoolTopic("default", "default"), 0].records)


async def test_a_recovery_returns_to_the_level_that_the_lost_records_had(old):
    kept = log_of(old).end
    await old.operator.finalize_upgrade()
    await old.advance(3)
    del log_of(old).records[kept:]
    await old._clock.advance(3)
    await recover(old)
    assert (await old.operator.upgrade_status()).level == 2


def as_level_3(cell, data):
    frame = decode(Frame, data)
    return signed_bytes(cell._keys.cell, frame.purpose, "default", msgpack.unpackb(frame.body), 3)


async def test_a_worker_and_a_verifier_that_are_too_old_say_so_and_tell_redis_nothing(cell):
    follower = Follower(cell._connect(MemoryTransport(cell._servers)))
    async with background(follower.run()):
        await cell._end(cell._worker)
        log_of(cell).append(signed_bytes(cell._keys.cell, Purpose.BATCH, "default", {}, 3))
        worker = cell._start_worker()
        await cell._clock.advance(2)
        assert worker.halted.startswith("this process is too old")
        assert cell._servers.store.checkpoint.halted is None
        with pytest.raises(TooOld):
            await Verifier([follower], "default", 1).verify(
                "box", epoch=1, challenge="c", proof="p"
            )


async def test_clients_that_are_too_old_say_so(cell, owner, handler):
    for (topic, _), partition in list(cell._servers.topics.items()):
        if partition.records and topic in (Topic.REPLIES, PoolTopic("default", "default")):
            for record in partition.records[-3:]:
                partition.append(as_level_3(cell, record.value), record.key)
    await cell.settle()
    with pytest.raises(TooOld, match="upgrade it"):
        await cell.authority.inspect("box")
    assert isinstance(cell._tasks.pop(owner).exception(), TooOld)
    assert handler.usable() == []
