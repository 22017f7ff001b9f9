"""One contract for the real adapters and the in-memory ones."""

import asyncio
from contextlib import aclosing

import pytest

from coordinator.config import read_config
from coordinator.ops.provision.cells import provision
from coordinator.testing.clock import ManualClock
from coordinator.testing.servers import MemoryServers, MemoryTransport
from coordinator.transport.kafka.bus import KafkaBus
from coordinator.transport.ports import Checkpoint, Message, OutOfRange, Topic, Write, WriteResult
from coordinator.transport.redis.writer import RedisProjection
from tests.real.conftest import plan_for

ODD = "é{x}:*'\""


@pytest.fixture(params=["memory", "real"])
def ports(request):
    if request.param == "real":
        return request.getfixturevalue("real_ports")
    link = MemoryTransport(MemoryServers(ManualClock()))
    return link, link


@pytest.fixture
async def real_ports(stack, tmp_path):
    config = read_config(await provision(tmp_path, plan_for(stack)), {})
    async with (
        aclosing(KafkaBus(config.kafka)) as bus,
        aclosing(RedisProjection(config.redis, "default")) as projection,
    ):
        yield bus, projection


async def test_records_come_back_in_order_from_any_offset(ports):
    bus, _ = ports
    values = [b"", b"one", bytes(3_000_000)]
    async with bus.writer() as writer:
        offsets = await writer.send([Message(Topic.REPLIES, 1, value, b"k") for value in values])
    assert (offsets, await bus.bounds(Topic.REPLIES, 1)) == ([0, 1, 2], (0, 3))
    assert [await bus.offset_at(Topic.REPLIES, 1, at_ms) for at_ms in (0, 2**50)] == [0, 3]
    assert (await bus.partitions(Topic.REPLIES), await bus.bounds(Topic.REPLIES, 0)) == (2, (0, 0))
    found = []
    async with bus.reader(Topic.REPLIES, 1, 1) as reader:
        while reader.position < 3:
            found += await reader.read(30)
        assert await reader.read(0) == []
    assert [record[:3] for record in found] == [(1, b"k", values[1]), (2, b"k", values[2])]


@pytest.mark.parametrize("offset", [0, 9])
async def test_a_position_that_the_partition_lacks_is_an_error(ports, offset):
    bus, _ = ports
    async with bus.writer() as writer:
        await writer.send([Message(Topic.SNAPSHOTS, 0, b"x")] * 3)
    await bus.trim(Topic.SNAPSHOTS, 0, 2)
    assert await bus.bounds(Topic.SNAPSHOTS, 0) == (2, 3)
    async with bus.reader(Topic.SNAPSHOTS, 0, offset) as reader:
        with pytest.raises(OutOfRange):
            await reader.read(30)


async def test_a_write_is_guarded_by_position_and_by_the_write_before_it(ports):
    _, redis = ports
    checkpoint = Checkpoint("a", 2**52 + 5, b"\xff\x00head", complete_through=2**52 + 1, ready=True)
    first = Write("", checkpoint, sandboxes=[(ODD, ODD, 2**52 + 1, b"new")], population={ODD: 1})
    assert [await redis.write(first) for _ in range(2)] == [WriteResult.DONE] * 2
    row = [(ODD, ODD, 1, b"old")]
    assert (
        await redis.write(Write("a", Checkpoint("b", 2**52 + 4), sandboxes=row))
        is WriteResult.STALE
    )
    assert (
        await redis.write(Write("z", Checkpoint("b", 2**52 + 6), sandboxes=row))
        is WriteResult.DIVERGED
    )
    assert await redis.write(Write("z", Checkpoint("b", 1), clear=[ODD])) is WriteResult.DIVERGED
    assert await redis.sandboxes(ODD, [ODD, "other"]) == (checkpoint, [b"new", None])
    assert await redis.changed(ODD, 2**52, 10) == (checkpoint, [(ODD, 2**52 + 1)])
    assert await redis.write(Write("a", Checkpoint("b", 1), clear=[ODD])) is WriteResult.DONE
    assert await redis.changed(ODD, 0, 10) == (Checkpoint("b", 1, None), [])


async def test_missing_rows_mark_the_projection_as_incomplete(ports):
    _, redis = ports
    write = Write("", Checkpoint("a", 1, complete_through=1, ready=True), population={"w": 1})
    assert await redis.write(write) is WriteResult.DAMAGED
    checkpoint = await redis.checkpoint()
    assert (checkpoint.ready, checkpoint.complete_through) == (False, None)


async def test_a_large_write_is_paged_back_by_version(ports):
    _, redis = ports
    rows = [("w", f"s{version}", version, b"row") for version in range(1, 6001)]
    assert await redis.write(Write("", Checkpoint("a"), sandboxes=rows)) is WriteResult.DONE
    assert (await redis.changed("w", 5997, 2))[1] == [("s5998", 5998), ("s5999", 5999)]


@pytest.mark.parametrize("pool", [None, "pool"])
async def test_notices_replicas_and_policies_are_kept_until_they_are_dropped(ports, pool):
    (_, redis), replica, digest = ports, (pool, "r"), (pool, b"\x00d")
    first = Write("", Checkpoint("a"), replicas={"r": b"row"}, policies={digest: b""})
    first.leases = {replica: b"lease"}
    first.directives = [(replica, 4, b"3-4"), (replica, 2, b"1-2")]
    await redis.write(first)
    assert await redis.notices(replica, 1) == [b"1-2", b"3-4", b"lease"]
    assert ((await redis.replicas())[1], await redis.policy(digest)) == ([b"row"], b"")
    assert await redis.notices(("other", "r"), 0) == []
    assert await redis.policy(("other", b"\x00d")) is None
    await redis.note_halt("why")
    assert (await redis.checkpoint()).halted == "why"
    gone = {"replicas": {"r": None}, "policies": {digest: None}, "applied": {replica: 3}}
    await redis.write(Write("a", Checkpoint("b"), **gone))
    assert await redis.notices(replica, 0) == [b"3-4", b"lease"]
    assert (await redis.replicas(), await redis.policy(digest)) == ((Checkpoint("b"), []), None)


async def test_a_compacted_row_leaves_both_of_its_keys(ports):
    _, redis = ports
    rows = [("w", "gone", 1, b"x"), ("w", "kept", 2, b"y")]
    await redis.write(Write("", Checkpoint("a"), sandboxes=rows))
    after = Write("a", Checkpoint("b"), sandboxes=[("w", "", 1, b"")], compacted=[("w", "gone")])
    after.population = {"w": 2}
    assert await redis.write(after) == "done"
    assert (await redis.changed("w", 0, 9))[1] == [("", 1), ("kept", 2)]


async def test_a_redis_call_that_is_cancelled_at_any_step_ends_cancelled(real_ports):
    _, redis = real_ports
    for steps in range(12):
        await redis.checkpoint()  # so that the call starts on an open connection
        call = asyncio.create_task(redis.checkpoint())
        for _ in range(steps):
            await asyncio.sleep(0)
        if call.cancel():
            await asyncio.wait([call])
            assert call.cancelled(), f"the cancellation was lost after {steps} steps"
