"""Kafka and Redis in memory, and each process's link to them."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from coordinator.errors import Unavailable
from coordinator.testing.clock import ManualClock
from coordinator.transport.ports import (
    SHARED_TOPICS,
    Mark,
    Message,
    OutOfRange,
    Record,
    Topic,
    Write,
    Written,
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

    def append(self, value: bytes, key: bytes | None = None) -> int:
        self.records.append(Record(self.end, key, value))
        self.wake()
        return self.end - 1

    def wake(self) -> None:
        self.grown.set()
        self.grown = asyncio.Event()


@dataclass
class Store:
    mark: Mark = field(default_factory=Mark)
    sandboxes: dict[str, dict[str, tuple[int, bytes]]] = field(default_factory=dict)
    replicas: dict[str, bytes | None] = field(default_factory=dict)
    policies: dict[bytes, bytes | None] = field(default_factory=dict)
    leases: dict[str, bytes] = field(default_factory=dict)
    directives: dict[str, dict[bytes, int]] = field(default_factory=dict)


class Servers:
    def __init__(self, clock: ManualClock) -> None:
        self.clock = clock
        self.topics: defaultdict[tuple[Topic, int], Partition] = defaultdict(Partition)
        self.store = Store()


class Link:
    """`Bus` and `Projection` for one process. Each route can be cut on its own."""

    def __init__(self, servers: Servers) -> None:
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
    async def reader(self, topic: Topic, partition: int, offset: int) -> AsyncIterator["_Reader"]:
        yield _Reader(self, self._servers, (topic, partition), offset)

    @asynccontextmanager
    async def writer(self) -> AsyncIterator["Link"]:
        yield self

    async def send(self, messages: Sequence[Message]) -> list[int]:
        offsets = []
        await asyncio.sleep(0)
        for topic, number, value, key in messages:
            partition = self._partition(topic, number, self.unwritable)
            offsets.append(
                partition.end if topic in self.swallowed else partition.append(value, key)
            )
        return offsets

    async def bounds(self, topic: Topic, partition: int) -> tuple[int, int]:
        await asyncio.sleep(0)
        found = self._partition(topic, partition, self.unreadable)
        return found.first, found.end

    async def partitions(self, topic: Topic) -> int:
        return SHARED_PARTITIONS if topic in SHARED_TOPICS else 1

    async def trim(self, topic: Topic, partition: int, before: int) -> None:
        found = self._partition(topic, partition, self.unwritable)
        del found.records[: max(before - found.first, 0)]
        found.first = max(before, found.first)

    def _partition(self, topic: Topic, number: int, cut: set[Topic]) -> Partition:
        self._servers.clock.activity += 1
        if topic in cut:
            raise Unavailable("kafka", "Kafka is unavailable (the link is cut)")
        return self._servers.topics[topic, number]

    async def _store(self) -> Store:
        self._servers.clock.activity += 1
        await asyncio.sleep(0)
        if self.redis_down:
            raise Unavailable("redis", "Redis is unavailable (the link is cut)")
        return self._servers.store

    async def mark(self) -> Mark:
        return (await self._store()).mark

    async def sandboxes(
        self, workspace: str, ids: Sequence[str]
    ) -> tuple[Mark, list[bytes | None]]:
        store = await self._store()
        rows = store.sandboxes.get(workspace, {})
        return store.mark, [rows[name][1] if name in rows else None for name in ids]

    async def changed(
        self, workspace: str, after: int, limit: int
    ) -> tuple[Mark, list[tuple[str, int]]]:
        store = await self._store()
        rows = store.sandboxes.get(workspace, {})
        newer = sorted((version, name) for name, (version, _) in rows.items() if version > after)
        return store.mark, [(name, version) for version, name in newer[:limit]]

    async def replicas(self) -> tuple[Mark, list[bytes]]:
        store = await self._store()
        return store.mark, [row for row in store.replicas.values() if row is not None]

    async def notices(self, replica: str, applied: int) -> list[bytes]:
        store = await self._store()
        held = store.directives.get(replica, {})
        notices = sorted((data for data in held if held[data] > applied), key=held.__getitem__)
        return notices + ([store.leases[replica]] if replica in store.leases else [])

    async def policy(self, digest: bytes) -> bytes | None:
        return (await self._store()).policies.get(digest)

    async def note_halt(self, cause: str) -> None:
        store = await self._store()
        store.mark = store.mark._replace(halted=cause)

    async def write(self, write: Write) -> Written:
        store = await self._store()
        if store.mark.stamp == write.mark.stamp:
            return Written.DONE
        if write.clear is None and store.mark.seq > write.mark.seq:
            return Written.STALE
        if store.mark.stamp != write.after:
            return Written.DIVERGED
        for workspace in write.clear or ():
            store.sandboxes.pop(workspace, None)
        if write.restart:
            store.replicas, store.policies = {}, {}
        for workspace, sandbox, version, status in write.sandboxes:
            store.sandboxes.setdefault(workspace, {})[sandbox] = version, status
        store.replicas.update(write.replicas)
        store.policies.update(write.policies)
        store.leases.update(write.leases)
        for replica, last, notice in write.directives:
            store.directives.setdefault(replica, {})[notice] = last
        for replica, applied in write.applied.items():
            held = store.directives.get(replica, {})
            store.directives[replica] = {
                data: last for data, last in held.items() if last > applied
            }
        if any(len(store.sandboxes.get(w, ())) != rows for w, rows in write.population.items()):
            store.mark = store.mark._replace(stamp="torn", ready=False, whole=None)
            return Written.DAMAGED
        store.mark = write.mark
        return Written.DONE


class _Reader:
    def __init__(self, link: Link, servers: Servers, at: tuple[Topic, int], offset: int) -> None:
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
        if self._at[0] in self._link.unreadable:
            return []
        partition = self._servers.topics[self._at]
        if not partition.first <= self.position <= partition.end:
            raise OutOfRange
        start = self.position - partition.first
        found = partition.records[start : start + RECORDS_PER_READ]
        self.position += len(found)
        return found
