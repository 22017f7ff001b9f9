"""A Faust agent that turns the log into OCSF events, at least once, on the `ocsf` topic.

The group's committed offset is the only progress that is kept. A message is acknowledged only after
Kafka has acknowledged its events, because Faust would otherwise commit a message whose agent
raised. Faust can also drop messages around a rebalance, so any that it skips are read from the log.
"""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import aclosing
from functools import partial
from typing import Any

from aiokafka.protocol.commit import OffsetCommitRequest

from coordinator.cell_log import log
from coordinator.config import KafkaSettings
from coordinator.engine.log.chain import ChainBroken
from coordinator.errors import Damaged, Unavailable
from coordinator.ops.audit import ocsf
from coordinator.ops.audit.entries import AuditEntry, EntryListener, Filter
from coordinator.ops.audit.export import compact
from coordinator.ops.audit.scan import LogScan
from coordinator.ops.audit.source import LogSource
from coordinator.replay import snapshots
from coordinator.replay.log_reader import require_tip_in_log
from coordinator.transport.connection import Connection
from coordinator.transport.kafka.bus import about_groups, admin
from coordinator.transport.kafka.topics import topic_name
from coordinator.transport.ports import Message, Record, Topic, Writer
from streams.membership import make_app, stay_in_group

COMMIT_EVERY_S = 1.0
CATCH_UP_EVERY_S = 5.0
RETRY_S = 0.5
EVENTS_PER_SEND = 1000
OFFSET_RETENTION_MS = 100 * 365 * 24 * 60 * 60 * 1000
"""Unless a commit names its own retention, Kafka drops it 7 days after the last agent stops."""
_SETTINGS = {
    "broker_commit_interval": COMMIT_EVERY_S,
    # A log that is deleted is unassigned, and by default its return is not seen for five minutes.
    "consumer_metadata_max_age_ms": 2000,
    # Faust would not stop or rebalance while a message waits. It is simply delivered again.
    "stream_wait_empty": False,
}


def group(kafka: KafkaSettings) -> str:
    return f"{kafka.prefix}.ocsf"


async def committed(kafka: KafkaSettings, partition: int) -> int | None:
    """Return the log offset up to which the agents have exported, or None if none is stored."""
    async with admin(kafka) as client:
        offsets = await about_groups(lambda: client.list_consumer_group_offsets(group(kafka)))
    found = offsets.get((topic_name(kafka, Topic.LOG), partition))
    return None if found is None or found.offset < 0 else int(found.offset)


async def exported_before(kafka: KafkaSettings, connection: Connection) -> int | None:
    """Return the first log offset that an agent still needs, or None if no agent has run."""
    position = await committed(kafka, connection.partition)
    if position is None and (await connection.bus.bounds(Topic.OCSF, connection.partition))[1] > 0:
        # A topic's end outlives its records, so it shows that an agent ran and its position was
        # lost. That agent will start again from the beginning.
        return 0
    return position


