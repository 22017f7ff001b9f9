"""Decide when an agent's connection has been unused for long enough to be closed.

A session cannot move while it has a connection, so during a move each is closed much sooner. An
HTTP/2 client is told which streams it may send again. An HTTP/1.1 client cannot be, so one that is
in regular use is given time for one more request, whose response says `Connection: close`.
"""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from coordinator.proxy.supervisor.context import SandboxContext
from coordinator.proxy.supervisor.guarded import GuardedStream

HTTP1_S = 6.3
"""Longer than httpx and Node reuse a connection, so no request of theirs can cross the close. It is
no round number, so that it is not the moment at which a polling client sends."""
IMMINENT_HTTP1_S = 0.7
"""New connections are held while a move is imminent, so waiting any longer would be noticed."""
HTTP2_S = 0.02
BEFORE_FIRST_REQUEST_S = 5.0
"""Clients do not try again when a new connection is closed."""


class Unused(Exception):
    """The connection has no request in flight, and is to be closed in an orderly way."""


class KeepAlive:
    def __init__(self, context: SandboxContext, socket: GuardedStream) -> None:
        self._context, self._socket, self._changed = context, socket, asyncio.Event()
        self._in_flight, self._has_served, self.has_ended = 0, False, False
        self.go_away: Callable[[], None] | None = None
        """Set once the connection speaks HTTP/2."""

    @contextmanager
    def open(self) -> Iterator[None]:
        self._context.move_watchers.add(self._changed)
        try:
            with self._context.session.postpone_move():
                yield
        finally:
            self._context.move_watchers.discard(self._changed)

    @contextmanager
    def in_use(self, is_request: bool = True) -> Iterator[None]:
        self._in_flight, self._has_served = self._in_flight + 1, is_request
        try:
            with self._context.session.busy():
                yield
        finally:
            self._in_flight -= 1
            if self._context.session.move:
                self._changed.set()

    async def run(self) -> None:
        """Raise `Unused`, or `TimeoutError` if a request has stalled."""
        while (left_s := self._socket.used_at + self._limit_s() - time.monotonic()) > 0:
            self._changed.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(left_s):
                    await self._changed.wait()
        if self._in_flight:
            raise TimeoutError
        self.has_ended = True
        if self.go_away is not None:
            self.go_away()
        raise Unused

    def _limit_s(self) -> float:
        idle_s = self._context.settings.idle_seconds
        if self._in_flight or not self._context.session.move:
            return idle_s
        if not self._has_served:
            return min(idle_s, BEFORE_FIRST_REQUEST_S)
        if self.go_away is not None:
            return min(idle_s, HTTP2_S)
        if not self._socket.is_quiet:  # a request has arrived, and waits for its turn
            self._socket.used_at = time.monotonic()
        is_imminent = self._context.session.move == "imminent"
        return min(idle_s, IMMINENT_HTTP1_S if is_imminent else HTTP1_S)
