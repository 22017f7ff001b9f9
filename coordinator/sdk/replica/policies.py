"""Fetch policy documents by digest, from Redis or else from the cell."""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from types import MappingProxyType

from cachetools import FIFOCache

from coordinator.errors import Unavailable
from coordinator.protocol.values import Revision, digest_of
from coordinator.transport.connection import Connection

CACHE_BYTES = 64 * 1024 * 1024
REDIS_PATIENCE_S = 0.25
ASK_AGAIN_S = 0.25


@dataclass(frozen=True)
class Terms:
    """A revision with its policy document, which has been checked against its digest."""

    revision: Revision
    policy: bytes | None = field(repr=False)
    labels: Mapping[str, str] = field(default_factory=dict, compare=False)


class PolicyCache:
    """Keeps each document under the hash of its own bytes, so no source needs to be trusted."""

    def __init__(self, connection: Connection, redis_scope: Callable[[], str | None]) -> None:
        self._connection, self._redis_scope = connection, redis_scope
        self._documents: FIFOCache[bytes, bytes] = FIFOCache(CACHE_BYTES, getsizeof=len)
        self._arrivals: dict[bytes, asyncio.Event] = {}

    def add(self, document: bytes) -> None:
        self._documents[digest := digest_of(document)] = document
        if arrival := self._arrivals.get(digest):
            arrival.set()

    async def terms(
        self, revision: Revision, labels: dict[str, str] | None, ask_the_cell: Callable[[], None]
    ) -> Terms | None:
        """Try once to get the terms. The caller retries, as it may want newer ones by then."""
        digest = revision.policy_digest
        policy = None if digest is None else await self._fetch(digest, ask_the_cell)
        if digest is not None and policy is None:
            return None
        return Terms(revision, policy, MappingProxyType(labels or {}))

    async def _fetch(self, digest: bytes, ask_the_cell: Callable[[], None]) -> bytes | None:
        if digest in self._documents:
            return self._documents[digest]
        if arrival := self._arrivals.get(digest):  # another session is already fetching it
            await arrival.wait()
            return self._documents.get(digest)
        arrival = self._arrivals[digest] = asyncio.Event()
        try:
            with suppress(Unavailable, TimeoutError):
                async with self._connection.clock.timeout(REDIS_PATIENCE_S):
                    document = await self._connection.projection.policy(
                        (self._redis_scope(), digest)
                    )
                if document is not None and digest_of(document) == digest:
                    self.add(document)
            if not arrival.is_set():
                ask_the_cell()
                await self._connection.clock.wait(arrival, ASK_AGAIN_S)
        finally:
            self._arrivals.pop(digest).set()
        return self._documents.get(digest)
