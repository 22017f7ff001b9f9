"""Open the log that the command line names, and read it with a progress bar."""

import gc
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from coordinator.cli import output
from coordinator.cli.execution import load_config, run_async
from coordinator.clock import SystemClock
from coordinator.errors import Damaged, InvalidInput
from coordinator.ops.audit import times
from coordinator.ops.audit.archive import Archive
from coordinator.ops.audit.entries import Filter
from coordinator.ops.audit.reading import Reading, Watcher
from coordinator.ops.audit.source import OnProgress, Source
from coordinator.ops.audit.times import Point
from coordinator.ops.audit.unseen_names import UnseenNames
from coordinator.protocol.codec import checked
from coordinator.protocol.keys import PublicKey
from coordinator.protocol.values import AboutSandbox, SandboxKey
from coordinator.transport.connection import Connection, connect

T = TypeVar("T")

CLOCK_SKEW_MS = 2000
DEFAULT_WORKSPACE = "default"


class Origin(NamedTuple):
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
    async def open(self) -> AsyncIterator[Source]:
        archives = [Archive(path) for path in self.archives]
        source = partial(Source, archives=archives, tolerated=self.tolerate)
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

    def run(self, work: Callable[[Source], Awaitable[T]]) -> T:
        async def opened() -> T:
            async with self.open() as source:
                return await work(source)

        return run_async(opened())


def kafka_of(source: Source) -> Connection:
    if source.connection is None:
        raise RuntimeError("the source was opened without Kafka")
    return source.connection


@contextmanager
def bar(label: str, shown: bool = True) -> Iterator[OnProgress]:
    with output.progress(label, None, shown) as update:

        def after_a_page(done: int, total: int) -> None:
            # Whatever outlives a page belongs to the state, so the collector can skip it for good.
            gc.collect(0)
            gc.freeze()
            update(done, total)

        yield after_a_page


async def read(
    source: Source,
    watcher: Watcher | None,
    until: Point | None,
    wanted: Filter,
    with_bar: bool = True,
    follow: bool = False,
) -> Reading:
    """Read the log up to `until` or to its end, and warn of anything wrong with it.

    Raise `Refused` if `wanted` has a name that the log never held, unless the caller will `follow`
    the log and may yet see it.
    """
    _require_in_order(wanted.since, until)
    reading = source.reading()
    reading.watcher = watcher
    if until is not None:
        reading.until = lambda seq, wall_ms: until.minus(seq, wall_ms) < 0
    with bar("Reading the log", with_bar) as update:
        await source.feed(reading, update)
    reading.finish()
    if until is not None and not reading.reached:
        _require_covered(source, reading, until)
    if refusal := (await _unseen_names(source, wanted, reading, with_bar)).refusal():
        if not follow:
            raise refusal
        output.note(f"Warning: so far, {refusal.detail}.")
    if count := reading.counts["foreign"]:
        output.note(f"Warning: {count} records were altered or inserted; see `audit verify`.")
    for note in reading.recoveries:
        output.note(f"Warning: records may be lost at offset {note.offset}, as {note.why}.")
    if source.connection is None and source.archived and until is None:
        output.note(f"The archive was taken at {times.stamp(source.archived.taken_ms)}.")
    return reading


async def _unseen_names(
    source: Source, wanted: Filter, reading: Reading, with_bar: bool
) -> UnseenNames:
    """Look for the filter's names in the state, and then for any that remain in the whole log."""
    unseen = UnseenNames(wanted)
    unseen.look_in(reading.state)
    if unseen.fields:
        search = source.reading()
        search.watcher, search.until = unseen, lambda *_: not unseen.fields
        # Damage after the requested point does not affect the answer, so just stop there.
        with bar("Looking for the name", with_bar) as update, suppress(Damaged):
            await source.feed(search, update)
    return unseen


def _require_in_order(since: Point | None, until: Point | None) -> None:
    if since is None or until is None or (since.ms is None) != (until.ms is None):
        return
    if since.minus(until.seq or 0, until.ms or 0) > 0:
        raise InvalidInput(f"--since is after --until: {since} and {until}")


def _require_covered(source: Source, reading: Reading, point: Point) -> None:
    seq, known_ms = reading.chain.end.seq, SystemClock().wall_ms() + CLOCK_SKEW_MS
    if source.connection is None and source.archived:
        known_ms = source.archived.taken_ms
    if point.minus(seq, max(known_ms, reading.state.time.wall_ms)) > 0:
        end = Point(seq=seq) if point.ms is None else Point(known_ms)
        what = "log" if source.connection else "archive"
        raise InvalidInput(f"{point} is beyond the {what}: {end}")
