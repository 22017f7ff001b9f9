"""Get a cell's hourly usage, from what the agent stored or by replaying the log."""

from contextlib import aclosing
from typing import NamedTuple

from coordinator.errors import Unavailable
from coordinator.ops.audit.source import LogSource, OnProgress
from coordinator.ops.usage import rows
from coordinator.ops.usage.meter import Meter
from coordinator.ops.usage.rows import Progress, UsageRow
from coordinator.replay.log_reader import records
from coordinator.transport.connection import Connection
from coordinator.transport.ports import Topic

CLOCK_SKEW_MS = 24 * rows.HOUR_MS
"""How far the log's time may be ahead of the broker's."""


class Wanted(NamedTuple):
    from_ms: int
    to_ms: int
    workspace: str | None = None

    def keeps(self, row: UsageRow) -> bool:
        is_inside = self.from_ms <= rows.ms_of(row.start) < self.to_ms
        return is_inside and self.workspace in (None, row.workspace)


class Usage(NamedTuple):
    hours: list[UsageRow]
    through_ms: int
    """The time of the last batch that was counted."""


async def stored_progress(connection: Connection) -> Progress | None:
    first, end = await connection.bus.bounds(Topic.USAGE_PROGRESS, connection.partition)
    last = [r async for r in records(connection, Topic.USAGE_PROGRESS, max(first, end - 1), end)]
    return rows.read(Progress, last[-1].value) if last else None


async def stored(connection: Connection, wanted: Wanted) -> Usage:
    """Progress is written after the rows that it covers, so it is read before them."""
    if (progress := await stored_progress(connection)) is None:
        raise Unavailable(
            "usage",
            f"nothing has counted cell {connection.cell} yet; run `coordinator usage serve`",
        )
    bus, partition = connection.bus, connection.partition
    start = await bus.offset_at(Topic.USAGE, partition, wanted.from_ms - CLOCK_SKEW_MS)
    _, end = await bus.bounds(Topic.USAGE, partition)
    newest: dict[bytes | None, UsageRow] = {}
    async with aclosing(records(connection, Topic.USAGE, start, end)) as found:
        async for record in found:
            if not record.value:  # an operator deleted the key
                newest.pop(record.key, None)
            elif wanted.keeps(row := rows.read(UsageRow, record.value)):
                newest[record.key] = row
    ended = [row for row in newest.values() if rows.ms_of(row.end) <= progress.through_ms]
    return Usage([*ended, *filter(wanted.keeps, progress.open_rows)], progress.through_ms)


async def replayed(source: LogSource, wanted: Wanted, update: OnProgress | None = None) -> Usage:
    hours: list[UsageRow] = []
    scan = source.new_scan()
    scan.listener = meter = Meter(lambda row: hours.extend([row] * wanted.keeps(row)))
    await source.feed(scan, update)
    scan.finish()
    progress = meter.progress(scan.chain)
    return Usage([*hours, *filter(wanted.keeps, progress.open_rows)], progress.through_ms)
