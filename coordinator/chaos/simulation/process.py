"""A simulated process: a clock of its own, and tasks that can be paused or killed together."""

import asyncio
from collections.abc import Callable, Coroutine
from contextvars import Context
from typing import Any

from coordinator.chaos.simulation.loop import PAUSE_STATE, PauseState, VirtualLoop
from coordinator.clock import Clock, Timer
from coordinator.testing.clock import RESOLUTION_S, START_WALL_MS


class VirtualClock(Clock):
    def __init__(self, loop: VirtualLoop, rate: float = 1.0, start_s: float = 0.0) -> None:
        self._loop, self._rate = loop, rate
        self.now = lambda: start_s + rate * loop.time()
        self.wall_error_ms = 0

    def wall_ms(self) -> int:
        return START_WALL_MS + int(self._loop.time() * 1000) + self.wall_error_ms

    def call_later(self, seconds: float, callback: Callable[[], object]) -> Timer:
        timer: Timer = self._loop.call_later(max(seconds, 0) / self._rate + RESOLUTION_S, callback)
        return timer


class SimProcess:
    def __init__(self, name: str, loop: VirtualLoop, clock: VirtualClock) -> None:
        self.name, self.clock, self._loop = name, clock, loop
        self.dead = False
        self.countdown: tuple[int, Callable[[], object]] | None = None
        """A fault to trigger after this many more fault points."""
        self.task: asyncio.Task[None] | None = None
        self._pause_state = PauseState()
        self._pauses = 0

    def start(self, main: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self.task = self._spawn(main)
        return self.task

    def before_terminating(self, work: Coroutine[Any, Any, Any]) -> None:
        """Run `work` inside the process, and then terminate it."""
        last = self._spawn(work)
        last.add_done_callback(lambda _: self.terminate())
        if self.task is not None:
            self.task.add_done_callback(lambda _: last.cancel())

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        context = Context()
        context.run(PAUSE_STATE.set, self._pause_state)
        return self._loop.create_task(work, context=context)

    def pause(self) -> None:
        self._pauses += 1
        self._pause_state.paused = not self.dead

    def resume(self) -> None:
        self._pauses -= 1
        if not self._pauses:
            self._loop.unpause(self._pause_state)

    def kill(self) -> None:
        """Kill the process. Its tasks still unwind, but nothing that they do now has any effect."""
        self.dead = True
        self._loop.unpause(self._pause_state)
        self.terminate()

    def terminate(self) -> None:
        if self.task is not None and not self.task.cancelling():
            self.task.cancel()

    async def fault_point(self) -> None:
        """Let a crash or a pause happen here. Call it just before and after each side effect."""
        if self.countdown is not None:
            left, trigger = self.countdown
            self.countdown = (left - 1, trigger) if left else None
            if not left:
                trigger()
                await asyncio.sleep(0)
