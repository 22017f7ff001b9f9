"""`Bus` on aiokafka."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from itertools import chain
from typing import Any

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition
from aiokafka.admin import AIOKafkaAdminClient, RecordsToDelete
from aiokafka.errors import KafkaConnectionError, KafkaError, OffsetOutOfRangeError

from coordinator.config import KafkaSettings
from coordinator.errors import Unavailable
from coordinator.model.codec import printable
from coordinator.model.values import MAX_RECORD_BYTES
from coordinator.transport.brokers import SLOW_S, Brokers
from coordinator.transport.guard import Guard
from coordinator.transport.ports import Message, OutOfRange, Record, Topic

STOP_S = 1.0
ABANDON_S = 0.05
QUIET_READ_S = 2.0
"""Longer than a default heartbeat, so that a reader of a live cell never has to ask."""
FETCH_BYTES = 1024 * 1024


def topic_name(settings: KafkaSettings, topic: Topic) -> str:
    return f"{settings.prefix}.{topic}"


def client_options(settings: KafkaSettings) -> dict[str, Any]:
    return {
        "bootstrap_servers": settings.bootstrap.split(","),
        "client_id": "sandbox-coordinator",
        "request_timeout_ms": settings.timeout_ms,
    }


@asynccontextmanager
async def deadline(settings: KafkaSettings) -> AsyncIterator[None]:
    """aiokafka retries some calls for ever, so each gets a deadline here."""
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
    client = AIOKafkaAdminClient(**client_options(settings))
    try:
        async with deadline(settings):
            await client.start()
            yield client
    finally:
        await client.close()


async def _stop(client: Any, patience_s: float = STOP_S) -> None:
    """`stop()` can hang on a send that never ends, and lets its own tasks' cancellation escape."""
    stopping = asyncio.ensure_future(client.stop())
    try:
        await asyncio.wait([stopping], timeout=patience_s)
    finally:
        stopping.cancel()
    if stopping.done() and not stopping.cancelled() and stopping.exception() is None:
        return
    # Its tasks would otherwise wait for ever: for an answer, or for metadata from a closed client.
    if isinstance(client, AIOKafkaProducer) and client._sender.sender_task is not None:
        client._sender.sender_task.cancel()
        held = client._message_accumulator
        for batch in chain(held._pending_batches, *held._batches.values()):
            batch._drain_waiter.cancel()  # or asyncio logs that nobody awaited its failure
            batch.failure(KafkaError("the producer was abandoned"))
    inner = _inner(client)
    inner._md_update_fut = inner._md_update_fut or asyncio.Future()
    inner._md_update_fut.cancel()
    with suppress(KafkaError, OSError):
        await inner.close()


def _inner(client: Any) -> Any:
    return client.client if isinstance(client, AIOKafkaProducer) else client._client


class KafkaReader:
    def __init__(self, bus: "KafkaBus", consumer: Any, topic: Topic, at: TopicPartition) -> None:
        self._bus, self._consumer, self._topic, self._at = bus, consumer, topic, at
        self.guard = Guard(bus.brokers, lambda: _inner(consumer).cluster, QUIET_READ_S)
        self.position = 0

    async def read(self, wait_s: float) -> list[Record]:
        try:
            async with self.guard.call([self._at]):
                fetched = await self._consumer.getmany(self._at, timeout_ms=max(wait_s * 1000, 1))
                self.position = await self._consumer.position(self._at)
        except OffsetOutOfRangeError:
            first, end = await self._bus.bounds(self._topic, self._at.partition)
            if first <= self.position <= end:
                raise Unavailable("kafka", "a broker that no longer leads was asked") from None
            raise OutOfRange from None
        except KafkaError as error:
            raise Unavailable("kafka", f"Kafka topic {self._at.topic}: {error}") from error
        if fetched:
            self.guard.progress()
        found = fetched.get(self._at, ())
        return [Record(m.offset, m.key, m.value or b"", m.timestamp) for m in found]


