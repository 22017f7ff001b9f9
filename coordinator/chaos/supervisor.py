"""The supervisor that every run tests, and the watch on its sessions' `check()`."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from coordinator.chaos.checker.history import Box, Span
from coordinator.clock import Clock
from coordinator.errors import Fenced
from coordinator.sdk.replica.replica import Replica
from coordinator.sdk.replica.session import Session
from coordinator.tasks import background


@dataclass(slots=True)
class _Watched:
    replica: str
    name: str
    handled: bool = True
    span: Span | None = None


class Watch:
    """A session is watched until its handler has ended and its `check()` has raised."""

    def __init__(self, now: Callable[[], float], opened: Callable[[Span], object]) -> None:
        self._now, self._opened = now, opened
        self._sessions: dict[Session, _Watched] = {}

    def add(self, session: Session, replica: Replica) -> _Watched:
        return self._sessions.setdefault(session, _Watched(replica.id, replica.name))

    def forget(self, name: str) -> None:
        """Its process has died."""
        for session, watched in list(self._sessions.items()):
            if watched.name == name:
                self._close(watched)
                del self._sessions[session]

    def look(self) -> None:
        for session, watched in list(self._sessions.items()):
            before = self._now()
            try:
                session.check()
            except Fenced:
                self._close(watched)
                if not watched.handled:
                    del self._sessions[session]
                continue
            terms, span = session.terms.revision, watched.span
            revision = terms.policy_revision, terms.auth_epoch
            if span and (span.policy_revision, span.auth_epoch) == revision:
                span.until = before
                continue
            self._close(watched)
            run = Box(session.workspace, session.sandbox), session.generation, session.epoch
            watched.span = Span(*run, watched.replica, watched.name, *revision, self._now(), before)
            self._opened(watched.span)

    def _close(self, watched: _Watched) -> None:
        if watched.span is not None:
            watched.span.closed_at, watched.span = self._now(), None


@dataclass(frozen=True)
class Supervisor:
    replica: Replica
    clock: Clock
    watch: Watch
    call: Callable[..., Awaitable[Any]]
    """Reaches `Runtimes.answer`."""
    write_every_s: float

    async def supervise(self, session: Session) -> None:
        run = session.workspace, session.sandbox, session.generation
        watched = self.watch.add(session, self.replica)
        try:
            proof = session.prove(await self.call(*run, "challenge"))
            receipt = await self.call(*run, "accept", session.grant, proof)
            activation = await session.activate(receipt)
            self.watch.look()
            await self.call(*run, "activate", activation)
            async with background(self._acknowledge(session)):
                while True:
                    if _passes(session):
                        await self.call(*run, "write", session.epoch, watched.replica)
                    await self.clock.sleep(self.write_every_s)
        finally:
            watched.handled = False

    async def _acknowledge(self, session: Session) -> None:
        async for terms in session.revisions():
            self.watch.look()
            session.acknowledge(terms)
            self.watch.look()


def _passes(session: Session) -> bool:
    with suppress(Fenced):
        session.check()
        return True
    return False
