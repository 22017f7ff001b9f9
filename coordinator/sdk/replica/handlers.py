"""Run the handler in a task for each session, and cancel the task when the session ends."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from coordinator.clock import Clock
from coordinator.errors import Fenced
from coordinator.sdk.replica.assignments import HandlerRun
from coordinator.sdk.replica.session import Session

Handler = Callable[[Session], Awaitable[object]]

CLEANUP_S = 5.0

log = logging.getLogger("coordinator.replica")


class HandlerTasks:
    """Not a TaskGroup, in which one handler that ignored cancellation would hold up the rest."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._handler: Handler | None = None
        self._sessions: dict[HandlerRun, Session] = {}
        self._running: dict[HandlerRun, asyncio.Task[None]] = {}
        self._none_running = asyncio.Event()
        self._none_running.set()

    def serve_with(self, handler: Handler) -> None:
        if self._handler is not None:
            raise RuntimeError("a replica serves once")
        self._handler = handler
        for run, session in self._sessions.items():
            self._start(handler, run, session)

    def update(self, run: HandlerRun, make_session: Callable[[HandlerRun], Session]) -> None:
        if run.ended is not None:
            if session := self._sessions.pop(run, None):
                session._wake()
            if task := self._running.get(run):
                task.cancel()
        elif session := self._sessions.get(run):
            session._wake()
        else:
            session = self._sessions[run] = make_session(run)
            if self._handler is not None:
                self._start(self._handler, run, session)

    async def finish(self) -> None:
        """Give cancelled handlers a moment to clean up."""
        if not await self._clock.wait(self._none_running, CLEANUP_S):
            log.warning("%d handlers ignored their cancellation", len(self._running))

    def _start(self, handler: Handler, run: HandlerRun, session: Session) -> None:
        def done(_: object) -> None:
            del self._running[run]
            session.release()
            if not self._running:
                self._none_running.set()

        task = self._running[run] = asyncio.create_task(_run_handler(handler, session))
        task.add_done_callback(done)
        self._none_running.clear()


async def _run_handler(handler: Handler, session: Session) -> None:
    try:
        await session._load()
        await handler(session)
    except Exception as error:
        if isinstance(error, ExceptionGroup) and error.split(Fenced)[1] is None:
            error = error.exceptions[0]
        if isinstance(error, Fenced):
            log.debug("%r stopped: %s", session, error)
            session.release(message=str(error))
        else:
            log.exception("the handler of %r failed, so the session is given back", session)
            # The error's own text could hold a secret.
            session.release(message=f"the handler failed with {type(error).__name__}")
