"""Check the session before each write, and hold the write while a revision is being applied."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

from coordinator import Fenced
from coordinator.proxy.supervisor.throttle import Counted, Throttle
from coordinator.proxy.wire.streams import Stream


class Gate:
    """It is open while the session's `check` passes. If the session ends, its waiters are
    cancelled."""

    def __init__(self, check: Callable[[], None]) -> None:
        self._check, self._reopened = check, asyncio.Event()
        self.holding: set[GuardedStream] = set()

    def is_open(self) -> bool:
        try:
            self._check()
        except Fenced:
            return False
        return True

    async def wait(self) -> None:
        while not self.is_open():
            await self._reopened.wait()

    def reopen(self) -> None:
        """Call it once the session is activated, and after each acknowledgement."""
        if self.is_open():
            while self.holding:
                self.holding.pop().write_what_is_held()
            self._reopened.set()
            self._reopened.clear()


class GuardedStream(Stream):
    """It also takes turns with other workspaces, and keeps to its rates."""

    def __init__(
        self,
        stream: Stream,
        gate: Gate,
        throttle: Throttle,
        counted: Counted,
        received: bytes = b"",
    ) -> None:
        self._stream, self._gate, self._throttle = stream, gate, throttle
        self._counted, self._unpaid, self._unread = counted, 0, received
        self._held, self._end_is_held = b"", False
        self.used_at = time.monotonic()

    @property
    def is_quiet(self) -> bool:
        return self._stream.is_quiet and not self._unread

    @property
    def is_blocked(self) -> bool:
        return self._stream.is_blocked

    async def receive(self) -> bytes:
        # Stored first, so that a caller that is cancelled while it waits loses no data.
        self._unread = self._unread or await self._stream.receive()
        # Bytes are paid for once they are written, so a new connection must wait for that debt too.
        await self._throttle.spend("bytes", 0)
        await self._throttle.wait_turn()
        data, self._unread, self.used_at = self._unread, b"", time.monotonic()
        return data

    def write(self, data: bytes) -> None:
        if self._gate.is_open() and not self._held:
            self._stream.write(data)
        else:
            self._held += data
            self._gate.holding.add(self)
        self._unpaid += len(data)
        self._throttle.counts[self._counted] += len(data)

    def write_what_is_held(self) -> None:
        held, self._held = self._held, b""
        with suppress(OSError):  # the next read or write reports it
            self._stream.write(held)
            if self._end_is_held:
                self._stream.write_eof()

    async def drain(self) -> None:
        if self._held:
            await self._gate.wait()
        if self._unpaid:
            unpaid, self._unpaid, self.used_at = self._unpaid, 0, time.monotonic()
            await self._throttle.spend("bytes", unpaid)
        await self._stream.drain()

    def write_eof(self) -> None:
        if self._held:
            self._end_is_held = True
        else:
            self._stream.write_eof()

    def close(self) -> None:
        self._held = b""
        self._gate.holding.discard(self)
        self._stream.close()
