"""Run one cell in one worker: stand by, lead, and stand by again."""

import asyncio
from contextlib import suppress
from typing import Literal

from coordinator.cell_log import log as worker_log
from coordinator.engine.leader.leader import Deposed, Leader
from coordinator.engine.log.chain import Chain, ChainBroken
from coordinator.errors import TooOld, Unavailable
from coordinator.protocol.records import Head
from coordinator.replay import snapshots
from coordinator.replay.incarnations import IncarnationFinder
from coordinator.worker.context import WorkerContext
from coordinator.worker.control import RunnerControl
from coordinator.worker.standby import Standby
from coordinator.worker.term import Term

HANDOVER_S = 5.0
READY_WITHIN_MS = 1000


class CellRunner:
    def __init__(self, context: WorkerContext) -> None:
        self.context = context
        self.control = RunnerControl()
        self.role: Literal["standby", "leader", "halted", "stopped"] = "standby"
        self.chain: Chain | None = None
        self.halted: str | None = None
        self._current: Standby | Term | None = None
        self._not_leading = asyncio.Event()
        self._not_leading.set()

    @property
    def ready(self) -> bool:
        """Whether it holds the state up to the log's end, and Kafka has answered recently."""
        if self._current is None or self.chain is None or self.control.stopping:
            return False
        return (
            self.context.clock.now_ms() - self._current.caught_up_ms
            < READY_WITHIN_MS + self.context.timing.silence_ms
        )

    async def run(self) -> None:
        """Run until cancelled or handed over. Any failure halts this cell, and is not raised."""
        try:
            while not self.control.stopping:
                try:
                    await self._alternate_roles()
                except ChainBroken as broken:
                    finder, why = (
                        IncarnationFinder(self.context, broken, self.context.signers),
                        str(broken),
                    )
                else:
                    break
                self._discard()
                self.chain = await self.context.retry(finder.look) or await self._stay_halted(
                    finder, why
                )
            self.role = "stopped"
        except TooOld as error:  # the cell itself is well, so Redis is told nothing
            self._stop_serving(str(error))
        except Exception as error:
            self.context.log.exception("unexpected failure")
            await self._halt(
                f"cell {self.context.cell} is halted by a fault in the worker: {error!r}"
            )

    async def _stay_halted(self, finder: IncarnationFinder, why: str) -> Chain:
        """Stay halted until `coordinator recover` starts a new incarnation."""
        await self._halt(why)
        chain = await finder.wait()
        self.role, self.halted, self.control.claim_requested = (
            "standby",
            None,
            self.control.assigned,
        )
        return chain

    async def _halt(self, why: str) -> None:
        self._stop_serving(why)
        with suppress(Unavailable):
            await self.context.projection.note_halt(why)

    def _stop_serving(self, why: str) -> None:
        self.role, self.chain, self.halted, self._current = "halted", None, why, None
        worker_log.error("%s", why)

    async def hand_over(self) -> None:
        """Finish the current batch and resign, so that a standby takes over at once."""
        self.control.stop()
        await self.context.clock.wait(self._not_leading, HANDOVER_S)

    async def _alternate_roles(self) -> None:
        context = self.context
        witness: Head | None = None
        stepped_down = False
        while not self.control.stopping:
            if self.chain is None:
                self.chain = await context.retry(self._load)
            standby = self._current = Standby(
                context, self.chain, self.control, witness, stepped_down
            )
            leader = await standby.until_leading()
            witness = await self._lead(leader)
            stepped_down = witness is None and not leader.ahead_of_the_log
            if leader.ahead_of_the_log:
                self._discard()  # decisions cannot be undone, so the state is read again

    def _discard(self) -> None:
        if self.chain is not None:
            self.chain.state.discard()
        self.chain = None

    async def _load(self) -> Chain:
        try:
            return await snapshots.load(self.context, self.context.signers)
        except Exception:
            self.control.warm.set()
            raise

    async def _lead(self, leader: Leader) -> Head | None:
        log, term = self.context.log, leader.chain.end.term
        self.role = "leader"
        self._not_leading.clear()
        log.info("leading term %d from batch %d", term, leader.chain.end.seq)
        try:
            self._current = Term(self.context, leader, self.control)
            await self._current.run()
            log.info("handed over term %d", term, extra={"event": "term_handed_over"})
            return None
        except Deposed as deposed:
            log.warning("term %d is over; standing by", term, extra={"event": "term_lost"})
            return deposed.witness
        finally:
            self.role = "standby"
            self._not_leading.set()
