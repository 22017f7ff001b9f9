"""Fetching policy documents by digest, from Redis or else from the cell."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from coordinator.errors import Unavailable
from coordinator.protocol.values import digest_of
from coordinator.transport.connection import Connection

CACHE_BYTES = 64 * 1024 * 1024
REDIS_PATIENCE_S = 0.25
ASK_AGAIN_S = 0.25


class Policies:
    """A document is filed under the hash of its own bytes, so no source needs to be trusted."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._documents: dict[bytes, bytes] = {}
        self._bytes = 0
        self._arrivals: dict[bytes, asyncio.Event] = {}

    def add(self, document: bytes) -> None:
        digest = digest_of(document)
        if digest not in self._documents:
            self._documents[digest] = document
            self._bytes += len(document)
            while self._bytes > CACHE_BYTES:
                self._bytes -= len(self._documents.pop(next(iter(self._documents))))
        if arrival := self._arrivals.get(digest):
            arrival.set()

    async def fetch(self, digest: bytes, ask_the_cell: Callable[[], None]) -> bytes | None:
        """One attempt. The caller tries again, by when it may want a newer document."""
        if digest in self._documents:
            return self._documents[digest]
        if arrival := self._arrivals.get(digest):  # another session is already fetching it
            await arrival.wait()
            return self._documents.get(digest)
        arrival = self._arrivals[digest] = asyncio.Event()
        try:
            with suppress(Unavailable, TimeoutError):
                async with self._connection.clock.timeout(REDIS_PATIENCE_S):
                    document = await self._connection.projection.policy(digest)
                if document is not None and digest_of(document) == digest:
                    self.add(document)
            if not arrival.is_set():
                ask_the_cell()
                await self._connection.clock.wait(arrival, ASK_AGAIN_S)
        finally:
            self._arrivals.pop(digest).set()
        return self._documents.get(digest)
