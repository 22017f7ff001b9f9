"""A server that answers with valid RESP of a shape that Redis never sends."""

import asyncio
from contextlib import aclosing, suppress

import pytest

from coordinator import Unavailable
from coordinator.config import RedisSettings
from coordinator.transport.ports import LEADER
from coordinator.transport.redis.pubsub import RedisPubSub
from coordinator.transport.redis.reader import RedisProjectionReader

HELLO = b"%2\r\n+proto\r\n:3\r\n+role\r\n+master\r\n"


@pytest.mark.parametrize("odd", [b">0\r\n", b"%1\r\n*0\r\n:1\r\n", b"?\r\n"])
@pytest.mark.parametrize("greets", [True, False])
async def test_it_counts_as_unavailable(odd, greets):
    async def answer(reader, writer):
        with suppress(ConnectionError):
            while asked := await reader.read(1024):
                if b"SUBSCRIBE" in asked:
                    writer.write(b">3\r\n+subscribe\r\n+leader\r\n:1\r\n")
                writer.write(HELLO if greets and b"HELLO" in asked else odd)
        writer.close()

    async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
        settings = RedisSettings(url=f"redis://127.0.0.1:{server.sockets[0].getsockname()[1]}")
        async with aclosing(RedisProjectionReader(settings, "default")) as projection:
            with pytest.raises(Unavailable):
                await projection.checkpoint()
            with pytest.raises(Unavailable):
                async with RedisPubSub(settings, projection).subscribe(LEADER) as subscription:
                    await subscription.receive()
