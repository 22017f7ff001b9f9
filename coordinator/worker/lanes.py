"""Read one input topic into a bounded queue, from the position that the log records for it."""

import asyncio
import zlib
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from coordinator.engine.leader.inputs import Gap, Input, ReadThrough
from coordinator.engine.leader.wall_clock import WallClockFilter
from coordinator.errors import Unavailable
from coordinator.protocol.enums import Lane
from coordinator.protocol.records import Position
from coordinator.transport.ports import OutOfRange, Record, Topic
from coordinator.worker.context import WorkerContext

MAX_QUEUED_RECORDS = 2048
MAX_QUEUED_BYTES = 16 * 1024 * 1024


class LaneReader:
    def __init__(
        self,
        context: WorkerContext,
        lane: Lane,
        start: Position,
        wake: asyncio.Event,
        wall: WallClockFilter,
    ) -> None:
        self._wall = wall
        self._context, self._lane, self._topic, self._wake = context, lane, Topic(lane), wake
        self._offset, self._checksum = start.offset, start.checksum
        self._read_to = -1
        self._pending_end: tuple[int, int] | None = None
        self._queued_bytes = 0
        self.queue: deque[Input] = deque()
        self.drained = asyncio.Event()
        self.readable_ms = context.clock.now_ms()
        """When the lane last delivered records, or was found to have none."""
        self._end = start.offset

    @property
    def lag(self) -> int:
        return max(self._end - self._offset, 0) + len(self.queue)

    async def run(self) -> None:
        while True:
            await self._context.retry(self._read)

    async def poll_end(self, reachable: Callable[[], bool]) -> None:
        """Keep asking for the lane's end, and queue a `ReadThrough` when the reader reaches it."""
        context = self._context

        async def ask() -> tuple[int, int]:
            asked_ms = context.clock.now_ms()
            return asked_ms, (await context.bus.bounds(self._topic, context.partition))[1]

        while True:
            with suppress(Unavailable):  # `run` logs the outage
                asked_end = await ask()
                self._end = asked_end[1]
                if self.queue:
                    self.readable_ms = context.clock.now_ms()
                if (
                    self._pending_end is None
                    and reachable()
                    and len(self.queue) < MAX_QUEUED_RECORDS
                ):
                    self._pending_end = asked_end
                    self._queue_read_through()
            await context.clock.sleep(context.heartbeat_s / 2)

    def _queue_read_through(self) -> None:
        if self._pending_end is not None and self._read_to >= self._pending_end[1]:
            self.queue.append(ReadThrough(self._pending_end[0]))
            self._pending_end, self.readable_ms = None, self._context.clock.now_ms()
            self._wake.set()

    async def _read(self) -> None:
        context = self._context
        first, end = await context.bus.bounds(self._topic, context.partition)
        if not first <= self._offset <= end:
            self._skip_to(first)
        # The last record is read again, to check that the topic has not been recreated.
        recheck = self._checksum is not None and self._offset > first
        try:
            start = self._offset - 1 if recheck else self._offset
            async with context.bus.reader(self._topic, context.partition, start) as reader:
                self._read_to = start
                while True:
                    found = await reader.read(context.heartbeat_s)
                    if recheck and found:
                        last, recheck = found.pop(0), False
                        if (last.offset, zlib.crc32(last.value)) != (start, self._checksum):
                            return self._skip_to(first)
                    await self._take(found, reader.position)
        except OutOfRange:
            first, _ = await context.bus.bounds(self._topic, context.partition)
            self._skip_to(first)

    async def _take(self, found: list[Record], position: int) -> None:
        if found:
            self._queued_bytes = self._queued_bytes if self.queue else 0
            self._queued_bytes += sum(len(record.value) for record in found)
            self.queue.extend(found)
            self.readable_ms = self._context.clock.now_ms()
            self._wall.note_append(self.readable_ms, found[-1].at_ms)
            self._offset, self._checksum = found[-1].offset + 1, zlib.crc32(found[-1].value)
            self._wake.set()
        self._read_to = position
        self._queue_read_through()
        if len(self.queue) >= MAX_QUEUED_RECORDS or self._queued_bytes >= MAX_QUEUED_BYTES:
            self.drained.clear()
            await self.drained.wait()

    def _skip_to(self, first: int) -> None:
        self._context.log.warning(
            "the %s topic was trimmed or recreated; expected offset %d, reading from %d",
            *(self._lane, self._offset, first),
        )
        self.queue.append(Gap(self._offset, first))
        self._offset, self._checksum, self._read_to, self._pending_end = first, None, -1, None
        self._wake.set()
