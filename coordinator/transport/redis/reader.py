"""`ProjectionReader` on Redis. It issues no command that writes."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any
from urllib.parse import urlsplit

from coordinator.config import RedisSettings
from coordinator.errors import Unavailable
from coordinator.protocol.codec import printable
from coordinator.tasks import cancellable
from coordinator.transport.ports import Channel, Checkpoint, InPool
from coordinator.transport.redis.clients import FAILURES, clients, unavailable

FORMAT = 1
MAX_CONNECTIONS = 16
NOTICES_PER_READ = 64
IDS_PER_READ = 1000


class RedisKeys:
    """A cell's key names. The braces give them one hash slot, which users' text cannot change."""

    def __init__(self, prefix: str, cell: str) -> None:
        base = f"{prefix}:v{FORMAT}:{{{cell}}}:"
        self.checkpoint = base + "mark"
        self.replicas = base + "replicas"
        self.sandboxes = base + "sandboxes:"
        self.changes = base + "changes:"
        self._base = base

    def of_pool(self, pool: str | None) -> str:
        """Return what the keys that a pool's replicas read start with."""
        return self._base if pool is None else f"{self._base}pool:{pool}:"

    def policies(self, pool: str | None) -> str:
        return f"{self.of_pool(pool)}policies"

    def lease(self, replica: InPool[str]) -> str:
        return f"{self.of_pool(replica[0])}lease:{replica[1]}"

    def directives(self, replica: InPool[str]) -> str:
        return f"{self.of_pool(replica[0])}directives:{replica[1]}"

    def channel(self, to: Channel) -> str:
        if to.replica is not None:
            return f"{self.of_pool(to.replica[0])}push:{to.replica[1]}"
        return f"{self._base}push:{'leader' if to.client is None else f'client:{to.client.hex()}'}"


class RedisProjectionReader:
    def __init__(self, settings: RedisSettings, cell: str) -> None:
        self._settings = settings
        self.keys = RedisKeys(settings.prefix, cell)
        self._places = asyncio.Semaphore(MAX_CONNECTIONS)  # redis-py's pool raises when it is full
        self.client, self._sentinel = clients(settings)

    @asynccontextmanager
    async def deadline(self) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(self._settings.timeout_ms / 1000), self._places:
                with cancellable():
                    yield
        except FAILURES as error:
            raise unavailable(error, self._settings) from error

    async def checkpoint(self) -> Checkpoint:
        async with self.deadline():
            return _checkpoint(await self.client.hgetall(self.keys.checkpoint))

    async def sandboxes(
        self, workspace: str, ids: Sequence[str]
    ) -> tuple[Checkpoint, list[bytes | None]]:
        return await self._with_checkpoint("hmget", self.keys.sandboxes + workspace, list(ids))

    async def changed(
        self, workspace: str, after: int, limit: int
    ) -> tuple[Checkpoint, list[tuple[str, int]]]:
        key = self.keys.changes + workspace
        checkpoint, rows = await self._with_checkpoint(
            "zrangebyscore", key, f"({after}", 2**53, start=0, num=limit, withscores=True
        )
        # a cursor is an integer, and could never get past such a row
        if not all(version.is_integer() for _, version in rows):
            raise Unavailable("redis", "Redis holds a version that is not whole; flush it")
        return checkpoint, [(name.decode(errors="replace"), int(version)) for name, version in rows]

    async def ids(self, workspace: str) -> set[str]:
        found, cursor = set[str](), None
        while cursor != 0:
            async with self.deadline():
                key = self.keys.sandboxes + workspace
                cursor, rows = await self.client.hscan(key, cursor or 0, count=IDS_PER_READ)
            found.update(name.decode(errors="replace") for name in rows)
        return found

    async def replicas(self) -> tuple[Checkpoint, list[bytes]]:
        return await self._with_checkpoint("hvals", self.keys.replicas)

    async def notices(self, replica: InPool[str], applied: int) -> list[bytes]:
        async with self.deadline(), self.client.pipeline(transaction=False) as pipe:
            key = self.keys.directives(replica)
            pipe.zrangebyscore(key, f"({applied}", "+inf", start=0, num=NOTICES_PER_READ)
            directives, lease = await pipe.get(self.keys.lease(replica)).execute()
        return [*directives, lease] if lease else list(directives)

    async def policy(self, digest: InPool[bytes]) -> bytes | None:
        async with self.deadline():
            document: bytes | None = await self.client.hget(
                self.keys.policies(digest[0]), digest[1]
            )
        return document

    async def addresses(self) -> set[tuple[str, int]]:
        """Return the server's address, or under Sentinel those of every sentinel and server."""
        if self._sentinel is None:
            url = urlsplit(self._settings.url.get_secret_value())
            return (
                set() if url.scheme == "unix" else {(url.hostname or "localhost", url.port or 6379)}
            )
        service = self.client.connection_pool.service_name
        async with self.deadline():
            servers = {await self._sentinel.discover_master(service)}
            servers.update(await self._sentinel.discover_slaves(service))
        options = (each.connection_pool.connection_kwargs for each in self._sentinel.sentinels)
        return servers | {(each["host"], each["port"]) for each in options}

    async def aclose(self) -> None:
        await self.client.aclose()
        for sentinel in self._sentinel.sentinels if self._sentinel else ():
            await sentinel.aclose()

    async def _with_checkpoint(
        self, command: str, *args: Any, **options: Any
    ) -> tuple[Checkpoint, Any]:
        async with self.deadline(), self.client.pipeline(transaction=True) as pipe:
            getattr(pipe.hgetall(self.keys.checkpoint), command)(*args, **options)
            checkpoint, answer = await pipe.execute()
        return _checkpoint(checkpoint), answer


def _checkpoint(fields: dict[bytes, bytes]) -> Checkpoint:
    def number(name: bytes) -> int | None:
        return _number(fields.get(name, b""))

    halted = fields.get(b"halted")
    return Checkpoint(
        stamp=fields.get(b"stamp", b"").decode("latin-1"),
        seq=number(b"seq") or 0,
        head=fields.get(b"head") or None,
        complete_through=number(b"whole"),
        ready=fields.get(b"ready") == b"1",
        wall_ms=number(b"wall_ms") or 0,
        halted=printable(halted.decode(errors="replace")[:1000]) if halted else None,
        read=tuple(_number(each) or 0 for each in fields.get(b"read", b"")[:100].split()),
    )


def _number(text: bytes) -> int | None:
    return int(text) if text.isdigit() and len(text) <= 16 else None
