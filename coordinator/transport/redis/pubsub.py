"""`PubSub` on one Redis connection, which RESP3 lets a subscriber publish on as well."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

import hiredis
from redis.exceptions import RedisError

from coordinator.config import RedisSettings
from coordinator.tasks import background
from coordinator.transport.ports import Channel
from coordinator.transport.redis.clients import FAILURES, unavailable
from coordinator.transport.redis.primary import NOT_PRIMARY
from coordinator.transport.redis.reader import RedisKeys, RedisProjectionReader

PROBE_S = 2.0
MAX_UNSENT_BYTES = 16 * 1024 * 1024
_pack: Callable[[tuple[object, ...]], bytes] = hiredis.pack_command  # type: ignore[assignment]
_HELLO = _pack(("HELLO", 3))


class RedisSubscription:
    def __init__(self, connection: Any, keys: RedisKeys, settings: RedisSettings) -> None:
        self._connection, self._keys, self._settings = connection, keys, settings
        # redis-py has no call that sends without waiting.
        self._transport: asyncio.WriteTransport = connection._writer.transport
        self._heard = True

    async def receive(self) -> bytes:
        while True:
            try:
                answer = await self._connection.read_response(push_request=True)
            except FAILURES as error:
                raise unavailable(error, self._settings) from error
            self._heard = True
            match answer:
                case [b"message", _, bytes(data)]:
                    return data
                case {b"role": b"replica"}:
                    raise unavailable(RedisError(NOT_PRIMARY), self._settings)

    def publish(self, channel: Channel, data: bytes) -> None:
        self._write(_pack(("PUBLISH", self._keys.channel(channel), data)))

    async def probe(self) -> None:
        """Raise once the server stops answering, which a listener would otherwise never see."""
        while self._heard:
            self._heard = False
            self._write(_HELLO)
            await asyncio.sleep(PROBE_S)
        raise unavailable(TimeoutError(), self._settings)

    def _write(self, command: bytes) -> None:
        transport = self._transport
        if not transport.is_closing() and transport.get_write_buffer_size() < MAX_UNSENT_BYTES:
            transport.write(command)


class RedisPubSub:
    def __init__(self, settings: RedisSettings, projection: RedisProjectionReader) -> None:
        """It dials the server that `projection` reads."""
        self._settings, self._projection = settings, projection

    @asynccontextmanager
    async def subscribe(self, channel: Channel) -> AsyncIterator[RedisSubscription]:
        projection = self._projection
        connection = projection.client.connection_pool.make_connection()
        try:
            async with projection.deadline():
                await connection.connect()
                await connection.send_command("SUBSCRIBE", projection.keys.channel(channel))
                await connection.read_response(push_request=True)
            subscription = RedisSubscription(connection, projection.keys, self._settings)
            async with background(subscription.probe()):
                yield subscription
        finally:
            await connection.disconnect(nowait=True)
