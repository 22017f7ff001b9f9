"""Redis behind a fixed address that moves to another server, and Redis Cluster."""

import asyncio
from contextlib import aclosing, suppress

import pytest

from coordinator import Unavailable
from coordinator.chaos.real.redis import RedisServers
from coordinator.config import RedisSettings
from coordinator.dev.local import servers
from coordinator.dev.local.processes import HOST, ProcessGroup, free_port, free_ports
from coordinator.transport.ports import Checkpoint, Write, WriteResult
from coordinator.transport.redis import primary
from coordinator.transport.redis.reader import RedisProjectionReader
from coordinator.transport.redis.writer import RedisProjection
from tests.real.conftest import until

OLD, NEW = "redis-1", "redis-2"


class Failover:
    """Two servers, and an address whose new connections go to `target`, as a load balancer's do."""

    def __init__(self, stores):
        self.stores, self.target = stores, OLD

    async def relay(self, reader, writer):
        async def copy(source, sink):
            with suppress(ConnectionError):
                while data := await source.read(65536):
                    sink.write(data)
            sink.close()

        answers, questions = await asyncio.open_connection(HOST, self.stores.ports[self.target])
        await asyncio.gather(copy(reader, questions), copy(answers, writer))

    async def demote_the_old_primary(self):
        """It follows a server that is not there, so its rows never change again."""
        await self.stores.ask(OLD, ("REPLICAOF", HOST, free_port()))


@pytest.fixture
async def failover(tmp_path):
    processes = ProcessGroup(tmp_path)
    failover = Failover(stores := RedisServers(True, tmp_path, processes))
    try:
        for name in (OLD, NEW):
            await stores.start_node(name, None)
            await until(lambda name=name: stores.ask(name, ("PING",)))
        address = await asyncio.start_server(failover.relay, HOST, 0)
        failover.settings = RedisSettings(
            url=f"redis://{HOST}:{address.sockets[0].getsockname()[1]}"
        )
        yield failover
        address.close()
    finally:
        processes.kill_all()


async def test_a_writer_that_is_told_readonly_dials_again(failover, monkeypatch):
    monkeypatch.setattr(primary, "RECHECK_S", 3600)
    async with aclosing(RedisProjection(failover.settings, "default")) as redis:
        assert await redis.write(Write("", Checkpoint("old", 1))) is WriteResult.DONE
        await failover.demote_the_old_primary()
        with pytest.raises(Unavailable, match="read-only replica"):
            await redis.write(Write("old", Checkpoint("refused", 2)))

        await failover.stores.ask(OLD, ("REPLICAOF", "NO", "ONE"))
        assert (await redis.checkpoint()).stamp == "old"
        await failover.demote_the_old_primary()
        failover.target = NEW
        await failover.stores.ask(NEW, ("HSET", redis.keys.checkpoint, "stamp", "old"))
        assert await redis.write(Write("old", Checkpoint("new", 2))) is WriteResult.DONE
        assert await failover.stores.ask(NEW, ("HGET", redis.keys.checkpoint, "stamp")) == [b"new"]


@pytest.mark.parametrize("old_primary", ["demoted", "cut off"])
async def test_a_reader_leaves_an_old_primary(failover, monkeypatch, old_primary):
    monkeypatch.setattr(primary, "MAX_AGE_S", 3600 if old_primary == "demoted" else 0.2)
    async with aclosing(RedisProjectionReader(failover.settings, "default")) as projection:
        for name in (OLD, NEW):
            await failover.stores.ask(name, ("HSET", projection.keys.checkpoint, "stamp", name))

        async def stamps():
            checkpoints = await asyncio.gather(*(projection.checkpoint() for _ in range(4)))
            return {mark.stamp for mark in checkpoints}

        async def only_the_new():
            return await stamps() == {NEW}

        assert await stamps() == {OLD}
        if old_primary == "demoted":
            await failover.demote_the_old_primary()
        failover.target = NEW
        await until(only_the_new)


async def test_redis_cluster_is_refused_by_name(tmp_path):
    processes, (port, bus) = ProcessGroup(tmp_path), free_ports(2)
    command = await servers.redis_command(tmp_path / "node", port)
    processes.start("node", [*command, "--cluster-enabled", "yes", "--cluster-port", str(bus)])
    try:
        async with aclosing(
            RedisProjectionReader(RedisSettings(url=f"redis://{HOST}:{port}"), "a")
        ) as redis:

            async def refusal():
                with pytest.raises(Unavailable) as caught:
                    await redis.checkpoint()
                return "cannot connect" not in str(caught.value) and str(caught.value)

            assert "Redis Cluster is not supported" in await until(refusal)
    finally:
        processes.kill("node")
