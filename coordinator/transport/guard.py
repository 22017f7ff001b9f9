"""Giving up on a call to a broker that no longer leads, long before the call would time out."""

import asyncio
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager, suppress
from typing import Any

from aiokafka import TopicPartition
from aiokafka.errors import KafkaError

from coordinator.transport.brokers import Brokers

LOOK_EVERY_S = 0.5


class Guard:
    """For one aiokafka client, which must be replaced once a guarded call has raised."""

    def __init__(self, brokers: Brokers, cluster: Callable[[], Any], patience_s: float) -> None:
        """`cluster` gives the client's own metadata."""
        self._brokers, self._cluster, self._patience_s = brokers, cluster, patience_s
        self._loop = asyncio.get_running_loop()
        self._partitions: Collection[TopicPartition] = ()
        self._scope: asyncio.Timeout | None = None
        self._progressed_at = self._loop.time()
        self._moved = False
        self._task = asyncio.create_task(self._watch())

    def progress(self) -> None:
        self._progressed_at = self._loop.time()

    @asynccontextmanager
    async def call(self, partitions: Collection[TopicPartition]) -> AsyncIterator[None]:
        self._partitions = partitions
        try:
            async with asyncio.timeout_at(0 if self._moved else None) as self._scope:
                yield
        except TimeoutError:
            if self._moved:
                raise KafkaError("another broker has taken over") from None
            raise
        finally:
            self._scope = None

    def close(self) -> None:
        self._task.cancel()

    async def _watch(self) -> None:
        while not self._moved:
            await asyncio.sleep(LOOK_EVERY_S)
            if self._scope and self._loop.time() - self._progressed_at > self._patience_s:
                with suppress(KafkaError, TimeoutError):
                    async with asyncio.timeout(4 * LOOK_EVERY_S):
                        self._moved = await self._is_stale()
        if self._scope is not None:
            self._scope.reschedule(0)

    async def _is_stale(self) -> bool:
        for at in self._partitions:
            known = self._brokers.views.get(at)
            if known is not None and len(known.replicas) == 1:
                continue  # no other broker could lead it
            view, cluster = await self._brokers.agreed(*at), self._cluster()
            # A client that still lists a lost broker may be waiting on it for metadata.
            if {broker.nodeId for broker in cluster.brokers()} - view.live and view.live:
                return True
            if cluster.leader_for_partition(at) not in (None, view.leader):
                return True
        return False
