"""A stream that takes turns, is rate-limited, and checks the session before each write."""

import time
from collections.abc import Callable

from coordinator import Fenced
from coordinator.proxy.supervisor.throttle import Counted, Throttle
from coordinator.proxy.wire.streams import Stream


class GuardedStream(Stream):
    def __init__(
        self,
        stream: Stream,
        check: Callable[[], None],
        throttle: Throttle,
        counted: Counted,
        received: bytes = b"",
    ) -> None:
        self._stream, self._check, self._throttle = stream, check, throttle
        self._counted, self._unpaid, self._unread = counted, 0, received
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
        try:
            self._check()
        except Fenced as error:
            raise ConnectionAbortedError(str(error)) from None
        self._stream.write(data)
        self._unpaid += len(data)
        self._throttle.counts[self._counted] += len(data)

    async def drain(self) -> None:
        if self._unpaid:
            unpaid, self._unpaid, self.used_at = self._unpaid, 0, time.monotonic()
            await self._throttle.spend("bytes", unpaid)
        await self._stream.drain()

    def write_eof(self) -> None:
        self._stream.write_eof()

    def close(self) -> None:
        self._stream.close()
