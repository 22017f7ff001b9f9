"""A cell's state, kept current from its log. It needs no private key."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from coordinator.errors import Unavailable
from coordinator.log.chain import Break, Chain, Skipped
from coordinator.model.records import Batch
from coordinator.runner import snapshots, tail
from coordinator.runner.sequels import Search
from coordinator.runner.site import RETRY_S, log
from coordinator.transport.connection import Connection
from coordinator.transport.ports import OutOfRange, Topic

WAIT_S = 1.0
FRESH_S = 5.0
BEHIND = "Kafka has not delivered the log to its end in time"


class Follower:
    def __init__(self, via: Connection, on_batch: Callable[[Chain, Batch], None] | None = None):
        self.via, self._on_batch = via, on_batch
        self._chain: Chain | None = None
        self._position = -1
        self._live_batch_at: float | None = None
        self._trouble = Unavailable("kafka", BEHIND)
        self._halted, self._current_at = False, float("-inf")
        self._moved = asyncio.Event()

    @property
    def following(self) -> bool:
        """Whether it has lately been found to be at the log's end."""
        return not self._halted and self.via.clock.now() - self._current_at < FRESH_S

    @property
    def chain(self) -> Chain:
        if self._chain is None:
            raise self._trouble
        return self._chain

    async def run(self) -> None:
        while True:
            try:
                await self._follow()
            except Unavailable as error:
                if str(error) != str(self._trouble):
                    log.warning("cell %s: cannot follow the log: %s", self.via.cell, error)
                self._trouble = error
                await self.via.clock.sleep(RETRY_S)
            except OutOfRange:
                continue  # `end_of_log` will say what happened
            except Break as broken:
                await self._await_sequel(broken)

    async def current(self, timeout: float) -> Chain:
        """The chain, with everything that was accepted before this call. Fails closed."""
        with suppress(TimeoutError):
            async with self.via.clock.timeout(timeout):
                _, end = await self.via.bus.bounds(Topic.LOG, self.via.partition)
                while self._position < end and not self._halted:
                    await self._moved.wait()
                if self._chain is not None and self._chain.tip and not self._halted:
                    self._current_at = self.via.clock.now()
                    return self._chain
        raise self._trouble

    async def cell_time_ms(self, timeout: float) -> int:
        """About what a leader's clock reads now. It needs a batch that was seen as it landed."""
        with suppress(TimeoutError):
            async with self.via.clock.timeout(timeout):
                while self._live_batch_at is None or self._chain is None:
                    await self._moved.wait()
                elapsed_ms = int((self.via.clock.now() - self._live_batch_at) * 1000)
                return self._chain.state.time.cell_ms + elapsed_ms
        raise Unavailable("worker", f"no worker of cell {self.via.cell} is writing to the log")

    async def moved(self, timeout: float) -> None:
        await self.via.clock.wait(self._moved, timeout)

    async def _follow(self) -> None:
        via = self.via
        chain = self._chain = self._chain or await snapshots.load(via, via.snapshot_keys)
        await tail.check_anchor(via, chain)
        backlog_end = await tail.end_of_log(via, chain)
        self._trouble = Unavailable("kafka", BEHIND)
        async with via.bus.reader(Topic.LOG, via.partition, chain.offset) as reader:
            while True:
                if reader.position != self._position:
                    self._position = reader.position
                    self._wake()
                checked_lately = via.clock.now() - self._current_at < WAIT_S
                caught_up = chain.tip is not None and reader.position >= backlog_end
                if (
                    caught_up
                    and not checked_lately
                    and reader.position >= await tail.end_of_log(via, chain)
                ):
                    self._current_at = via.clock.now()
                strange = False
                for record in await reader.read(WAIT_S):
                    entry = tail.read(chain, record)
                    strange = strange or (isinstance(entry, Skipped) and entry.foreign)
                    if isinstance(entry, Batch):
                        self._live_batch_at = (
                            via.clock.now() if record.offset >= backlog_end else None
                        )
                        if self._on_batch is not None:
                            self._on_batch(chain, entry)
                if strange:  # they may belong to another log, which has grown in this one's place
                    await tail.check_anchor(via, chain)
                await asyncio.sleep(0)

    async def _await_sequel(self, broken: Break) -> None:
        self._chain, self._position, self._live_batch_at = None, -1, None
        search = Search(self.via, broken, self.via.snapshot_keys)
        with suppress(Unavailable):
            self._chain = await search.look()
        if self._chain is None:
            log.error("%s", broken)
            self._trouble, self._halted = Unavailable("worker", str(broken)), True
            self._wake()
            self._chain, self._halted = await search.wait(), False

    def _wake(self) -> None:
        self._moved.set()
        self._moved = asyncio.Event()
