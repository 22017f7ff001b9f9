"""Tie asyncio tasks to a block, and keep cancellations from being lost."""

import asyncio
import sys
from collections.abc import AsyncIterator, Coroutine, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any


@asynccontextmanager
async def background(*work: Coroutine[Any, Any, object]) -> AsyncIterator[None]:
    """Run `work` beside the block. The first failure of either ends both, and is raised as is.

    A bare TaskGroup would wrap it in an ExceptionGroup, which callers' `except` clauses miss.
    """
    failure: BaseException | None = None
    task = asyncio.current_task()
    before = task.cancelling() if task else 0
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(coroutine) for coroutine in work]
            try:
                yield
            finally:
                was_interrupted = _has_cancelled_its_parent(group)
            for each in tasks:
                each.cancel()
    except BaseExceptionGroup as failures:
        failure = failures.exceptions[0]
    if failure is None:
        return
    # Before Python 3.13, a group that fails just as its parent is cancelled drops the cancellation,
    # and a loop that retries after the failure would then never stop. It also leaves its own
    # cancellation counted, if it made that after the block had ended.
    if task and sys.version_info < (3, 13):
        if _has_cancelled_its_parent(group) and not was_interrupted:
            task.uncancel()
        if task.cancelling() > before:
            raise asyncio.CancelledError from failure
    raise failure


def _has_cancelled_its_parent(group: asyncio.TaskGroup) -> bool:
    return bool(getattr(group, "_parent_cancel_requested", False))


@contextmanager
def cancellable() -> Iterator[None]:
    """Raise `CancelledError` after the block if a library call inside it swallowed one.

    Before Python 3.12, `asyncio.wait_for` drops a cancellation that arrives just as its work ends,
    and the caller's timeout then never fires.
    """
    task = asyncio.current_task()
    before = task.cancelling() if task else 0
    yield
    if task and task.cancelling() > before:
        raise asyncio.CancelledError
