"""Keep a copy of a cell's state current by following its log. It needs no private key."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress

from coordinator.cell_log import log
from coordinator.engine.log.chain import Chain, ChainBroken, Skipped
from coordinator.engine.rules.state import State
from coordinator.errors import TooOld, Unavailable
from coordinator.protocol.records import Batch
from coordinator.replay import log_reader, snapshots
from coordinator.replay.incarnations import IncarnationFinder
from coordinator.transport.connection import Connection
from coordinator.transport.inbox import RETRY_S
from coordinator.transport.ports import OutOfRange, Topic

WAIT_S = 1.0
FRESH_S = 5.0
BEHIND = "Kafka has not delivered the log to its end in time"


class Follower:
    def __init__(
        self, connection: Connection, on_batch: Callable[[Chain, Batch], None] | None = None
    ):
        self.connection, self._on_batch = connection, on_batch
        self._chain: Chain | None = None
        self._position = -1
        self._live_batch_at: float | None = None
        self._last_error: Unavailable | TooOld = Unavailable("kafka", BEHIND)
        self._halted, self._current_at = False, float("-inf")
        self._moved = asyncio.Event()

    @property
    def following(self) -> bool:
        """Whether it was at the log's end within the last `FRESH_S`."""
        return not self._halted and self.connection.clock.now() - self._current_at < FRESH_S

    @property
    def quiet_s(self) -> float:
        """How long ago a batch last arrived, not counting those of a backlog."""
        at = self._live_batch_at
        return float("inf") if at is None else self.connection.clock.now() - at

    def wall_ms(self) -> int:
        """Estimate the log's time now. This machine's date counts only until a batch arrives."""
        logged_ms = self.chain.state.time.wall_ms
        if self._live_batch_at is None:
            return max(logged_ms, self.connection.clock.wall_ms())
        return logged_ms + int(self.quiet_s * 1000)

    @property
    def has_state(self) -> bool:
        return self._chain is not None

    @property
    def chain(self) -> Chain:
        if self._chain is None:
            raise self._last_error
        return self._chain

    async def run(self) -> None:
        try:
            await self._follow_through_failures()
        except TooOld as error:
            log.error("%s", error)
            self._chain, self._last_error, self._halted = None, error, True
            self._wake()
            await asyncio.Event().wait()  # each caller is told, until the process is replaced

    async def _follow_through_failures(self) -> None:
        while True:
            try:
                await self._follow()
            except Unavailable as error:
                if str(error) != str(self._last_error):
                    self.connection.log.warning("cannot follow the log: %s", error)
                self._last_error = error
                await self.connection.clock.sleep(RETRY_S)
            except OutOfRange:
                continue  # `end_of_log` will give the cause
            except ChainBroken as broken:
                await self._await_next_incarnation(broken)

    async def current(self, timeout: float) -> Chain:
        """Return the chain with every batch accepted before this call, or raise `Unavailable`."""
        with suppress(TimeoutError):
            async with self.connection.clock.timeout(timeout):
                _, end = await self.connection.bus.bounds(Topic.LOG, self.connection.partition)
                while self._position < end and not self._halted:
                    await self._moved.wait()
                if self._chain is not None and self._chain.tip and not self._halted:
                    self._current_at = self.connection.clock.now()
                    return self._chain
        raise self._last_error

    async def caught_up(self, timeout: float) -> Chain:
        """Do as `current` does, but wait on for as long as a long log is still being read."""
        while True:
            before = self._position
            try:
                return await self.current(timeout)
            except Unavailable as error:
                if str(error) != BEHIND or (self._chain is not None and self._position == before):
                    raise

    async def cell_time_ms(self, timeout: float) -> int:
        """Estimate the leader's cell time now, from the last batch that was read as it arrived."""
        with suppress(TimeoutError):
            async with self.connection.clock.timeout(timeout):
                while self._live_batch_at is None or self._chain is None:
                    await self._moved.wait()
                elapsed_ms = int((self.connection.clock.now() - self._live_batch_at) * 1000)
                return self._chain.state.time.cell_ms + elapsed_ms
        raise Unavailable(
            "worker", f"no worker of cell {self.connection.cell} is writing to the log"
        )

    async def moved(self, timeout: float) -> None:
        await self.connection.clock.wait(self._moved, timeout)

    async def _follow(self) -> None:
        connection = self.connection
        chain = self._chain = self._chain or await snapshots.load(
            connection, connection.snapshot_keys
        )
        await log_reader.require_tip_in_log(connection, chain)
        backlog_end = await log_reader.end_of_log(connection, chain)
        self._last_error = Unavailable("kafka", BEHIND)
        async with connection.bus.reader(Topic.LOG, connection.partition, chain.offset) as reader:
            while True:
                if reader.position != self._position:
                    self._position = reader.position
                    self._wake()
                checked_lately = connection.clock.now() - self._current_at < WAIT_S
                caught_up = chain.tip is not None and reader.position >= backlog_end
                if (
                    caught_up
                    and not checked_lately
                    and reader.position >= await log_reader.end_of_log(connection, chain)
                ):
                    self._current_at = connection.clock.now()
                saw_foreign = False
                for record in await reader.read(WAIT_S):
                    entry = log_reader.read(chain, record)
                    saw_foreign = saw_foreign or (isinstance(entry, Skipped) and entry.foreign)
                    if isinstance(entry, Batch):
                        self._live_batch_at = (
                            connection.clock.now() if record.offset >= backlog_end else None
                        )
                        if self._on_batch is not None:
                            self._on_batch(chain, entry)
                # Another log may have replaced this one, and grown past this position.
                if saw_foreign:
                    await log_reader.require_tip_in_log(connection, chain)
                await asyncio.sleep(0)

    async def _await_next_incarnation(self, broken: ChainBroken) -> None:
        self._chain, self._position, self._live_batch_at = None, -1, None
        finder = IncarnationFinder(self.connection, broken, self.connection.snapshot_keys)
        with suppress(Unavailable):
            self._chain = await finder.look()
        if self._chain is None:
            log.error("%s", broken)
            self._last_error, self._halted = Unavailable("worker", str(broken)), True
            self._wake()
            self._chain, self._halted = await finder.wait(), False

    def _wake(self) -> None:
        self._moved.set()
        self._moved = asyncio.Event()


async def follower_of(
    followers: Sequence[Follower], wanted: Callable[[State], bool], timeout: float
) -> Follower:
    """Return the first follower whose state is wanted, or else the first, at its log's end.

    The first must be known not to be it before another is used, as two cells may share an id.
    """
    first, *others = followers
    if wanted((await first.current(timeout)).state):
        return first
    failure = None
    # One that already looks right is read first, so that an outage of another does not delay it.
    for each in sorted(others, key=lambda each: not (each.has_state and wanted(each.chain.state))):
        try:
            if wanted((await each.current(timeout)).state):
                return each
        except Unavailable as error:
            failure = error
    if failure is not None:
        raise failure
    return first
