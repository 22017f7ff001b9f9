"""Drain a process's replicas on SIGTERM, if the program does not handle that signal itself."""

import asyncio
import os
import signal
import threading
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from coordinator.sdk.replica.parent import has_parent
from coordinator.tasks import background

# A process has one handler for a signal, and may have several replicas.
_to_drain: dict[asyncio.Event, asyncio.AbstractEventLoop] = {}
_signalled = False


@asynccontextmanager
async def on_sigterm(stop: Callable[[], Awaitable[object]]) -> AsyncIterator[None]:
    """During the block, await `stop` before a SIGTERM ends the process. A second one does not wait.

    A program that has its own handler, or sets one later, keeps full control of the signal.
    """
    in_main_thread = threading.current_thread() is threading.main_thread()
    if not in_main_thread or signal.getsignal(signal.SIGTERM) not in (signal.SIG_DFL, _handle):
        yield
        return
    requested = asyncio.Event()

    async def stop_when_requested() -> None:
        await requested.wait()
        await stop()
        _finish(requested)

    _to_drain[requested] = asyncio.get_running_loop()
    signal.signal(signal.SIGTERM, _handle)
    try:
        async with background(stop_when_requested()):
            yield
    finally:
        _finish(requested)


def _handle(_number: int, _frame: object) -> None:
    global _signalled
    _signalled = True
    # A child may get one signal twice, directly and from its parent, which counts them for it.
    if not has_parent():
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    for requested, loop in _to_drain.items():
        loop.call_soon_threadsafe(requested.set)


def _finish(requested: asyncio.Event) -> None:
    _to_drain.pop(requested, None)
    if not _to_drain:
        _uninstall()
        if _signalled:
            signal.raise_signal(signal.SIGTERM)


def _uninstall() -> None:
    _to_drain.clear()
    if signal.getsignal(signal.SIGTERM) is _handle:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


os.register_at_fork(after_in_child=_uninstall)  # a forked child has no replica to drain
