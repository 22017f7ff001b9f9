"""The supervisor that every run tests, and the recorder of when its sessions' `check()` passes."""

import math
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from random import Random
from typing import Any

from coordinator.chaos.checker.history import BAD_POLICY, ProgramUse, SandboxRef, Span, Work
from coordinator.clock import Clock
from coordinator.errors import Fenced, Unavailable
from coordinator.sdk.replica.delegation import Delegation, deadline_of
from coordinator.sdk.replica.policies import Terms
from coordinator.sdk.replica.replica import Replica
from coordinator.sdk.replica.session import Session
from coordinator.sdk.replica.terminations import Terminated
from coordinator.tasks import background

RESTS_S = (0.5, 5, 5, 60)
LONGEST_WORK_S = 3.0
STOPS_AFTER_S = (0, 0, 0.05, 0.05, 1, math.inf)


@dataclass(slots=True)
class _Watched:
    replica: str
    name: str
    handler_running: bool = True
    span: Span | None = None
    passes_elsewhere: Callable[[bool], bool] = lambda _: False
    """Is told whether `check()` passes, and says whether a delegate still acts."""


class SpanRecorder:
    """Poll each session until its handler has ended and its `check()` has raised."""

    def __init__(self, now: Callable[[], float], opened: Callable[[Span], object]) -> None:
        self.now, self._opened = now, opened
        self._sessions: dict[Session, _Watched] = {}

    def add(self, session: Session, replica: Replica) -> _Watched:
        return self._sessions.setdefault(session, _Watched(replica.id, replica.name))

    def one_served_by(self, name: str) -> Session | None:
        held = (session for session, watched in self._sessions.items() if watched.name == name)
        return next(filter(check_passes, held), None)

    def forget(self, name: str) -> None:
        """Close the spans of a replica whose process has died."""
        for session, watched in list(self._sessions.items()):
            if watched.name == name:
                self._close(watched)
                del self._sessions[session]

    def poll(self) -> None:
        for session, watched in list(self._sessions.items()):
            before = self.now()
            passes = check_passes(session)
            if not (watched.passes_elsewhere(passes) or passes):
                self._close(watched)
                if not watched.handler_running:
                    del self._sessions[session]
                continue
            terms, span = session.terms.revision, watched.span
            revision = terms.policy_revision, terms.auth_epoch
            if span and (span.policy_revision, span.auth_epoch) == revision:
                span.until = before
                continue
            self._close(watched)
            run = SandboxRef(session.workspace, session.sandbox), session.generation, session.epoch
            watched.span = Span(*run, watched.replica, watched.name, *revision, self.now(), before)
            self._opened(watched.span)

    def _close(self, watched: _Watched) -> None:
        if watched.span is not None:
            watched.span.closed_at, watched.span = self.now(), None


@dataclass(frozen=True)
class ChaosSupervisor:
    replica: Replica
    clock: Clock
    recorder: SpanRecorder
    call: Callable[..., Awaitable[Any]]
    """Calls `RecordingRuntimes.answer`, wherever that runs."""
    write_every_s: float
    random: Random
    note_work: Callable[[Work], object] = lambda _: None
    note_program: Callable[[ProgramUse], object] = lambda _: None
    delegates: bool = False
    """Whether it behaves as a sidecar does, whose program may be slow to stop."""

    async def serve(self) -> None:
        handler = self._delegate if self.delegates else self.supervise
        await self.replica.serve(handler, terminate=self._terminate, reports_activity=True)

    async def _terminate(self, ended: Terminated) -> None:
        with suppress(Fenced, Unavailable):
            run = ended.workspace, ended.sandbox, ended.generation
            await self.call(*run, "terminate", ended.termination)

    async def _delegate(self, session: Session) -> None:
        """After an end, go on passing for a while, or until the deadline from before it."""
        deadline = -math.inf

        def passes_elsewhere(passes_here: bool) -> bool:
            nonlocal deadline
            if delegation.ended is None:
                deadline = deadline_of(self.replica) if passes_here else -math.inf
            return self.clock.now() < deadline

        with Delegation(session) as delegation:
            self.recorder.add(session, self.replica).passes_elsewhere = passes_elsewhere
            try:
                await self.supervise(session)
            finally:
                # A program that hands a session back has stopped already.
                lag_s = self.random.choice(STOPS_AFTER_S) if delegation.ended else 0
                deadline = min(deadline, self.clock.now() + lag_s)
                while (left_s := deadline - self.clock.now()) > 0:
                    await self.clock.sleep(max(left_s, 0.001))

    async def supervise(self, session: Session) -> None:
        run = session.workspace, session.sandbox, session.generation
        watched = self.recorder.add(session, self.replica)
        try:
            if not _accepts(session, session.terms):
                return
            session.explain("dialling its runtime")
            await self.call(
                *run, "dial", session.runtime_key and session.runtime_key.id, session.epoch
            )
            proof = session.prove(await self.call(*run, "challenge"))
            receipt = await self.call(*run, "accept", session.grant, proof)
            activation = await session.activate(receipt)
            self.recorder.poll()
            await self.call(*run, "activate", activation)
            duties = self._acknowledge(session), self._work(session), self._use_programs(session)
            async with background(*duties):
                while True:
                    if check_passes(session):
                        await self.call(*run, "write", session.epoch, watched.replica)
                    await self.clock.sleep(self.write_every_s)
        finally:
            watched.handler_running = False

    async def _work(self, session: Session) -> None:
        """Be busy now and then. Some sessions mostly rest, and some hardly do."""
        sandbox, rest_s = (
            SandboxRef(session.workspace, session.sandbox),
            self.random.choice(RESTS_S),
        )
        while True:
            await self.clock.sleep(self.random.expovariate(1 / rest_s))
            if session.move == "imminent":
                continue
            with session.busy():
                self.note_work(work := Work(sandbox, session.epoch, self.recorder.now()))
                try:
                    await self.clock.sleep(self.random.uniform(0, LONGEST_WORK_S))
                finally:
                    work.until, work.cut_for = self.recorder.now(), session.cause

    async def _use_programs(self, session: Session) -> None:
        """Each session finds one of two versions of a program, as if the agent had changed it."""
        await self.clock.sleep(self.random.uniform(0, 1))
        path, sha256 = "/usr/bin/tool", bytes([self.random.randrange(2)]) * 32
        if session._table.is_at_level_2 and await session.pin_program(path, sha256):
            sandbox = SandboxRef(session.workspace, session.sandbox)
            self.note_program(ProgramUse(sandbox, session.generation, path, sha256))

    async def _acknowledge(self, session: Session) -> None:
        async for terms in session.revisions():
            self.recorder.poll()
            if not _accepts(session, terms):
                return
            session.acknowledge(terms)
            self.recorder.poll()


def _accepts(session: Session, terms: Terms) -> bool:
    if terms.policy == BAD_POLICY:
        session.reject("it is not a policy")
    return terms.policy != BAD_POLICY


def check_passes(session: Session) -> bool:
    with suppress(Fenced):
        session.check()
        return True
    return False
