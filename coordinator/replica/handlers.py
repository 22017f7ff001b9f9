"""One task for each tenure: started when it opens, and cancelled when it ends."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from coordinator.clock import Clock
from coordinator.errors import Fenced
from coordinator.replica.ledger import Tenure
from coordinator.replica.session import Session

Handler = Callable[[Session], Awaitable[object]]

CLEANUP_S = 5.0

log = logging.getLogger("coordinator.replica")


class Handlers:
    """Not a TaskGroup, which would let one handler that ignores cancellation hold up the rest."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._handler: Handler | None = None
        self._sessions: dict[Tenure, Session] = {}
        self._running: dict[Tenure, asyncio.Task[None]] = {}
        self._none_running = asyncio.Event()
        self._none_running.set()

    def serve_with(self, handler: Handler) -> None:
        if self._handler is not None:
            raise RuntimeError("a replica serves once")
        self._handler = handler
        for tenure, session in self._sessions.items():
            self._start(handler, tenure, session)

    def update(self, tenure: Tenure, make_session: Callable[[Tenure], Session]) -> None:
        if tenure.ended is not None:
            if session := self._sessions.pop(tenure, None):
                session._wake()
            if task := self._running.get(tenure):
                task.cancel()
        elif session := self._sessions.get(tenure):
            session._wake()
        else:
            session = self._sessions[tenure] = make_session(tenure)
            if self._handler is not None:
                self._start(self._handler, tenure, session)

    async def finish(self) -> None:
        """Give cancelled handlers a moment to clean up."""
        if not await self._clock.wait(self._none_running, CLEANUP_S):
            log.warning("%d handlers ignored their cancellation", len(self._running))

    def _start(self, handler: Handler, tenure: Tenure, session: Session) -> None:
        def done(_: object) -> None:
            del self._running[tenure]
            session.release()
            if not self._running:
                self._none_running.set()

        task = self._running[tenure] = asyncio.create_task(_run(handler, session))
        task.add_done_callback(done)
        self._none_running.clear()


async def _run(handler: Handler, session: Session) -> None:
    try:
        await session._load()
        await handler(session)
    except Exception as error:
        if isinstance(error, ExceptionGroup) and error.split(Fenced)[1] is None:
            error = error.exceptions[0]
        if isinstance(error, Fenced):
            log.debug("%r stopped: %s", session, error)
        else:
            log.exception("the handler of %r failed, so the session is given back", session)
