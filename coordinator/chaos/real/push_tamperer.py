"""Do to one cell's pushed messages what the owner of its Redis could."""

import asyncio
from collections import deque
from contextlib import suppress
from random import Random

from redis.asyncio import Redis
from redis.exceptions import RedisError

from coordinator.chaos.forgeries import forge
from coordinator.chaos.real.redis import RedisServers
from coordinator.dev.local.processes import HOST
from coordinator.errors import Unavailable
from coordinator.tasks import background, cancellable

REMEMBERED = 2000
ROUND_S = 0.1
MESSAGES_PER_ROUND, COPIES = 10, 20
FORGING_S = 2.0
"""A forgery makes its recipient unsubscribe, so periods of replay alone come in between."""


class PushTamperer:
    def __init__(self, servers: RedisServers, prefix: str) -> None:
        self._servers, self._prefix, self._random = servers, prefix, Random(0)
        self._seen: deque[tuple[bytes, bytes]] = deque(maxlen=REMEMBERED)
        self._sent: set[bytes] = set()
        self.delivered = 0

    async def run(self) -> None:
        while True:
            with cancellable(), suppress(RedisError, OSError, Unavailable):
                port = self._servers.ports[await self._servers.primary()]
                async with Redis(host=HOST, port=port) as client, background(self._listen(client)):
                    for forging in (False, False, True):
                        for _ in range(round(FORGING_S / ROUND_S)):
                            with cancellable():
                                await self._send(client, forging)
                            await asyncio.sleep(ROUND_S)
                    await client.client_kill_filter(_type="pubsub")
            await asyncio.sleep(ROUND_S)

    async def _listen(self, client: Redis) -> None:
        async with client.pubsub(ignore_subscribe_messages=True) as channels:
            with cancellable():
                await channels.psubscribe(f"{self._prefix}:*")
            async for message in channels.listen():
                if message["data"] not in self._sent:
                    self._seen.append((message["channel"], message["data"]))

    async def _send(self, client: Redis, forging: bool) -> None:
        async with client.pipeline(transaction=False) as pipe:
            for channel, data in self._random.choices(
                self._seen, k=MESSAGES_PER_ROUND * bool(self._seen)
            ):
                self._sent.add(sent := forge(data, self._random) if forging else data)
                for _ in range(COPIES):
                    pipe.publish(channel, sent)
            self.delivered += sum(max(listeners - 1, 0) for listeners in await pipe.execute())
