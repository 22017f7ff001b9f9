"""One cell's life in one worker: stand by, lead, and stand by again."""

import asyncio
from contextlib import suppress
from typing import Literal

from coordinator.engine.leader.leader import Deposed, Leader
from coordinator.engine.log.chain import Chain, ChainBroken
from coordinator.errors import Unavailable
from coordinator.protocol.records import Head
from coordinator.replay import snapshots
from coordinator.replay.incarnations import IncarnationFinder
from coordinator.worker.context import WorkerContext, log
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
        self._part: Standby | Term | None = None
        self._not_leading = asyncio.Event()
        self._not_leading.set()

    @property
    def ready(self) -> bool:
        """Whether it holds the state up to the log's end, and has lately heard from Kafka."""
        if self._part is None or self.chain is None or self.control.stopping:
            return False
        return (
            self.context.clock.now_ms() - self._part.current_ms
            < READY_WITHIN_MS + self.context.timing.silence_ms
        )

    async def run(self) -> None:
        """Run until cancelled or handed over. A fault halts this cell, and raises nothing."""
        try:
            while not self.control.stopping:
                try:
                    await self._take_turns()
                except ChainBroken as broken:
                    search, why = (
                        IncarnationFinder(self.context, broken, self.context.signers),
                        str(broken),
                    )
                else:
                    break
                self._discard()
                self.chain = await self.context.retry(search.look) or await self._idle(search, why)
            self.role = "stopped"
        except Exception as error:
            log.exception("cell %s: unexpected failure", self.context.cell)
            await self._halt(
                f"cell {self.context.cell} is halted by a fault in the worker: {error!r}"
            )

    async def _idle(self, search: IncarnationFinder, why: str) -> Chain:
        """Stay halted until an operator's recovery."""
        await self._halt(why)
        chain = await search.wait()
        self.role, self.halted, self.control.claim_requested = (
            "standby",
            None,
            self.control.assigned,
        )
        return chain

    async def _halt(self, why: str) -> None:
        self.role, self.chain, self.halted, self._part = "halted", None, why, None
        log.error("%s", why)
        with suppress(Unavailable):
            await self.context.projection.note_halt(why)

    async def hand_over(self) -> None:
        """Finish the batch in hand and resign, so that a standby takes over at once."""
        self.control.stop()
        await self.context.clock.wait(self._not_leading, HANDOVER_S)

    async def _take_turns(self) -> None:
        context = self.context
        witness: Head | None = None
        let_go = False
        while not self.control.stopping:
            if self.chain is None:
                self.chain = await context.retry(self._load)
            standby = self._part = Standby(context, self.chain, self.control, witness, let_go)
            leader = await standby.until_leading()
            witness = await self._lead(leader)
            let_go = witness is None and not leader.ahead_of_the_log
            if leader.ahead_of_the_log:
                self._discard()  # decisions cannot be undone, so the state is read afresh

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
        cell, term = self.context.cell, leader.chain.end.term
        self.role = "leader"
        self._not_leading.clear()
        log.info("cell %s: leading term %d from batch %d", cell, term, leader.chain.end.seq)
        try:
            self._part = Term(self.context, leader, self.control)
            await self._part.run()
            log.info("cell %s: handed over term %d", cell, term)
            return None
        except Deposed as deposed:
            log.warning("cell %s: term %d is over; standing by", cell, term)
            return deposed.witness
        finally:
            self.role = "standby"
            self._not_leading.set()
