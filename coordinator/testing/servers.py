"""Kafka in memory, and each process's transport to it and to the in-memory Redis."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from coordinator.errors import Unavailable
from coordinator.testing.clock import ManualClock
from coordinator.testing.store import MemoryStore, StoreClient, T
from coordinator.transport.ports import (
    SHARED_TOPICS,
    AnyTopic,
    Message,
    OutOfRange,
    PoolTopic,
    Record,
    Topic,
    kind_of,
)

SHARED_PARTITIONS = 2
RECORDS_PER_READ = 500


@dataclass
class Partition:
    first: int = 0
    records: list[Record] = field(default_factory=list)
    grown: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def end(self) -> int:
        return self.first + len(self.records)

    def append(self, value: bytes, key: bytes | None = None, at_ms: int = 0) -> int:
        self.records.append(Record(self.end, key, value, at_ms))
        self.wake()
        return self.end - 1

    def offset_at(self, at_ms: int) -> int:
        return next((each.offset for each in self.records if each.at_ms >= at_ms), self.end)

    def trim(self, before: int) -> None:
        del self.records[: max(before - self.first, 0)]
        self.first = max(before, self.first)

    def read(self, start: int, end: int) -> list[Record]:
        if not self.first <= start <= self.end:
            raise OutOfRange
        return self.records[start - self.first : min(end, start + RECORDS_PER_READ) - self.first]

    def wake(self) -> None:
        self.grown.set()
        self.grown = asyncio.Event()


def partitions_of(topic: AnyTopic, pool_topics: Collection[PoolTopic]) -> int:
    if isinstance(topic, PoolTopic) and topic not in pool_topics:
        raise Unavailable("kafka", f"Kafka has no topic {topic}")
    return SHARED_PARTITIONS if topic in SHARED_TOPICS else 1


class MemoryServers:
    def __init__(self, clock: ManualClock) -> None:
        self.clock = clock
        self.topics: defaultdict[tuple[AnyTopic, int], Partition] = defaultdict(Partition)
        self.pool_topics: dict[PoolTopic, None] = {}
        self.store = MemoryStore()


class MemoryTransport(StoreClient):
    """`Bus` and `Projection` for one process. Each route can be cut on its own."""

    def __init__(self, servers: MemoryServers) -> None:
        self._servers = servers
        self.unreadable: set[Topic] = set()
        self.unwritable: set[Topic] = set()
        self.swallowed: set[Topic] = set()
        """Writes to these succeed and vanish."""
        self.redis_down = False

    def cut(self) -> None:
        self.unreadable, self.unwritable, self.redis_down = set(Topic), set(Topic), True

    def heal(self) -> None:
        self.unreadable, self.unwritable, self.swallowed = set(), set(), set()
        self.redis_down = False
        for partition in self._servers.topics.values():
            partition.wake()

    @asynccontextmanager
    async def reader(
        self, topic: AnyTopic, partition: int, offset: int
    ) -> AsyncIterator["_MemoryReader"]:
        yield _MemoryReader(self, self._servers, (topic, partition), offset)

    @asynccontextmanager
    async def writer(self) -> AsyncIterator["MemoryTransport"]:
        yield self

    async def send(self, messages: Sequence[Message]) -> list[int]:
        offsets = []
        await asyncio.sleep(0)
        for topic, number, value, key in messages:
            partition = self._partition(topic, number, self.unwritable)
            lost, at_ms = kind_of(topic) in self.swallowed, self._servers.clock.wall_ms()
            offsets.append(partition.end if lost else partition.append(value, key, at_ms))
        return offsets

    async def bounds(self, topic: AnyTopic, partition: int) -> tuple[int, int]:
        await asyncio.sleep(0)
        found = self._partition(topic, partition, self.unreadable)
        return found.first, found.end

    async def offset_at(self, topic: AnyTopic, partition: int, at_ms: int) -> int:
        return self._partition(topic, partition, self.unreadable).offset_at(at_ms)

    async def partitions(self, topic: AnyTopic) -> int:
        return partitions_of(topic, self._servers.pool_topics)

    async def pool_topics(self, cell: str) -> list[PoolTopic]:
        return list(self._servers.pool_topics)

    async def create(self, topic: PoolTopic) -> None:
        self._servers.pool_topics[topic] = None

    async def trim(self, topic: AnyTopic, partition: int, before: int) -> None:
        self._partition(topic, partition, self.unwritable).trim(before)

    def _partition(self, topic: AnyTopic, number: int, cut: set[Topic]) -> Partition:
        self._servers.clock.activity += 1
        if kind_of(topic) in cut:
            raise Unavailable("kafka", "Kafka is unavailable (the link is cut)")
        return self._servers.topics[topic, number]

    async def _call(self, operation: Callable[[MemoryStore], T], writes: bool = False) -> T:
        self._servers.clock.activity += 1
        await asyncio.sleep(0)
        if self.redis_down:
            raise Unavailable("redis", "Redis is unavailable (the link is cut)")
        return operation(self._servers.store)


class _MemoryReader:
    def __init__(
        self, link: MemoryTransport, servers: MemoryServers, at: tuple[AnyTopic, int], offset: int
    ) -> None:
        self._link, self._servers, self._at = link, servers, at
        self.position = offset

    async def read(self, wait_s: float) -> list[Record]:
        await asyncio.sleep(0)
        clock = self._servers.clock
        give_up = clock.now() + wait_s
        while not (found := self._take()) and clock.now() < give_up:
            await clock.wait(self._servers.topics[self._at].grown, give_up - clock.now())
        return found

    def _take(self) -> list[Record]:
        self._servers.clock.activity += 1
        if kind_of(self._at[0]) in self._link.unreadable:
            return []
        partition = self._servers.topics[self._at]
        found = partition.read(self.position, partition.end)
        self.position += len(found)
        return found
