"""A Faust agent that turns the log into OCSF events, at least once, on the `ocsf` topic.

The group's committed offset is the only progress that is kept.
"""

import asyncio
from collections.abc import Sequence

from coordinator.config import KafkaSettings
from coordinator.ops.audit import ocsf
from coordinator.ops.audit.entries import AuditEntry, EntryListener, Filter
from coordinator.ops.audit.export import compact
from coordinator.ops.audit.scan import LogScan
from coordinator.ops.audit.source import LogSource
from coordinator.replay import snapshots
from coordinator.transport.connection import Connection
from coordinator.transport.ports import Message, Record, Topic, Writer
from streams import following

EVENTS_PER_SEND = 1000


def group(kafka: KafkaSettings) -> str:
    return f"{kafka.prefix}.ocsf"


async def committed(kafka: KafkaSettings, partition: int) -> int | None:
    """Return the log offset up to which the agents have exported, or None if none is stored."""
    return await following.committed(kafka, group(kafka), Topic.LOG, partition)


async def exported_before(kafka: KafkaSettings, connection: Connection) -> int | None:
    """Return the first log offset that an agent still needs, or None if no agent has run."""
    position = await committed(kafka, connection.partition)
    if position is None and (await connection.bus.bounds(Topic.OCSF, connection.partition))[1] > 0:
        # A topic's end outlives its records, so it shows that an agent ran and its position was
        # lost. That agent will start again from the beginning.
        return 0
    return position


class Exporter(following.LogFollower):
    """Converts one cell's log records to OCSF events, and writes them to the `ocsf` topic."""

    def __init__(
        self, kafka: KafkaSettings, connection: Connection, source: LogSource, writer: Writer
    ) -> None:
        super().__init__(connection, source)
        self._kafka, self._writer = kafka, writer
        self._entries = EntryListener(Filter(), self._buffer)
        self._unsent: list[Message] = []
        self._start = 0

    def _forget(self) -> None:
        self._scan, self._unsent = None, []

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
    await following.follow(kafka, group(kafka), Topic.LOG, exporters, stop)
