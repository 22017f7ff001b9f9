"""`Bus` on aiokafka."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition
from aiokafka.admin import AIOKafkaAdminClient, RecordsToDelete
from aiokafka.errors import KafkaConnectionError, KafkaError, OffsetOutOfRangeError

from coordinator.config import KafkaSettings
from coordinator.errors import Unavailable
from coordinator.model.codec import printable
from coordinator.model.values import MAX_RECORD_BYTES
from coordinator.transport.ports import Message, OutOfRange, Record, Topic

STOP_S = 1.0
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


async def _start(settings: KafkaSettings, client: Any) -> Any:
    try:
        async with deadline(settings):
            await client.start()
    except BaseException:
        await _stop(client)
        raise
    return client


async def _stop(client: Any) -> None:
    """`stop()` can hang on a send that never ends, and lets its own tasks' cancellation escape."""
    stopping = asyncio.ensure_future(client.stop())
    try:
        await asyncio.wait([stopping], timeout=STOP_S)
    finally:
        stopping.cancel()
    if stopping.done() and not stopping.cancelled() and stopping.exception() is None:
        return
    with suppress(KafkaError, OSError):
        await (getattr(client, "client", None) or client._client).close()


def _consumer(settings: KafkaSettings) -> AIOKafkaConsumer:
    # No group and no reset: positions live in the log, and a lost one must be noticed.
    return AIOKafkaConsumer(
        **client_options(settings),
        group_id=None,
        enable_auto_commit=False,
        auto_offset_reset="none",
        max_partition_fetch_bytes=FETCH_BYTES,
    )


class KafkaReader:
    def __init__(
        self, settings: KafkaSettings, consumer: AIOKafkaConsumer, at: TopicPartition, offset: int
    ) -> None:
        self._settings, self._consumer, self._at = settings, consumer, at
        self.position = offset
        consumer.assign([at])
        consumer.seek(at, offset)

    async def read(self, wait_s: float) -> list[Record]:
        try:
            fetched = await self._consumer.getmany(self._at, timeout_ms=max(wait_s * 1000, 1))
            self.position = await self._consumer.position(self._at)
        except OffsetOutOfRangeError:
            raise OutOfRange from None
        except KafkaError as error:
            raise Unavailable("kafka", f"Kafka topic {self._at.topic}: {error!r}") from error
        return [Record(m.offset, m.key, m.value or b"") for m in fetched.get(self._at, ())]


class KafkaWriter:
    def __init__(self, settings: KafkaSettings) -> None:
        self._settings = settings
        self._producer: AIOKafkaProducer | None = None

    async def send(self, messages: Sequence[Message]) -> list[int]:
        settings = self._settings
        if self._producer is None:
            # Not idempotent: every reader drops repeats, and an idempotent send never gives up.
            # Linger would be a real delay, so callers batch.
            producer = AIOKafkaProducer(
                **client_options(settings),
                acks="all",
                linger_ms=0,
                max_request_size=MAX_RECORD_BYTES,
                max_batch_size=256 * 1024,
            )
            self._producer = await _start(settings, producer)
        sent: list[asyncio.Future[Any]] = []
        try:
            async with deadline(settings):
                for topic, partition, value, key in messages:
                    name = topic_name(settings, topic)
                    try:
                        sent.append(await self._producer.send(name, value, key, partition))
                    except AssertionError:  # how aiokafka says that it has no such partition
                        raise KafkaError(f"{name} has no partition {partition}") from None
                return [(await future).offset for future in sent]
        except BaseException:
            for future in sent:
                if not future.cancel() and not future.cancelled():
                    future.exception()  # or asyncio logs each one that nobody awaited
            await self.aclose()  # a producer that has failed is not to be trusted again
            raise

    async def aclose(self) -> None:
        producer, self._producer = self._producer, None
        if producer is not None:
            await _stop(producer)


class KafkaBus:
    def __init__(self, settings: KafkaSettings) -> None:
        self._settings = settings
        # A connection of its own, so that no question waits behind a long poll.
        self._asker: AIOKafkaConsumer | None = None
        self._starting = asyncio.Lock()

    @asynccontextmanager
    async def reader(self, topic: Topic, partition: int, offset: int) -> AsyncIterator[KafkaReader]:
        # One consumer for each partition: unread data on one stalls a shared consumer's fetches.
        consumer = await _start(self._settings, _consumer(self._settings))
        try:
            at = TopicPartition(topic_name(self._settings, topic), partition)
            yield KafkaReader(self._settings, consumer, at, offset)
        finally:
            await _stop(consumer)

    @asynccontextmanager
    async def writer(self) -> AsyncIterator[KafkaWriter]:
        writer = KafkaWriter(self._settings)
        try:
            yield writer
        finally:
            await writer.aclose()

    async def bounds(self, topic: Topic, partition: int) -> tuple[int, int]:
        asker = await self._ask()
        at = TopicPartition(topic_name(self._settings, topic), partition)
        known = partition in (asker.partitions_for_topic(at.topic) or ())
        if not known and partition >= await self.partitions(topic):
            raise self._missing(f"partition {partition} of topic {at.topic}")
        async with deadline(self._settings):
            first = (await asker.beginning_offsets([at]))[at]
            return first, (await asker.end_offsets([at]))[at]

    async def partitions(self, topic: Topic) -> int:
        asker, name = await self._ask(), topic_name(self._settings, topic)
        async with deadline(self._settings):
            await asker._client.force_metadata_update()
        if not (partitions := asker.partitions_for_topic(name)):
            raise self._missing(f"topic {name}")
        return len(partitions)

    async def trim(self, topic: Topic, partition: int, before: int) -> None:
        at = TopicPartition(topic_name(self._settings, topic), partition)
        async with admin(self._settings) as client:
            await client.delete_records({at: RecordsToDelete(before_offset=before)})

    async def aclose(self) -> None:
        asker, self._asker = self._asker, None
        if asker is not None:
            await _stop(asker)

    async def _ask(self) -> AIOKafkaConsumer:
        async with self._starting:
            if self._asker is None:
                self._asker = await _start(self._settings, _consumer(self._settings))
            return self._asker

    def _missing(self, what: str) -> Unavailable:
        where = self._settings.bootstrap
        return Unavailable("kafka", f"Kafka at {where} has no {what}; `coordinator init` makes it")
