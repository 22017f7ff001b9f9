"""Parse tenants' documents off the event loop, with no queue that two workspaces share."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import Generic, TypeVar
from weakref import WeakValueDictionary

from cachetools import LRUCache

T = TypeVar("T")


class ParserPool(Generic[T]):
    """Give each workspace one thread while it has documents to parse, and cache the results."""

    def __init__(self, parse: Callable[[bytes], T], kept: int) -> None:
        self._parse, self._parsed = lru_cache(kept)(parse), LRUCache[bytes, T](kept)
        """The first cache serves the threads. The second saves starting one."""
        self._threads = WeakValueDictionary[str, ThreadPoolExecutor]()

    async def load(self, workspace: str, document: bytes) -> T:
        if document in self._parsed:
            return self._parsed[document]
        thread = self._threads.setdefault(workspace, ThreadPoolExecutor(1, "policy"))
        # The job refers to its executor, so a cancelled caller cannot free the workspace to start
        # a second thread while the first still runs.
        job = thread.submit(lambda _: self._parse(document), thread)
        parsed = self._parsed[document] = await asyncio.wrap_future(job)
        return parsed
