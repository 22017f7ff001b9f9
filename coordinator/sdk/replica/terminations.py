"""Tell a runtime that its generation has stopped, whether or not this replica ever owned it."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass

from coordinator.clock import Clock
from coordinator.protocol.directives import Terminate
from coordinator.protocol.keys import PublicKey, SigningKey
from coordinator.sdk.replica.handlers import log

AT_ONCE, MAX_WAITING, LONGEST_S = 16, 10_000, 3.0


@dataclass(frozen=True)
class Terminated:
    """A generation that has stopped for good. Its runtime may be gone."""

    workspace: str
    sandbox: str
    generation: str
    termination: str
    """The JWT for the runtime's `Fence.terminate`."""
    runtime_address: str
    runtime_key: PublicKey
    key: SigningKey


Terminator = Callable[[Terminated], Awaitable[object]]


class Terminations:
    def __init__(self, clock: Clock) -> None:
        self._clock, self._waiting = clock, asyncio.Queue[Terminated](MAX_WAITING)
        self.terminator: Terminator | None = None

    def add(self, about: Terminate, key: SigningKey) -> None:
        run = about.workspace, about.sandbox, about.generation, about.termination
        runtime = about.runtime_address, PublicKey(about.runtime_key)
        with suppress(asyncio.QueueFull):
            self._waiting.put_nowait(Terminated(*run, *runtime, key))

    async def run(self) -> None:
        slots = asyncio.Semaphore(AT_ONCE)
        async with asyncio.TaskGroup() as group:
            while ended := await self._waiting.get():
                await slots.acquire()
                group.create_task(self._tell(ended)).add_done_callback(lambda _: slots.release())

    async def _tell(self, ended: Terminated) -> None:
        try:
            with suppress(TimeoutError):
                async with self._clock.timeout(LONGEST_S):
                    if self.terminator is not None:
                        await self.terminator(ended)
        except Exception:
            log.exception("telling the runtime of sandbox %r of its end failed", ended.sandbox)