class KafkaWriter:
    def __init__(self, bus: "KafkaBus") -> None:
        self._bus, self._settings = bus, bus.settings
        self._open: tuple[AIOKafkaProducer, Guard] | None = None

    async def send(self, messages: Sequence[Message]) -> list[int]:
        if not messages:
            return []
        places = [self._bus.place(message.topic, message.partition) for message in messages]
        producer, guard = self._open or await self._start(places[0])
        sent: list[asyncio.Future[Any]] = []
        guard.progress()
        try:
            async with deadline(self._settings), guard.call(set(places)):
                for (name, partition), message in zip(places, messages, strict=True):
                    try:
                        sent.append(
                            await producer.send(name, message.value, message.key, partition)
                        )
                    except AssertionError:  # how aiokafka says that it has no such partition
                        raise KafkaError(f"{name} has no partition {partition}") from None
                return [(await future).offset for future in sent]
        except BaseException:
            for future in sent:
                if not future.cancel() and not future.cancelled():
                    future.exception()  # or asyncio logs each one that nobody awaited
            await self.aclose(ABANDON_S)  # a producer that has failed is not to be trusted again
            raise

    async def aclose(self, patience_s: float = STOP_S) -> None:
        was_open, self._open = self._open, None
        if was_open is not None:
            was_open[1].close()
            await _stop(was_open[0], patience_s)

    async def _start(self, at: TopicPartition) -> tuple[AIOKafkaProducer, Guard]:
        # Not idempotent: every reader drops repeats, and an idempotent send never gives up.
        # Linger would be a real delay, so callers batch.
        producer = await self._bus.start(
            AIOKafkaProducer,
            at,
            acks="all",
            linger_ms=0,
            max_request_size=MAX_RECORD_BYTES,
            max_batch_size=256 * 1024,
        )
        self._open = producer, Guard(self._bus.brokers, lambda: producer.client.cluster, SLOW_S)
        return self._open


class KafkaBus:
    def __init__(self, settings: KafkaSettings) -> None:
        self.settings = settings
        options = client_options(settings)
        self.brokers = Brokers(options.pop("bootstrap_servers"), options)

    @asynccontextmanager
    async def reader(self, topic: Topic, partition: int, offset: int) -> AsyncIterator[KafkaReader]:
        # One consumer for each partition: unread data on one stalls a shared consumer's fetches.
        # No group and no reset: positions live in the log, and a lost one must be noticed.
        at = self.place(topic, partition)
        consumer = await self.start(
            AIOKafkaConsumer,
            at,
            group_id=None,
            enable_auto_commit=False,
            auto_offset_reset="none",
            max_partition_fetch_bytes=FETCH_BYTES,
        )
        reader, patience_s = KafkaReader(self, consumer, topic, at), STOP_S
        try:
            consumer.assign([at])
            consumer.seek(at, offset)
            reader.position = offset
            yield reader
        except Unavailable:
            patience_s = ABANDON_S
            raise
        finally:
            reader.guard.close()
            await _stop(consumer, patience_s)

    @asynccontextmanager
    async def writer(self) -> AsyncIterator[KafkaWriter]:
        writer = KafkaWriter(self)
        try:
            yield writer
        finally:
            await writer.aclose()

    async def bounds(self, topic: Topic, partition: int) -> tuple[int, int]:
        at = self.place(topic, partition)
        async with deadline(self.settings):
            found = await self.brokers.bounds(*at)
        if found is None:
            await self.partitions(topic)
            raise self._missing(f"partition {partition} of topic {at.topic}")
        return found

    async def partitions(self, topic: Topic) -> int:
        name = topic_name(self.settings, topic)
        async with deadline(self.settings):
            count = (await self.brokers.agreed(name, 0)).partitions
        if not count:
            raise self._missing(f"topic {name}")
        return count

    async def trim(self, topic: Topic, partition: int, before: int) -> None:
        async with admin(self.settings) as client:
            await client.delete_records({self.place(topic, partition): RecordsToDelete(before)})

    async def aclose(self) -> None:
        await self.brokers.aclose()

    def place(self, topic: Topic, partition: int) -> TopicPartition:
        return TopicPartition(topic_name(self.settings, topic), partition)

    async def start(self, kind: Any, at: TopicPartition, **options: Any) -> Any:
        """aiokafka tries its brokers one at a time, so it gets only those that just answered."""
        async with deadline(self.settings):
            witnesses = (await self.brokers.agreed(*at)).witnesses
        hosts = [
            f"[{host}]:{port}" if ":" in host else f"{host}:{port}" for host, port in witnesses
        ]
        client = kind(**client_options(self.settings) | {"bootstrap_servers": hosts}, **options)
        try:
            async with deadline(self.settings):
                await client.start()
        except BaseException:
            await _stop(client, ABANDON_S)
            raise
        return client

    def _missing(self, what: str) -> Unavailable:
        where = self.settings.bootstrap
        return Unavailable("kafka", f"Kafka at {where} has no {what}; `coordinator init` makes it")
