"""Read decision records from Kafka: the newest of one sandbox, or all of a period."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from dataclasses import replace
from typing import NamedTuple

from coordinator.errors import Unavailable
from coordinator.ops.requests.batches import BatchVerifier, VerifiedBatch
from coordinator.ops.requests.gaps import GapFinder, first_unfinished_epoch
from coordinator.ops.requests.rows import Decided, RequestRow
from coordinator.protocol.replies import SandboxStatus
from coordinator.protocol.request_records import MAX_PARTITIONS, message_key, partition_of
from coordinator.protocol.values import SandboxKey
from coordinator.replay.backwards import newest_first
from coordinator.replay.log_reader import records
from coordinator.sdk.status_reader import StatusReader
from coordinator.transport.connection import Connection
from coordinator.transport.ports import OutOfRange, Topic

CLOCK_SKEW_MS = 60_000
"""How far a supervisor's clock may be ahead of the broker's."""
STATUS_S = 2.0


class Selection(NamedTuple):
    denied: bool = False
    since_ms: int | None = None
    until_ms: int | None = None

    def keeps(self, row: RequestRow) -> bool:
        if self.denied and row.action not in ("denied", "missing"):
            return False
        is_early = row.action != "missing" and row.time_ms < (self.since_ms or 0)
        return not is_early and (self.until_ms is None or row.time_ms <= self.until_ms)


class Cursor(NamedTuple):
    offset: int
    below_epoch: int | None
    """Gaps are looked for in the epochs below this. If None, below the highest that is seen."""


class Page(NamedTuple):
    rows: list[RequestRow]
    """The oldest first."""
    end: int
    next: Cursor | None
    """Where older records may be."""
    has_expired: bool
    """Kafka has deleted the partition's oldest records."""


