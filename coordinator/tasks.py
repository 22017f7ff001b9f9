"""Tie asyncio tasks to a block, and keep cancellations from being lost."""

import asyncio
from collections.abc import AsyncIterator, Coroutine, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any


@asynccontextmanager
async def background(*work: Coroutine[Any, Any, object]) -> AsyncIterator[None]:
    """Run `work` beside the block. The first failure of either ends both, and is raised as is.

    A bare TaskGroup would wrap it in an ExceptionGroup, which callers' `except` clauses miss.
    """
    failure: BaseException | None = None
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(coroutine) for coroutine in work]
            yield
            for task in tasks:
                task.cancel()
    except BaseExceptionGroup as failures:
        failure = failures.exceptions[0]
    if failure is not None:
        raise failure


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
