"""The clock that every component is given, so that tests can control time."""

import asyncio
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Protocol


class Timer(Protocol):
    def cancel(self) -> None: ...


class Clock(ABC):
    now: Callable[[], float]
    """Return seconds on a clock that never jumps, and counts while the process or host sleeps."""

    @abstractmethod
    def wall_ms(self) -> int:
        """Return Unix time, which expires commands and tokens but never decides ownership."""

    @abstractmethod
    def call_later(self, seconds: float, callback: Callable[[], object]) -> Timer: ...

    def now_ms(self) -> int:
        return int(self.now() * 1000)

    @asynccontextmanager
    async def timeout(self, seconds: float) -> AsyncIterator[None]:
        """Limit the block's duration as `asyncio.timeout` does, but on this clock."""
        async with asyncio.timeout(None) as scope:
            timer = self.call_later(seconds, lambda: scope.reschedule(0))
            try:
                yield
            finally:
                timer.cancel()

    async def wait(self, event: asyncio.Event, seconds: float) -> bool:
        """Wait for `event` for at most `seconds`, and say whether it is set."""
        if not event.is_set():
            with suppress(TimeoutError):
                async with self.timeout(seconds):
                    await event.wait()
        return event.is_set()

    async def sleep(self, seconds: float) -> None:
        await self.sleep_until_set(asyncio.Event(), seconds)

    async def sleep_until_set(self, alarm: asyncio.Event, seconds: float) -> None:
        """Sleep, unless `alarm` is set sooner. It is cheaper than `wait`, but sets the event."""
        timer = self.call_later(seconds, alarm.set)
        try:
            await alarm.wait()
        finally:
            timer.cancel()


class SystemClock(Clock):
    def __init__(self) -> None:
        # time.monotonic() stops during a host suspend, which would stretch a lease.
        if sys.platform == "linux":
            source = time.CLOCK_BOOTTIME
        else:
            source = time.CLOCK_MONOTONIC  # counts sleep on macOS
        self.now = partial(time.clock_gettime, source)

    def wall_ms(self) -> int:
        return time.time_ns() // 1_000_000

    def call_later(self, seconds: float, callback: Callable[[], object]) -> Timer:
        return asyncio.get_running_loop().call_later(seconds, callback)