class Exporter:
    """Converts one cell's log records to OCSF events, and writes them to the `ocsf` topic."""

    def __init__(
        self, kafka: KafkaSettings, connection: Connection, source: LogSource, writer: Writer
    ) -> None:
        self._kafka, self._connection = kafka, connection
        self._source, self._writer = source, writer
        self.cell = connection.cell
        self._entries = EntryListener(Filter(), self._buffer)
        self._unsent: list[Message] = []
        self._scan: LogScan | None = None
        self._start = 0
        self._lock = asyncio.Lock()

    async def export(self, delivered: Record | None) -> None:
        """Export up to `delivered`, or to the log's end if it is None, retrying through outages."""
        reported = False
        async with self._lock:
            while True:
                try:
                    return await self._export(delivered)
                except Unavailable as error:
                    if not reported:
                        self._connection.log.warning("%s; retrying", error)
                    reported = True
                    await self._connection.clock.sleep(RETRY_S)

    async def reset(self) -> None:
        async with self._lock:
            self._scan, self._unsent = None, []

    async def _export(self, delivered: Record | None) -> None:
        if self._scan is not None and delivered is None and not self._scan.broken:
            try:
                await require_tip_in_log(self._connection, self._scan.chain)
            except ChainBroken:  # the log was cut or trimmed, so the position means nothing
                self._scan = None
        scan = self._scan = self._scan or await self._begin()
        if delivered is None or delivered.offset > scan.offset:
            first, end = await self._source.extent()
            end = end if delivered is None else delivered.offset
            async with aclosing(self._source.pages(max(scan.offset, first), end)) as pages:
                async for page in pages:
                    await self._read(scan, page)
        await self._read(scan, [delivered] if delivered else [])
        if scan.broken and delivered is not None:
            await self._export(None)  # a recovery may follow
        try:
            scan.require_unbroken()
        except Damaged as damage:
            if scan.chain.tip is None and (await self._source.extent())[0] > 0:
                raise  # waiting would not bring back what was trimmed
            raise Unavailable("worker", f"{damage}; waiting for a recovery") from None

    async def _begin(self) -> LogScan:
        """Start at the newest snapshot if all before it is exported, or else at the log's start."""
        connection, scan = self._connection, self._source.new_scan()
        start = await committed(self._kafka, connection.partition) or 0
        first, end = await connection.bus.bounds(Topic.LOG, connection.partition)
        self._start = start if start <= end else 0
        saved = await snapshots.newest(connection, connection.snapshot_keys)
        # A recovery may have reused offsets, so all that follows one is sent again.
        usable = first > 0 or not saved.state.incarnation
        if saved.tip is not None and saved.offset <= self._start and usable:
            scan.resume(saved)
        scan.listener = self._entries = EntryListener(Filter(), self._buffer)
        connection.log.info("exporting from log offset %d", self._start)
        return scan

    async def _read(self, scan: LogScan, records: Sequence[Record]) -> None:
        for record in records:
            if record.offset >= scan.offset:
                offsets_reused = scan.broken or scan.recoveries
                self._entries.muted = record.offset < self._start and not offsets_reused
                scan.read_all([record])
        await asyncio.sleep(0)
        while self._unsent:
            await self._writer.send(self._unsent[:EVENTS_PER_SEND])
            del self._unsent[:EVENTS_PER_SEND]

    def _buffer(self, entry: AuditEntry) -> None:
        value = compact(ocsf.event(entry, self._connection.cell)).encode()
        message = Message(Topic.OCSF, self._connection.partition, value, entry.id.encode())
        self._unsent.append(message)


async def stream(kafka: KafkaSettings, exporters: dict[int, Exporter], stop: asyncio.Event) -> None:
    """Export until `stop` is set. At a break in a log, wait for a recovery and skip nothing."""
    failure: asyncio.Future[None] = asyncio.get_running_loop().create_future()
    mine: set[int] = set()
    # Neither Faust nor aiokafka has a setting for it. This process is in no other group.
    OffsetCommitRequest.DEFAULT_RETENTION_TIME = OFFSET_RETENTION_MS

    async def stop_on_error(work: Callable[[], Any]) -> None:
        try:
            await work()
        except Exception as error:  # Faust would restart the agent at the next message
            if not failure.done():
                failure.set_exception(error)
            stop.set()
            await asyncio.Future()

    async def export(events: Any) -> None:
        async for event in events.noack().events():
            message = event.message
            # Another deployment's cell may share the topic, and must not be marked as exported.
            if exporter := exporters.get(message.partition):
                record = Record(message.offset, None, message.value or b"")
                await stop_on_error(lambda: exporter.export(record))  # noqa: B023 - it is awaited at once
                await events.ack(event)

    async def catch_up_periodically() -> None:
        """Read to the log's end, in case Faust dropped the last message and no other follows."""
        while True:
            await asyncio.sleep(CATCH_UP_EVERY_S)
            for partition, exporter in exporters.items():
                await (exporter.export(None) if partition in mine else exporter.reset())

    def assigned(partitions: set[int]) -> None:
        mine.clear()
        mine.update(partitions)
        cells = [exporter.cell for at, exporter in exporters.items() if at in mine]
        log.info("assigned cells: %s", ", ".join(cells) or "none")

    app = partial(make_app, kafka, group(kafka), Topic.LOG, export, assigned, **_SETTINGS)
    catching_up = asyncio.create_task(stop_on_error(catch_up_periodically))
    try:
        await stay_in_group(app, stop)
    finally:
        catching_up.cancel()
    if failure.done():
        failure.result()
