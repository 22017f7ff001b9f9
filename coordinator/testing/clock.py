"""A clock that moves only when it is told to."""

import asyncio
import heapq
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count

from coordinator.clock import Clock

START_WALL_MS = 1_800_000_000_000
QUIET_TURNS = 24
"""The event loop is taken to be idle after this many turns with no timer, message or lookup."""
MAX_TURNS = 5_000_000
RESOLUTION_S = 1e-6


@dataclass(order=True)
class _Timer:
    at: float
    number: int
    callback: Callable[[], object] | None = field(compare=False)

    def cancel(self) -> None:
        self.callback = None


class ManualClock(Clock):
    def __init__(self) -> None:
        self.now = lambda: self._seconds
        self.activity = 0
        self._seconds = 0.0
        self._timers: list[_Timer] = []
        self._numbers = count()

    def wall_ms(self) -> int:
        return START_WALL_MS + self.now_ms()

    def call_later(self, seconds: float, callback: Callable[[], object]) -> _Timer:
        self.activity += 1
        # Without the margin, rounding could wake a sleeper just too early, over and over.
        at = self._seconds + max(seconds, 0) + RESOLUTION_S
        timer = _Timer(at, next(self._numbers), callback)
        heapq.heappush(self._timers, timer)
        return timer

    async def settle(self) -> None:
        """Let every task run until it waits for time."""
        quiet = 0
        for _ in range(MAX_TURNS):
            before = self.activity
            await asyncio.sleep(0)
            quiet = quiet + 1 if self.activity == before else 0
            if quiet == QUIET_TURNS:
                return
        raise RuntimeError("something keeps running without waiting for time to pass")

    async def advance(self, seconds: float, until: Callable[[], object] = lambda: False) -> None:
        """Move through each timer in turn, and stop early if `until` becomes true."""
        end = self._seconds + seconds
        await self.settle()
        while not until():
            if not self._timers or self._timers[0].at > end:
                self._seconds = end
                return
            timer = heapq.heappop(self._timers)
            if timer.callback is not None:
                self._seconds = max(self._seconds, timer.at)
                timer.callback()
                await self.settle()
