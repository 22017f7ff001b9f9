"""One reader's or writer's connections to the brokers that lead its partitions."""

import asyncio
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from aiokafka import TopicPartition
from aiokafka.errors import KafkaError
from aiokafka.protocol.fetch import FetchRequest

from coordinator.transport.kafka.metadata import SLOW_S, Brokers

ASK_FOR_S = 2.0
LAST_LEADER_ONLY_FETCH = 10


class LeaderFetchRequest(FetchRequest):  # type: ignore[misc]
    """A fetch that only the partition's leader answers.

    From version 11 a follower answers too, a little late (KIP-392), so a reader would never learn
    of a planned move. Naming the leader's epoch would do as well, but aiokafka cannot read it.
    """

    def prepare(self, versions: dict[int, tuple[int, int]]) -> Any:
        lowest, highest = versions[self.API_KEY]
        # If a broker has dropped the older versions, late answers are better than none.
        allowed = max(lowest, min(highest, LAST_LEADER_ONLY_FETCH))
        return super().prepare({self.API_KEY: (lowest, allowed)})


class LeaderConnections:
    """Gives up a call to a broker that no longer leads, long before the call would time out."""

    def __init__(self, brokers: Brokers) -> None:
        self._brokers = brokers
        self._connections: dict[int, Any] = {}

    async def of(self, at: TopicPartition, refresh: bool = False) -> int:
        """Return the id of the broker that leads the partition, or -1 during an election."""
        view = self._brokers.views.get(at)
        if refresh or view is None or not view.replicas:
            view = await self._brokers.agreed(*at)
        if not view.replicas:
            raise KafkaError(f"{at.topic} has no partition {at.partition}")
        return view.leader

    async def ask(
        self, node: int, partitions: Collection[TopicPartition], request: Any, takes_s: float = 0
    ) -> Any:
        """Return the response, or None if it is lost. The broker may still have acted on it."""
        answer, loop = None, asyncio.get_running_loop()
        watcher: asyncio.Task[None] | None = None

        def watch() -> None:
            nonlocal watcher
            watcher = asyncio.create_task(self._give_up_if_moved(node, partitions, scope))

        timer = loop.call_later(takes_s + SLOW_S, watch)
        try:
            async with asyncio.timeout(None) as scope:
                connection = self._connections.get(node)
                if connection is None or not connection.connected():
                    self._drop(node)
                    connection = self._connections[node] = await self._brokers.dial(node)
                answer = await connection.send(request)
        except (KafkaError, OSError, TimeoutError):
            pass
        finally:
            timer.cancel()
            if watcher is not None:
                watcher.cancel()
            if answer is None:
                self._drop(node)  # the next request would wait behind this one
        return answer

    async def has_moved(self, node: int, at: TopicPartition) -> bool:
        known = self._brokers.views.get(at)
        if known is not None and len(known.replicas) == 1:
            return False  # no other broker could lead it
        with suppress(KafkaError, TimeoutError):
            async with asyncio.timeout(ASK_FOR_S):
                return await self.of(at, refresh=True) != node
        return False

    def close(self) -> None:
        for node in list(self._connections):
            self._drop(node)

    async def _give_up_if_moved(
        self, node: int, partitions: Collection[TopicPartition], call: asyncio.Timeout
    ) -> None:
        while True:
            for at in partitions:
                if await self.has_moved(node, at):
                    return call.reschedule(0)
            await asyncio.sleep(SLOW_S)

    def _drop(self, node: int) -> None:
        if (connection := self._connections.pop(node, None)) is not None:
            connection.close()
