"""An event loop whose time jumps to the next timer, and whose processes can be paused."""

import asyncio
import heapq
from collections import deque
from collections.abc import Callable, Coroutine
from contextvars import Context, ContextVar, copy_context
from itertools import count
from typing import TYPE_CHECKING, Any, TypeVar

T = TypeVar("T")

MAX_TIME_S = 7200
MAX_STEPS_AT_ONE_INSTANT = 1_000_000


class Stuck(Exception):
    pass


class PauseState:
    """Shared by all the tasks of one process. While it is paused, none of them runs."""

    def __init__(self) -> None:
        self.paused = False
        self.waiting: list[_Step] = []


PAUSE_STATE: ContextVar[PauseState | None] = ContextVar("pause_state", default=None)


class _Step:
    __slots__ = ("arguments", "callback", "context")

    def __init__(self, callback: Callable[..., object], arguments: Any, context: Context) -> None:
        self.callback: Callable[..., object] | None = callback
        self.arguments, self.context = arguments, context

    def cancel(self) -> None:
        self.callback = None


class _Task(asyncio.Task[Any]):
    """A task with a deterministic hash, because a TaskGroup cancels its tasks in set order."""

    number = 0

    def __hash__(self) -> int:
        return self.number


if TYPE_CHECKING:
    _Loop = Any  # its stubs make every method abstract, sockets and subprocesses included
else:
    _Loop = asyncio.AbstractEventLoop


class VirtualLoop(_Loop):  # type: ignore[misc]
    """As much of asyncio's loop as tasks, futures and timeouts use."""

    def __init__(self) -> None:
        self._now = 0.0
        self._ready: deque[_Step] = deque()
        self._timers: list[tuple[float, int, _Step]] = []
        self._numbers = count()
        self.failures: list[str] = []

    def run(self, main: Coroutine[Any, Any, T]) -> T:
        outer = asyncio._get_running_loop()
        asyncio._set_running_loop(self)
        try:
            task = self.create_task(main)
            while not task.done():
                self._run_ready()
                self._advance(task)
        finally:
            asyncio._set_running_loop(outer)
        result: T = task.result()
        return result

    def unpause(self, pause_state: PauseState) -> None:
        self._ready.extend(pause_state.waiting)
        pause_state.paused, pause_state.waiting = False, []

    def _run_ready(self) -> None:
        ready = self._ready
        for _ in range(MAX_STEPS_AT_ONE_INSTANT):
            if not ready:
                return
            step = ready.popleft()
            if step.callback is None:
                continue
            pause_state = step.context.get(PAUSE_STATE)
            if pause_state is not None and pause_state.paused:
                pause_state.waiting.append(step)
            else:
                step.context.run(step.callback, *step.arguments)
        raise Stuck(f"something keeps running at {self._now:.3f} s without waiting for time")

    def _advance(self, main: asyncio.Task[Any]) -> None:
        while self._timers:
            at, _, step = heapq.heappop(self._timers)
            if step.callback is not None:
                self._now = max(self._now, at)
                if self._now > MAX_TIME_S:
                    raise Stuck(f"something still runs after {MAX_TIME_S} s")
                return self._ready.append(step)
        if not main.done():
            raise Stuck("every task waits, and no timer is set")
        return None

    def time(self) -> float:
        return self._now

    def call_soon(self, callback: Any, *arguments: Any, context: Context | None = None) -> Any:
        step = _Step(callback, arguments, copy_context() if context is None else context)
        self._ready.append(step)
        return step

    def call_at(
        self, when: float, callback: Any, *arguments: Any, context: Context | None = None
    ) -> Any:
        step = _Step(callback, arguments, copy_context() if context is None else context)
        heapq.heappush(self._timers, (when, next(self._numbers), step))
        return step

    def call_later(
        self, delay: float, callback: Any, *arguments: Any, context: Context | None = None
    ) -> Any:
        return self.call_at(self._now + delay, callback, *arguments, context=context)

    def create_future(self) -> asyncio.Future[Any]:
        return asyncio.Future(loop=self)

    def create_task(self, coro: Any, **options: Any) -> asyncio.Task[Any]:
        task = _Task.__new__(_Task)
        task.number = next(self._numbers)  # before __init__, which hashes it
        asyncio.Task.__init__(task, coro, loop=self, context=options.get("context"))
        return task

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        self.failures.append(f"{context['message']}: {context.get('exception')!r}")

    def get_debug(self) -> bool:
        return False

    def is_running(self) -> bool:
        return True

    def is_closed(self) -> bool:
        return False
