"""Our Kafka reader and writer against aiokafka's consumer and producer, in the client's CPU."""

import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer

from benchmarks.figures import Figure
from benchmarks.servers import BenchServers
from benchmarks.sizes import Sizes
from coordinator.config import KafkaSettings
from coordinator.ops.provision.topics import create_topics
from coordinator.transport.kafka.bus import BATCH_BYTES, KafkaBus
from coordinator.transport.ports import Message, Topic

RECORD = bytes(400)
Write = Callable[[int], Awaitable[object]]
"""Appends this many records."""
Read = Callable[[], Awaitable[int]]
"""Reads some records, and returns how many."""


@asynccontextmanager
async def _writer(bus: KafkaBus) -> AsyncIterator[Write]:
    async with bus.writer() as writer:
        yield lambda count: writer.send([Message(Topic.LOG, 0, RECORD)] * count)


@asynccontextmanager
async def _producer(bus: KafkaBus) -> AsyncIterator[Write]:
    async def write(count: int) -> None:
        topic = bus.place(Topic.LOG, 0).topic
        for sent in [await producer.send(topic, RECORD, partition=0) for _ in range(count)]:
            await sent

    options = {"acks": "all", "max_batch_size": BATCH_BYTES}
    async with AIOKafkaProducer(bootstrap_servers=bus.settings.bootstrap, **options) as producer:
        yield write


@asynccontextmanager
async def _reader(bus: KafkaBus, offset: int) -> AsyncIterator[Read]:
    async def read() -> int:
        return len(await reader.read(1))

    async with bus.reader(Topic.LOG, 0, offset) as reader:
        yield read


@asynccontextmanager
async def _consumer(bus: KafkaBus, offset: int) -> AsyncIterator[Read]:
    async def read() -> int:
        return len((await consumer.getmany(timeout_ms=1000)).get(at, ()))

    async with AIOKafkaConsumer(bootstrap_servers=bus.settings.bootstrap) as consumer:
        consumer.assign([at := bus.place(Topic.LOG, 0)])
        consumer.seek(at, offset)
        yield read


async def kafka_client(servers: BenchServers, sizes: Sizes) -> list[Figure]:
    """Measure a round trip of one record and of 256, with each pairing of reader and writer."""
    settings = KafkaSettings(bootstrap=servers.kafka, prefix="client")
    await create_topics(settings, cells=1, shared_partitions=1, replication=1, only=[Topic.LOG])
    cpu_us: defaultdict[tuple[int, object, object], list[float]] = defaultdict(list)
    pairings = (_writer, _reader), (_producer, _reader), (_writer, _consumer)
    async with aclosing(KafkaBus(settings)) as bus:
        for count, (writer, reader) in [(n, p) for n in (1, 256) for p in pairings] * sizes.runs:
            _, end = await bus.bounds(Topic.LOG, 0)
            async with writer(bus) as write, reader(bus, end) as read:
                cpu_us[count, writer, reader].append(await _cpu_us(write, read, count, sizes))
    return [
        Figure(f"kafka_{part}_{n}", "µs", cpu_us[n, *pairings[0]], cpu_us[n, *pairing], against)
        for n in (1, 256)
        for part, pairing, against in (
            ("writer", pairings[1], "aiokafka's producer"),
            ("reader", pairings[2], "aiokafka's consumer"),
        )
    ]


async def _cpu_us(write: Write, read: Read, count: int, sizes: Sizes) -> float:
    trips, began_s, give_up = 0, time.process_time(), time.monotonic() + sizes.seconds
    while time.monotonic() < give_up:
        await write(count)
        left, trips = count, trips + 1
        while left:
            left -= await read()
    return 1e6 * (time.process_time() - began_s) / trips
