"""`Bus` on aiokafka's connections, requests and record batches.

Its consumer and producer are not used. They cost more CPU for a batch of records, go on trusting a
leader that has been cut off, and can hang as they stop.
"""

import asyncio
from collections import ChainMap
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import aclosing, asynccontextmanager, closing, suppress
from typing import Any, TypeVar

from aiokafka import TopicPartition
from aiokafka.admin import AIOKafkaAdminClient, RecordsToDelete
from aiokafka.errors import (
    CorruptRecordException,
    GroupCoordinatorNotAvailableError,
    GroupLoadInProgressError,
    KafkaConnectionError,
    KafkaError,
    NotCoordinatorForGroupError,
    NotLeaderForPartitionError,
    OffsetOutOfRangeError,
    for_code,
)
from aiokafka.protocol.produce import ProduceRequest
from aiokafka.record.default_records import DefaultRecordBatchBuilder
from aiokafka.record.memory_records import MemoryRecords

from coordinator.config import KafkaSettings
from coordinator.errors import Unavailable
from coordinator.protocol.codec import printable
from coordinator.protocol.values import MAX_RECORD_BYTES
from coordinator.transport.kafka.compression import uncompressed
from coordinator.transport.kafka.leader_connections import LeaderConnections, LeaderFetchRequest
from coordinator.transport.kafka.metadata import ASK_AGAIN_S, UNCOMMITTED, Brokers
from coordinator.transport.kafka.options import connection_options, describe
from coordinator.transport.kafka.topics import create, topic_name
from coordinator.transport.ports import (
    AnyTopic,
    Message,
    NotCreated,
    OutOfRange,
    PoolTopic,
    Record,
    Topic,
    kind_of,
)

LONG_POLL_MS = 1000
FETCH_BYTES = 1024 * 1024
BATCH_BYTES = 256 * 1024
ALL_REPLICAS = -1
_LARGE_RECORDS = (Topic.LOG, Topic.SNAPSHOTS, Topic.OWNERSHIP, Topic.REPLIES, Topic.USAGE_PROGRESS)
_NO_COORDINATOR = (
    GroupCoordinatorNotAvailableError,
    GroupLoadInProgressError,
    NotCoordinatorForGroupError,
)

T = TypeVar("T")
Batches = dict[TopicPartition, tuple[bytes, int]]
"""For each partition, a record batch and the number of its records."""
Appended = dict[TopicPartition, tuple[int, int]]
"""For each partition, the first offset and the number of records."""


@asynccontextmanager
async def deadline(settings: KafkaSettings) -> AsyncIterator[None]:
    """Limit the block to Kafka's timeout, because the calls in it retry until they succeed."""
    try:
        async with asyncio.timeout(settings.timeout_ms / 1000):
            yield
    except (TimeoutError, KafkaError, OSError) as error:
        cause = printable(str(error)) or "no answer in time"
        if isinstance(error, KafkaConnectionError):
            cause = "cannot connect"
        message = f"Kafka at {settings.bootstrap} is unavailable ({cause})"
        raise Unavailable("kafka", message) from error


@asynccontextmanager
async def admin(settings: KafkaSettings) -> AsyncIterator[AIOKafkaAdminClient]:
    bootstrap, options = settings.bootstrap.split(","), connection_options(settings)
    client = AIOKafkaAdminClient(bootstrap_servers=bootstrap, **options)
    try:
        async with deadline(settings):
            try:
                await client.start()
            except KafkaConnectionError:  # it does not give the cause, so ask again to get one
                async with aclosing(Brokers(bootstrap, options)) as brokers:
                    await brokers.agreed(topic_name(settings, Topic.LOG), 0)
                raise
            yield client
    finally:
        await client.close()


async def about_groups(ask: Callable[[], Awaitable[T]]) -> T:
    """Repeat an admin call until the group has a coordinator, which Kafka elects on demand."""
    while True:
        with suppress(*_NO_COORDINATOR):
            return await ask()
        await asyncio.sleep(ASK_AGAIN_S)


