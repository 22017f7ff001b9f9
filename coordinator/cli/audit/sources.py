"""Open the log that the command line names, and read it with a progress bar."""

import gc
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from coordinator.cli import output
from coordinator.cli.execution import load_config, run_async
from coordinator.clock import SystemClock
from coordinator.config import Config
from coordinator.errors import Damaged, InvalidInput
from coordinator.ops.audit import times
from coordinator.ops.audit.archive import Archive
from coordinator.ops.audit.entries import Filter
from coordinator.ops.audit.scan import LogScan, ScanListener
from coordinator.ops.audit.source import LogSource, OnProgress
from coordinator.ops.audit.times import LogPoint
from coordinator.ops.audit.unseen_names import UnseenNames
from coordinator.protocol.codec import checked
from coordinator.protocol.keys import PublicKey
from coordinator.protocol.values import AboutSandbox, SandboxKey
from coordinator.replay import snapshots
from coordinator.replay.log_reader import replay
from coordinator.transport.connection import Connection, connect, connect_cells

T = TypeVar("T")

CLOCK_SKEW_MS = 2000
DEFAULT_WORKSPACE = "default"


class LogOptions(NamedTuple):
    """Where the command line says to read the log from."""

    archives: Sequence[Path]
    live: bool
    root: str | None
    tolerate: Sequence[str] = ()

    @property
    def standalone(self) -> bool:
        """Return whether no configuration is needed, as archives and a root key were given."""
        return bool(self.archives and self.root and not self.live)

    def sandbox_key(self, workspace: str | None, sandbox: str) -> SandboxKey:
        workspace = workspace or (DEFAULT_WORKSPACE if self.standalone else load_config().workspace)
        return checked(AboutSandbox, workspace=workspace, sandbox=sandbox).key

    @asynccontextmanager
    async def open(self) -> AsyncIterator[LogSource]:
        archives = [Archive(path) for path in self.archives]
        source = partial(LogSource, archives=archives, tolerated=self.tolerate)
        root = PublicKey.parse(self.root) if self.root else None
        if root and self.standalone:
            yield source(archives[0].header.cell, archives[0].header.partition, root)
            return
        async with connect(load_config()) as connection:
            live = self.live or not archives
            yield source(
                connection.cell,
                connection.partition if live else archives[0].header.partition,
                root or connection.root,
                () if root else connection.roots,
                connection=connection if live else None,
            )

    def run(self, work: Callable[[LogSource], Awaitable[T]]) -> T:
        async def opened() -> T:
            async with self.open() as source:
                return await work(source)

        return run_async(opened())


@asynccontextmanager
async def cell_logs(
    config: Config, cells: Collection[str], archives: Sequence[Path]
) -> AsyncIterator[list[LogSource]]:
    """Open each cell's log, with whichever of the archives are its own."""
    opened = [Archive(path) for path in archives]
    async with connect_cells(config, cells) as connections:
        yield [
            LogSource(
                each.cell,
                each.partition,
                config.root,
                config.roots,
                [archive for archive in opened if archive.header.cell == each.cell],
                each,
            )
            for each in connections
        ]


async def require_known(connections: Sequence[Connection], wanted: Filter) -> None:
    """Raise `Refused` if no cell has the names, so that a misspelt one gives no empty answer."""
    unseen = UnseenNames(wanted)
    for each in connections:
        if unseen.fields:
            unseen.look_in(
                (await replay(each, await snapshots.load(each, each.snapshot_keys))).state
            )
    if refusal := unseen.refusal():
        raise refusal


def kafka_of(source: LogSource) -> Connection:
    if source.connection is None:
        raise RuntimeError("the source was opened without Kafka")
    return source.connection


@contextmanager
def progress_bar(label: str, shown: bool = True) -> Iterator[OnProgress]:
    with output.progress(label, None, shown) as update:

        def after_a_page(done: int, total: int) -> None:
            # Whatever outlives a page belongs to the state, so the collector can skip it for good.
            gc.collect(0)
            gc.freeze()
            update(done, total)

        yield after_a_page


async def read(
    source: LogSource,
    listener: ScanListener | None,
    until: LogPoint | None,
    wanted: Filter,
    with_bar: bool = True,
    follow: bool = False,
) -> LogScan:
    """Read the log up to `until` or to its end, and warn of anything wrong with it.

    Raise `Refused` if `wanted` has a name that the log never held, unless the caller will `follow`
    the log and may yet see it.
    """
    _require_in_order(wanted.since, until)
    scan = source.new_scan()
    scan.listener = listener
    if until is not None:
        scan.until = lambda seq, wall_ms: until.compare(seq, wall_ms) < 0
    with progress_bar("Reading the log", with_bar) as update:
        await source.feed(scan, update)
    scan.finish()
    if until is not None and not scan.reached:
        _require_covered(source, scan, until)
    if refusal := (await _unseen_names(source, wanted, scan, with_bar)).refusal():
        if not follow:
            raise refusal
        output.note(f"Warning: so far, {refusal.detail}.")
    if count := scan.counts["foreign"]:
        output.note(f"Warning: {count} records were altered or inserted; see `audit verify`.")
    for note in scan.recoveries:
        output.note(f"Warning: records may be lost at offset {note.offset}, as {note.why}.")
    if source.connection is None and source.archived and until is None:
        output.note(f"The archive was taken at {times.format_time(source.archived.taken_ms)}.")
    return scan


async def _unseen_names(
    source: LogSource, wanted: Filter, scan: LogScan, with_bar: bool
) -> UnseenNames:
    """Look for the filter's names in the state, and then for any that remain in the whole log."""
    unseen = UnseenNames(wanted)
    unseen.look_in(scan.state)
    if unseen.fields:
        search = source.new_scan()
        search.listener, search.until = unseen, lambda *_: not unseen.fields
        # Damage after the requested point does not affect the answer, so just stop there.
        with progress_bar("Looking for the name", with_bar) as update, suppress(Damaged):
            await source.feed(search, update)
    return unseen


def _require_in_order(since: LogPoint | None, until: LogPoint | None) -> None:
    if since is None or until is None or (since.ms is None) != (until.ms is None):
        return
    if since.compare(until.seq or 0, until.ms or 0) > 0:
        raise InvalidInput(f"--since is after --until: {since} and {until}")


def _require_covered(source: LogSource, scan: LogScan, point: LogPoint) -> None:
    seq, known_ms = scan.chain.end.seq, SystemClock().wall_ms() + CLOCK_SKEW_MS
    if source.connection is None and source.archived:
        known_ms = source.archived.taken_ms
    if point.compare(seq, max(known_ms, scan.state.time.wall_ms)) > 0:
        end = LogPoint(seq=seq) if point.ms is None else LogPoint(known_ms)
        what = "log" if source.connection else "archive"
        raise InvalidInput(f"{point} is beyond the {what}: {end}")