class RequestReader:
    def __init__(self, connection: Connection) -> None:
        self._connection, self._bus = connection, connection.bus
        self.verifier = BatchVerifier(connection.all_roots, connection.cell)
        self._statuses, self.has_statuses = StatusReader(connection, STATUS_S), True

    async def status(self, key: SandboxKey) -> SandboxStatus | None:
        """Ask Redis whether the newest epoch has ended. After one failure, stop asking."""
        if self.has_statuses:
            with suppress(Unavailable):
                return await self._statuses.sandbox(*key)
        self.has_statuses = False
        return None

    async def newest(
        self,
        key: SandboxKey,
        wanted: Selection,
        limit: int,
        before: Cursor,
        *,
        after: int | None = None,
        seconds: float = float("inf"),
    ) -> Page:
        """Read back until there are `limit` rows, which the last batch may exceed.

        If it reaches the offset `after`, the caller already has the gaps, and gets none.
        """
        own, clock = message_key(self._connection.cell, *key), self._connection.clock
        at = await self._at(partition_of(own, await self._bus.partitions(Topic.REQUESTS)), wanted)
        first, end = max(at.first, after or 0), min(at.end, before.offset)
        batches, count, stop_at, stopped = list[VerifiedBatch](), 0, clock.now() + seconds, None
        async with aclosing(newest_first(at.connection, Topic.REQUESTS, first, end)) as found:
            async for record in found:
                if record.offset < at.start and batches and not _follows_another(batches[-1], at):
                    first = record.offset + 1
                    break
                if record.key == own and (batch := self.verifier.open(record)):
                    kept = [x._replace(event={}) for x in batch.records if wanted.keeps(x.row)]
                    batches.append(batch._replace(records=kept))
                    count += len(kept)
                    await asyncio.sleep(0)
                if record.offset > first and (count >= limit or clock.now() > stop_at):
                    stopped = record.offset
                    break
        finder = GapFinder(key)
        rows = [each.row for b in reversed(batches) if finder.add(b) for each in b.records]
        below = max(finder.epochs, default=0) if before.below_epoch is None else before.below_epoch
        if after is None or stopped is not None:
            rows += [gap.row for gap in finder.gaps(below, first == 0 and stopped is None)]
        rows.sort(key=lambda row: (row.epoch, row.action == "missing", row.time_ms))
        following = None if stopped is None else Cursor(stopped, min([below, *finder.epochs]))
        return Page(rows, end, following, at.first > 0)

    async def every(
        self, names: tuple[str, ...], wanted: Selection
    ) -> AsyncGenerator[Decided, None]:
        """Yield the records of the cell, a workspace or a sandbox, as `names` has 0, 1 or 2 parts.

        Each sandbox's come in order, and the rows for a partition's gaps after its records.
        """
        prefix, count = (
            message_key(self._connection.cell, *names),
            await self._bus.partitions(Topic.REQUESTS),
        )
        every = range(min(count, MAX_PARTITIONS))
        for partition in [partition_of(prefix, count)] if len(names) == 2 else every:
            began_ms, finders = self._connection.clock.wall_ms(), dict[SandboxKey, GapFinder]()
            at, lacking = await self._at(partition, wanted), dict[bytes, GapFinder]()
            async with aclosing(self._batches(at, prefix)) as batches:
                async for batch in batches:
                    key = SandboxKey(batch.grant.workspace, batch.grant.sandbox)
                    if key not in finders:
                        finders[key] = GapFinder(key)
                        if _follows_another(batch, at):
                            lacking[message_key(self._connection.cell, *key)] = finders[key]
                    for each in batch.records if finders[key].add(batch) else ():
                        if wanted.keeps(each.row):
                            yield each
            with_nothing_earlier = await self._add_the_batch_before(at, lacking)
            for key, finder in finders.items():
                below, status = max(finder.epochs), await self.status(key)
                if status is not None and (status.since_ms or 0) < began_ms:
                    below = first_unfinished_epoch(status, began_ms)
                is_whole = at.start == 0 or (at.first == 0 and finder in with_nothing_earlier)
                for gap in finder.gaps(below, is_whole):
                    if wanted.keeps(gap.row):
                        yield gap

    async def _add_the_batch_before(
        self, at: "_Range", lacking: dict[bytes, GapFinder]
    ) -> set[GapFinder]:
        """Give each finder its sandbox's last batch before the period. Return those with none."""
        end = at.start if lacking else at.first
        async with aclosing(newest_first(at.connection, Topic.REQUESTS, at.first, end)) as found:
            async for record in found:
                if record.key in lacking and (batch := self.verifier.open(record)):
                    finder = lacking.pop(record.key)
                    if batch.grant.epoch < min(finder.epochs):
                        finder.add(batch)
                    if not lacking:
                        break
        return set(lacking.values())

    async def _batches(self, at: "_Range", prefix: bytes) -> AsyncGenerator[VerifiedBatch, None]:
        try:
            async with aclosing(records(at.connection, Topic.REQUESTS, at.start, at.end)) as found:
                async for record in found:
                    is_wanted = (record.key or b"").startswith(prefix)
                    if is_wanted and (batch := self.verifier.open(record)):
                        yield batch
        except OutOfRange:
            raise Unavailable("kafka", "decision records expired while they were read") from None

    async def _at(self, partition: int, wanted: Selection) -> "_Range":
        first, end = await self._bus.bounds(Topic.REQUESTS, partition)
        start = first
        if wanted.since_ms is not None:
            since_ms = wanted.since_ms - CLOCK_SKEW_MS
            start = await self._bus.offset_at(Topic.REQUESTS, partition, since_ms)
        return _Range(replace(self._connection, partition=partition), first, start, end)


class _Range(NamedTuple):
    connection: Connection
    first: int
    start: int
    end: int


def _follows_another(batch: VerifiedBatch, period: _Range) -> bool:
    """Return whether an earlier epoch may have ended inside the period, and lost records there."""
    return batch.offset >= period.start and batch.place[1] == 0 and batch.grant.epoch > 1
