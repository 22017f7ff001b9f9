"""Run a reconciler for each key that may need it: one run at a time, and again after a failure."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable
from http import HTTPStatus
from typing import Generic, TypeVar
from weakref import WeakValueDictionary

from coordinator.controller.api_server import ApiError
from coordinator.controller.informer import log
from coordinator.errors import CoordinatorError, Refused

K = TypeVar("K", bound=Hashable)

AT_ONCE = 64
"""For each tenant, so that one whose pods do not answer delays no other."""
RETRY_S, RETRY_REFUSED_S = (0.05, 10.0), (1.0, 60.0)
"""The shortest wait and the longest. A refusal, such as for a full quota, usually lasts."""
RETRY_SHARE = 0.1
"""A retry waits for this share of the time for which the key has been failing."""


class Waiting(Exception):
    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason


class WorkQueue(Generic[K]):
    def __init__(
        self, reconcile: Callable[[K], Awaitable[None]], tenant_of: Callable[[K], Hashable]
    ) -> None:
        self._reconcile, self._tenant_of = reconcile, tenant_of
        self._slots = WeakValueDictionary[Hashable, asyncio.Semaphore]()
        self._due, self._running, self._dirty = asyncio.Queue[K](), set[K](), set[K]()
        self._timers: dict[K, tuple[float, asyncio.TimerHandle]] = {}
        self._failing_since: dict[K, float] = {}
        self.problems: dict[K, Waiting] = {}
        """Why each key's last run failed."""
        self.on_done: Callable[[K], object] = lambda _: None

    def __len__(self) -> int:
        return len(self._running)

    def add(self, key: K) -> None:
        self._dirty.add(key)
        if key not in self._running:
            self._running.add(key)
            self._due.put_nowait(key)

    def add_after(self, key: K, seconds: float) -> None:
        """Only the earliest of a key's timers is kept."""
        loop = asyncio.get_running_loop()
        at, earlier = loop.time() + seconds, self._timers.get(key)
        if earlier is None or at < earlier[0]:
            if earlier is not None:
                earlier[1].cancel()
            self._timers[key] = at, loop.call_later(seconds, self._on_timer, key)

    def cancel_timer(self, key: K) -> None:
        if timer := self._timers.pop(key, None):
            timer[1].cancel()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            while True:
                group.create_task(self._work_on(await self._due.get()))

    def _on_timer(self, key: K) -> None:
        del self._timers[key]
        self.add(key)

    async def _work_on(self, key: K) -> None:
        slots = self._slots.setdefault(self._tenant_of(key), asyncio.Semaphore(AT_ONCE))
        while key in self._dirty:
            async with slots:
                self._dirty.remove(key)
                try:
                    await self._reconcile(key)
                except Exception as error:
                    self._note_failure(key, error)
                else:
                    self._failing_since.pop(key, None)
                    self.problems.pop(key, None)
            self.on_done(key)
        self._running.remove(key)

    def _note_failure(self, key: K, error: Exception) -> None:
        now = asyncio.get_running_loop().time()
        failing_s = now - self._failing_since.setdefault(key, now)
        shortest_s, longest_s = RETRY_REFUSED_S if isinstance(error, Refused) else RETRY_S
        self.add_after(key, min(max(failing_s * RETRY_SHARE, shortest_s), longest_s))
        match error:
            case ApiError(status=HTTPStatus.CONFLICT | HTTPStatus.NOT_FOUND):
                return  # the object has changed, and its watch will say how
            case Waiting():
                self.problems[key] = error
                return
            case Refused():
                problem = Waiting(error.reason, error.detail)
            case ApiError() | CoordinatorError():
                problem = Waiting("unavailable", str(error))
            case _:
                log.exception("reconciling %s failed", key)
                problem = Waiting("controller_failed", "see the controller's log")
        if str(problem) != str(self.problems.get(key)):
            log.warning("%s waits: %s", key, problem)
        self.problems[key] = problem
