"""Read a log's records from archives, from Kafka, or from archives and then Kafka."""

from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from copy import copy
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise

from coordinator.engine.log.chain import Chain
from coordinator.errors import Damaged, InvalidInput, Unavailable
from coordinator.ops.audit.archive import Archive, Header
from coordinator.ops.audit.scan import LogScan
from coordinator.protocol.keys import PublicKey
from coordinator.protocol.values import digest_of
from coordinator.replay import log_reader
from coordinator.transport.connection import Connection
from coordinator.transport.ports import OutOfRange, Record, Topic

FOLLOW_WAIT_S = 1.0
RETRY_S = 0.5

OnProgress = Callable[[int, int], object]
"""Called with the number of records done, and the total."""


@dataclass
class LogSource:
    cell: str
    partition: int
    root: PublicKey
    roots: Sequence[PublicKey] = ()
    archives: list[Archive] = field(default_factory=list)
    connection: Connection | None = None
    """None if only the archives are to be read."""
    tolerated: Sequence[str] = ()

    def __post_init__(self) -> None:
        """Check every archive in full, so that no answer comes from a damaged one."""
        self.archives = sorted(self.archives, key=lambda a: (a.header.first, a.header.end))
        for archive in self.archives:
            self.require_ours(archive)
            archive.check()
        for before, after in pairwise(self.archives):
            if before.header.end != after.header.first:
                spans = f"offset {before.header.end} is followed by {after.header.first}"
                raise InvalidInput(f"archives {before.path} and {after.path} do not meet: {spans}")

    @property
    def archived(self) -> Header | None:
        return self.archives[-1].header if self.archives else None

    def require_ours(self, archive: Archive) -> None:
        header, what = archive.header, f"archive {archive.path}"
        if header.cell != self.cell:
            raise Damaged(what, header.first, f"it is of cell {header.cell}, not {self.cell}")
        if header.root != self.root.raw:
            why = f"it is under another root key, {PublicKey(header.root)}"
            raise Damaged(what, header.first, why)

    def without_kafka(self) -> "LogSource":
        archives_only = copy(self)
        archives_only.connection = None
        return archives_only

    def new_scan(self) -> LogScan:
        new_chain = partial(Chain, self.cell, self.partition, self.root, self.roots)
        return LogScan(new_chain, "foreign" in self.tolerated)

    async def extent(self) -> tuple[int, int]:
        """Return the first and end offsets, after checking that Kafka continues the archives."""
        archived = self.archived
        first, end = (self.archives[0].header.first, archived.end) if archived else (0, 0)
        if self.connection is None:
            return first, end
        held_from, held_to = await self.connection.bus.bounds(Topic.LOG, self.partition)
        if archived is None:
            return held_from, held_to
        if end < held_from:
            raise Damaged("the log", end, f"the archives end here, and Kafka starts at {held_from}")
        overlap = max(end - 1, held_from), min(end, held_to)
        last = log_reader.records(self.connection, Topic.LOG, *overlap)
        found = [digest_of(record.value) async for record in last]
        if end > held_to or (archived.last and found not in ([], [archived.last])):
            why = "Kafka does not hold the archive's last record, so it is no longer the same log"
            raise Damaged("the log", min(end - 1, held_to), why)
        return first, held_to

    async def pages(self, start: int, end: int) -> AsyncGenerator[list[Record], None]:
        for archive in self.archives:
            for page in archive.pages() if start < archive.header.end else ():
                yield [record for record in page if start <= record.offset < end]
                if page and page[-1].offset + 1 >= end:
                    return
            start = max(start, archive.header.end)
        if self.connection is None or start >= end:
            return
        try:
            async with self.connection.bus.reader(Topic.LOG, self.partition, start) as reader:
                while (start := reader.position) < end:
                    yield [r for r in await reader.read(log_reader.STALL_S) if r.offset < end]
                    if reader.position == start:
                        raise Unavailable("kafka", f"Kafka did not deliver log offset {start}")
        except OutOfRange:
            raise Unavailable("kafka", "Kafka's log changed while it was being read") from None

    async def feed(self, scan: LogScan, update: OnProgress | None = None) -> None:
        """Give `scan` the records up to the log's current end, or until it stops."""
        first, end = await self.extent()
        start = scan.offset or first
        if start < first:
            raise Damaged("the log", start, f"it was trimmed to offset {first} while it was read")
        if start > end:
            why = f"it ends before records that were read, so {log_reader.LOST}"
            raise Damaged("the log", end, why)
        async with aclosing(self.pages(start, end)) as pages:
            async for page in pages:
                if not scan.read_all(page):
                    return
                if update is not None:
                    update(scan.offset - start, end - start)

    async def follow(self, scan: LogScan, caught_up: Callable[[], object]) -> None:
        """Give `scan` each new record until it stops, retrying through outages."""
        connection = self.connection
        while connection is not None and not scan.reached:
            try:
                await self.feed(scan)
                async with connection.bus.reader(Topic.LOG, self.partition, scan.offset) as reader:
                    while not scan.reached:
                        scan.require_unbroken()
                        caught_up()
                        scan.read_all(await reader.read(FOLLOW_WAIT_S))
            except (Unavailable, OutOfRange):
                await connection.clock.sleep(RETRY_S)
