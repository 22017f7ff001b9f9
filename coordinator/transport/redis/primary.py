"""A Redis connection that stays on the primary through a failover.

A failover behind a fixed address moves the address and leaves open connections on the old server.
A writer is told so by READONLY. A reader gets no error, and would read rows that no longer change.
"""

import time
from typing import Any

from redis.asyncio.connection import AbstractConnection
from redis.exceptions import ConnectionError as RedisConnectionError
from redis.exceptions import ReadOnlyError

RECHECK_S = 1.0
"""How long a connection is used before the server is asked for its role again."""
MAX_AGE_S = 30.0
"""A primary that is cut off never learns that it was replaced, so only a new dial leaves it."""

NOT_PRIMARY = "it is a read-only replica; name the primary in redis.url, or set redis.sentinels"
CLUSTER = "Redis Cluster is not supported; use one primary, with Sentinel or a fixed address"


class PrimaryOnly(AbstractConnection):
    """Refuse a replica or a Redis Cluster node, and dial again when the server may have changed.

    The role comes from HELLO, which every user may send whatever its ACL.
    """

    _dialled_at = _checked_at = 0.0
    _reports_role = False

    async def connect(self) -> None:
        """Replace a stale connection. The pool calls this each time it hands one out."""
        if self.is_connected and await self._is_stale():
            await self.disconnect(nowait=True)
        await super().connect()  # type: ignore[no-untyped-call]

    async def on_connect_check_health(self, check_health: bool = True) -> None:
        await super().on_connect_check_health(check_health)
        # A server or proxy without HELLO leaves this empty, and is covered by MAX_AGE_S alone.
        hello = getattr(self, "handshake_metadata", None) or {}
        if hello.get(b"mode") == b"cluster":
            raise RedisConnectionError(CLUSTER)
        if hello.get(b"role") == b"replica":
            raise RedisConnectionError(NOT_PRIMARY)
        self._reports_role = b"role" in hello
        self._dialled_at = self._checked_at = time.monotonic()

    async def read_response(self, *arguments: Any, **options: Any) -> Any:
        try:
            return await super().read_response(*arguments, **options)
        except ReadOnlyError:
            # redis-py repeats a command on a new connection only after a connection error.
            await self.disconnect(nowait=True)
            raise RedisConnectionError(NOT_PRIMARY) from None

    async def _is_stale(self) -> bool:
        now = time.monotonic()
        if now - self._dialled_at >= MAX_AGE_S:
            return True
        if not self._reports_role or now - self._checked_at < RECHECK_S:
            return False
        self._checked_at = now
        try:
            await self.send_command("HELLO", self.protocol)
            return bool((await self.read_response()).get(b"role") == b"replica")
        except RedisConnectionError:
            return True
