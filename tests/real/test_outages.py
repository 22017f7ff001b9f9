"""Losing Redis and Kafka themselves."""

import signal
from contextlib import aclosing

import pytest

from coordinator import Phase, Refused, Unavailable
from coordinator.dev.local.processes import terminate
from coordinator.replay import snapshots
from coordinator.replay.log_reader import replay
from coordinator.transport.ports import Topic
from coordinator.transport.redis.reader import RedisProjectionReader
from tests.real.conftest import coordinator_json, until


async def test_without_redis_only_lookups_fail_and_an_empty_one_is_rebuilt(deploy):
    async with deploy(lease_ms=4000) as cell:
        handler = await cell.add_replica("a")
        await cell.authority.admit("box")
        await cell.active("box")
        terminate(cell.stack.running("redis"), 0)
        chain = await replay(cell.connection)
        lost_at = chain.state.time.cell_ms
        with pytest.raises(Unavailable, match="Redis at"):
            await cell.authority.lookup("box")
        await cell.authority.admit("new", policy=b"sent by the cell")

        async def a_lease_later():
            return (await replay(cell.connection, chain)).state.time.cell_ms > lost_at + 5000

        await until(a_lease_later)
        assert (handler.usable(), handler.cancelled) == ([("box", 1), ("new", 1)], [])
        assert handler.sessions[1].terms.policy == b"sent by the cell"
        await cell.stack.start_servers("redis")
        await cell.redis_equals_the_log()
        await cell.authority.restart("box", generation="2")
        assert (await cell.active("box", above=1)).epoch == 2


@pytest.mark.parametrize("damage", ["old dump", "flush", "one key", "wrong type"])
async def test_a_damaged_redis_repairs_itself_and_the_revoked_owner_stays_out(deploy, damage):
    async with (
        deploy() as cell,
        aclosing(RedisProjectionReader(cell.config.redis, "default")) as projection,
    ):
        redis, rows = projection.client, projection.keys.sandboxes + "default"
        handler = await cell.add_replica("a")
        for sandbox in ("box", "other"):
            await cell.authority.admit(sandbox)
            await cell.active(sandbox)
        [worker] = cell.workers
        worker.send(signal.SIGSTOP)
        dump = {
            key: await redis.dump(key) for key in await redis.keys(f"{cell.config.redis.prefix}*")
        }
        worker.send(signal.SIGCONT)
        await cell.authority.revoke("box", generation="1")
        await cell.authority.wait_for("box", Phase.STOPPED)
        async with redis.pipeline(transaction=True) as pipe:
            pipe.delete(rows) if damage in ("one key", "wrong type") else pipe.flushall()
            for key, value in dump.items() if damage == "old dump" else ():
                pipe.restore(key, 0, value) if value else None
            if damage == "wrong type":
                pipe.set(rows, "text")
            await pipe.execute()
        await cell.redis_equals_the_log()
        assert handler.usable() == [("other", 1)]


async def test_a_replica_writes_no_key_in_redis_and_works_with_no_right_to_a_channel(deploy):
    async with (
        deploy() as cell,
        aclosing(RedisProjectionReader(cell.config.redis, "default")) as projection,
    ):
        redis, name = projection.client, cell.config.redis.prefix
        rights = ["on", ">secret", "~*", "+@read", "+@connection"]
        await redis.execute_command("ACL", "SETUSER", name, *rights)
        await redis.acl_log_reset()
        url = f"redis://{name}:secret@{cell.stack.address('redis')}"
        settings = type(cell.config.redis)(url=url, prefix=name)
        cell.config = cell.config.model_copy(update={"redis": settings})
        await cell.add_replica("a")
        await cell.authority.admit("box", policy=b"p")
        await cell.active("box")
        assert name in [client["user"] for client in await redis.client_list()]
        assert {denial["object"] for denial in await redis.acl_log()} == {"subscribe"}


async def test_sessions_stop_without_kafka_and_reopen_where_they_were(deploy):
    async with deploy(lease_ms=6000) as cell:
        handler = await cell.add_replica("a")
        await cell.authority.admit("box")
        before = await cell.active("box")
        terminate(cell.stack.running("kafka"), 0)
        await until(lambda: handler.cancelled)
        assert handler.usable() == []
        failure = coordinator_json(
            "sandbox", "suspend", "box", "--timeout", "1", config=cell.path, code=3
        )
        assert (failure["service"], "Kafka at" in failure["message"]) == ("kafka", True)
        await cell.stack.start_servers("kafka")
        await until(handler.usable)
        assert await cell.authority.inspect("box") == before


@pytest.mark.parametrize(
    ("policy", "cause"), [("noeviction", "maxmemory"), ("allkeys-random", "Redis is ")]
)
async def test_a_redis_that_is_full_or_evicts_permits_nothing_and_is_named(deploy, policy, cause):
    async with (
        deploy() as cell,
        aclosing(RedisProjectionReader(cell.config.redis, "default")) as projection,
    ):
        handler, redis = await cell.add_replica("a"), projection.client
        for sandbox in ("box", "doomed"):
            await cell.authority.admit(sandbox)
            await cell.active(sandbox)
        await redis.config_set("maxmemory-policy", policy, "maxmemory", 1)
        try:
            await cell.authority.delete("doomed")
            await cell.authority.restart("box", generation="2")
            await until(lambda: handler.usable() == [("box", 2)])
            await until(lambda: cause in cell.workers[0].output())
            with pytest.raises(Refused, match="sandbox_deleted"):
                await cell.authority.admit("doomed")
        finally:
            await redis.config_set("maxmemory-policy", "noeviction", "maxmemory", 0)
        await cell.redis_equals_the_log()


@pytest.mark.parametrize("covered", [True, False])
@pytest.mark.long
async def test_a_trimmed_log_and_a_wiped_redis_are_rebuilt_or_halt(deploy, covered):
    async with (
        deploy(workers=0) as cell,
        aclosing(RedisProjectionReader(cell.config.redis, "default")) as projection,
    ):
        cell.path.write_text(cell.path.read_text() + "\n[worker]\nsnapshot_events = 5\n")
        worker = await cell.add_worker()
        await cell.add_replica("a")
        await cell.authority.admit("box")
        await cell.active("box")
        await until(lambda: "wrote a snapshot" in worker.output())
        await cell.authority.restart("box", generation="2")
        await cell.active("box", above=1)
        terminate([worker], 0)
        bus, saved = (
            cell.connection.bus,
            await snapshots.newest(cell.connection, cell.connection.snapshot_keys),
        )
        await bus.trim(Topic.LOG, 0, saved.offset)
        if not covered:
            await bus.trim(Topic.SNAPSHOTS, 0, (await bus.bounds(Topic.SNAPSHOTS, 0))[1])
        await projection.client.flushall()

        worker = await cell.add_worker()
        if covered:
            await cell.authority.restart("box", generation="3")
            assert (await cell.active("box", above=2)).generation == "3"
        else:
            await until(lambda: "no snapshot covers" in worker.output())
            with pytest.raises(Unavailable, match="no snapshot covers"):
                await (await cell.authority_of("default", timeout=1)).lookup("box")
