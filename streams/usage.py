"""A Faust agent that writes each workspace's hourly usage to the `usage` topic.

It keeps no Faust table, since a table's updates and its offsets are not committed together and an
event could count twice. Each row is derived from the log under a stable key, so a repeat replaces
it with the same value. Its progress is one record, which is written after the rows that it covers.
"""

import asyncio
from collections.abc import Sequence
from contextlib import aclosing, suppress

import msgspec

from coordinator.config import KafkaSettings
from coordinator.errors import Unavailable
from coordinator.ops.audit.scan import LogScan
from coordinator.ops.audit.source import LogSource
from coordinator.ops.usage.meter import Meter
from coordinator.ops.usage.reader import stored_progress
from coordinator.ops.usage.rows import HOUR_MS, Progress, UsageRow
from coordinator.replay import snapshots
from coordinator.transport.connection import Connection
from coordinator.transport.ports import Message, Record, Topic, Writer
from streams import following

ROWS_PER_SEND = 1000
SHORTEST_REST_S, LONGEST_REST_S = 1.0, 60.0
PROGRESS_BYTES_PER_S = 20_000
LAST_SAVE_S = 3.0


class UsageCounter(following.LogFollower):
    def __init__(
        self, connection: Connection, source: LogSource, writer: Writer, window_ms: int = HOUR_MS
    ) -> None:
        super().__init__(connection, source)
        self._writer, self._window_ms = writer, window_ms
        self._unsent: list[Message] = []
        self._meter = Meter(self._buffer, window_ms)
        self._saved_hash: bytes | None = None
        self._save_at = 0.0

    async def _begin(self) -> LogScan:
        """Rebuild the state at the stored progress. If the log has no such batch, count it all."""
        self._meter, self._unsent = Meter(self._buffer, self._window_ms), []
        progress, self._saved_hash = await stored_progress(self._connection), None
        if progress is not None and (scan := await self._scan_to(progress)):
            self._meter.restore(scan.state, progress)
            self._saved_hash = progress.hash
        else:
            scan = self._source.new_scan()
        scan.listener = self._meter
        self._connection.log.info("counting usage from log offset %d", scan.offset)
        return scan

    async def _scan_to(self, progress: Progress) -> LogScan | None:
        scan = self._source.new_scan()
        saved = await snapshots.newest(self._connection, self._connection.snapshot_keys)
        if saved.tip is not None and saved.end.seq <= progress.seq:
            scan.resume(saved)
        first, end = await self._source.extent()
        start, end = max(scan.offset, first), min(progress.offset + 1, end)
        async with aclosing(self._source.pages(start, end)) as pages:
            async for page in pages:
                scan.read_all(page)
                await asyncio.sleep(0)
        tip = scan.chain.tip
        is_there = tip is not None and (tip.hash, tip.offset) == (progress.hash, progress.offset)
        return scan if is_there and not scan.broken and progress.offset < end else None

    async def _read(self, scan: LogScan, records: Sequence[Record]) -> None:
        scan.read_all(record for record in records if record.offset >= scan.offset)
        await asyncio.sleep(0)
        await self._send(scan, self._connection.clock.now() >= self._save_at)

    async def save(self) -> None:
        """Store the progress now, so that the next agent has the least to read again."""
        with suppress(TimeoutError, Unavailable):
            async with asyncio.timeout(LAST_SAVE_S), self._lock:
                if self._scan is not None:
                    await self._send(self._scan, True)

    async def _send(self, scan: LogScan, with_progress: bool) -> None:
        while self._unsent:
            await self._writer.send(self._unsent[:ROWS_PER_SEND])
            del self._unsent[:ROWS_PER_SEND]
        if with_progress and (tip := scan.chain.tip) and tip.hash != self._saved_hash:
            connection, value = (
                self._connection,
                msgspec.json.encode(self._meter.progress(scan.chain)),
            )
            key = connection.cell.encode()
            await self._writer.send(
                [Message(Topic.USAGE_PROGRESS, connection.partition, value, key)]
            )
            rest_s = min(max(len(value) / PROGRESS_BYTES_PER_S, SHORTEST_REST_S), LONGEST_REST_S)
            self._saved_hash, self._save_at = tip.hash, connection.clock.now() + rest_s

    def _buffer(self, row: UsageRow) -> None:
        value = msgspec.json.encode(row)
        self._unsent.append(Message(Topic.USAGE, self._connection.partition, value, row.key))


async def count(
    kafka: KafkaSettings, counters: dict[int, UsageCounter], stop: asyncio.Event
) -> None:
    await following.follow(kafka, f"{kafka.prefix}.usage", Topic.LOG, counters, stop)
    await asyncio.gather(*(counter.save() for counter in counters.values()))