class KafkaReader:
    """Reads one partition through outages and changes of leader, and never skips a record."""

    def __init__(self, bus: "KafkaBus", topic: AnyTopic, at: TopicPartition, offset: int) -> None:
        self._bus, self._topic, self._at, self.position = bus, topic, at, offset
        self._leaders = LeaderConnections(bus.brokers)
        self._poll_ms = min(LONG_POLL_MS, bus.settings.timeout_ms // 2)
        self._inflate_limit = MAX_RECORD_BYTES if kind_of(topic) in _LARGE_RECORDS else FETCH_BYTES
        self._fetching: asyncio.Task[tuple[list[Record], int]] | None = None

    async def read(self, wait_s: float) -> list[Record]:
        if (fetching := self._fetching) is None:
            fetching = self._fetching = asyncio.create_task(self._fetch())
        if not fetching.done():
            await asyncio.wait([fetching], timeout=wait_s)
        if not fetching.done():
            return []  # the poll stays open for the next call
        self._fetching = None
        records, self.position = fetching.result()
        return records

    def close(self) -> None:
        if self._fetching is not None and not self._fetching.cancel():
            self._fetching.exception()  # or asyncio logs that it was never retrieved
        self._leaders.close()

    async def _fetch(self) -> tuple[list[Record], int]:
        at, leaders, refresh = self._at, self._leaders, False
        wanted = [(at.topic, [(at.partition, self.position, FETCH_BYTES)])]
        request = LeaderFetchRequest(self._poll_ms, 1, FETCH_BYTES, UNCOMMITTED, wanted)
        while True:
            answer = None
            with suppress(KafkaError):
                node = await leaders.of(at, refresh)
                answer = await leaders.ask(node, [at], request, self._poll_ms / 1000)
            code, data = _fetched(answer)
            if code == OffsetOutOfRangeError.errno:
                first, end = await self._bus.bounds(self._topic, at.partition)
                if not first <= self.position <= end:
                    raise OutOfRange
            elif code and not for_code(code).retriable:
                raise Unavailable("kafka", f"Kafka topic {at.topic}: {describe(code)}")
            if refresh := code != 0:
                await asyncio.sleep(ASK_AGAIN_S)
            elif data:
                return _unpack(data, self.position, at, self._inflate_limit)
            else:
                await leaders.has_moved(node, at)  # a replaced leader returns empty fetches


def _fetched(answer: Any) -> tuple[int, bytes]:
    if answer is None or not answer.topics:
        return NotLeaderForPartitionError.errno, b""
    [(_, [(_, code, *_, data)])] = answer.topics
    return code, data


def _unpack(data: bytes, position: int, at: TopicPartition, limit: int) -> tuple[list[Record], int]:
    """Return the records from `position` on, and the position after them."""
    found = []
    try:
        batches = MemoryRecords(uncompressed(data, limit))
        while batches.has_next():
            batch = batches.next_batch()
            if not batch.validate_crc():
                raise CorruptRecordException("a checksum does not match")
            for record in () if batch.is_control_batch else batch:
                if record.offset >= position:
                    value = record.value or b""
                    found.append(Record(record.offset, record.key, value, record.timestamp))
            position = max(position, batch.next_offset)
    except KafkaError as error:
        raise Unavailable("kafka", f"Kafka topic {at.topic}: {error}") from error
    return found, position


class KafkaWriter:
    """Appends at once, so callers do the batching. It may write twice; readers drop repeats."""

    def __init__(self, bus: "KafkaBus") -> None:
        self._bus, self._leaders = bus, LeaderConnections(bus.brokers)

    async def send(self, messages: Sequence[Message]) -> list[int]:
        offsets, refresh = [0] * len(messages), False
        left: dict[TopicPartition, list[int]] = {}
        for number, message in enumerate(messages):
            left.setdefault(self._bus.place(message.topic, message.partition), []).append(number)
        async with deadline(self._bus.settings):
            while left:
                by_leader: dict[int, Batches] = {}
                for at, numbers in left.items():
                    node = await self._leaders.of(at, refresh)
                    by_leader.setdefault(node, {})[at] = _pack(messages[n] for n in numbers)
                appended = await self._append_all(by_leader)
                refresh = len(appended) < len(left)
                for at, (first, count) in appended.items():
                    for offset, number in enumerate(left[at][:count], first):
                        offsets[number] = offset
                    if rest := left.pop(at)[count:]:
                        left[at] = rest
                if refresh:
                    await asyncio.sleep(ASK_AGAIN_S)
        return offsets

    def close(self) -> None:
        self._leaders.close()

    async def _append_all(self, by_leader: dict[int, Batches]) -> Appended:
        if len(by_leader) == 1:
            return await self._append(*by_leader.popitem())
        appends = [asyncio.create_task(self._append(*each)) for each in by_leader.items()]
        try:
            return dict(ChainMap(*await asyncio.gather(*appends)))
        finally:
            for append in appends:
                append.cancel()

    async def _append(self, node: int, batches: Batches) -> Appended:
        topics: dict[str, list[tuple[int, bytes]]] = {}
        for at, (data, _) in batches.items():
            topics.setdefault(at.topic, []).append((at.partition, data))
        timeout_ms = self._bus.settings.timeout_ms
        request = ProduceRequest(None, ALL_REPLICAS, timeout_ms, list(topics.items()))
        answer, appended = await self._leaders.ask(node, batches, request), {}
        for topic, partitions in answer.topics if answer else ():
            for partition, code, first, *_ in partitions:
                if not code:
                    at = TopicPartition(topic, partition)
                    appended[at] = first, batches[at][1]
                elif not for_code(code).retriable:
                    raise for_code(code)(topic)
        return appended


def _pack(messages: Iterable[Message]) -> tuple[bytes, int]:
    """Return a record batch of as many messages as fit, at least one, and their number."""
    builder, count = DefaultRecordBatchBuilder(2, 0, 0, -1, -1, -1, BATCH_BYTES), 0
    for message in messages:
        if builder.append(count, None, message.key, message.value, []) is None:
            break
        count += 1
    return bytes(builder.build()), count


class KafkaBus:
    def __init__(self, settings: KafkaSettings) -> None:
        self.settings = settings
        self.brokers = Brokers(settings.bootstrap.split(","), connection_options(settings))

    @asynccontextmanager
    async def reader(
        self, topic: AnyTopic, partition: int, offset: int
    ) -> AsyncIterator[KafkaReader]:
        at = self.place(topic, partition)
        async with deadline(self.settings):
            await self.brokers.agreed(*at)
        with closing(KafkaReader(self, topic, at, offset)) as reader:
            yield reader

    @asynccontextmanager
    async def writer(self) -> AsyncIterator[KafkaWriter]:
        with closing(KafkaWriter(self)) as writer:
            yield writer

    async def offset_at(self, topic: AnyTopic, partition: int, at_ms: int) -> int:
        return (await self.bounds(topic, partition, at_ms))[0]

    async def bounds(
        self, topic: AnyTopic, partition: int, since_ms: int | None = None
    ) -> tuple[int, int]:
        at = self.place(topic, partition)
        async with deadline(self.settings):
            found = await self.brokers.bounds(at.topic, at.partition, since_ms)
        if found is None:
            await self.partitions(topic)
            raise self._missing(topic, f"partition {partition} of topic {at.topic}")
        return found

    async def partitions(self, topic: AnyTopic) -> int:
        name = topic_name(self.settings, topic)
        async with deadline(self.settings):
            count = (await self.brokers.agreed(name, 0)).partitions
        if not count:
            raise self._missing(topic, f"topic {name}")
        return count

    async def pool_topics(self, cell: str) -> list[PoolTopic]:
        start = topic_name(self.settings, PoolTopic(cell, ""))
        async with admin(self.settings) as client:
            names = sorted(await client.list_topics())
        return [PoolTopic(cell, n.removeprefix(start)) for n in names if n.startswith(start)]

    async def create(self, topic: PoolTopic) -> None:
        async with admin(self.settings) as client:
            shared = await self.brokers.agreed(topic_name(self.settings, Topic.OWNERSHIP), 0)
            partitions = min(self.settings.pool_partitions, shared.partitions)
            await create(client, self.settings, {topic: partitions}, len(shared.replicas))

    async def trim(self, topic: AnyTopic, partition: int, before: int) -> None:
        async with admin(self.settings) as client:
            await client.delete_records({self.place(topic, partition): RecordsToDelete(before)})

    async def aclose(self) -> None:
        await self.brokers.aclose()

    def place(self, topic: AnyTopic, partition: int) -> TopicPartition:
        return TopicPartition(topic_name(self.settings, topic), partition)

    def _missing(self, topic: AnyTopic, what: str) -> Unavailable:
        where, maker = self.settings.bootstrap, "`coordinator init` makes it"
        if isinstance(topic, PoolTopic):
            maker = "a worker makes it, once the pool is declared"
        return NotCreated("kafka", f"Kafka at {where} has no {what}; {maker}")
