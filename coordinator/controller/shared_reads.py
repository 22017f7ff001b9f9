"""Let many callers share one read from the API server, with none given an answer older than it."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable
from itertools import count
from typing import Generic, TypeVar
from weakref import WeakValueDictionary

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")


class _Latest(Generic[T]):
    answer: T

    def __init__(self) -> None:
        self.lock, self.began = asyncio.Lock(), -1


class SharedReads(Generic[K, T]):
    def __init__(self, read: Callable[[K], Awaitable[T]]) -> None:
        self._read, self._moments = read, count()
        self._latest = WeakValueDictionary[K, _Latest[T]]()

    async def read(self, key: K) -> T:
        asked, latest = next(self._moments), self._latest.setdefault(key, _Latest())
        async with latest.lock:
            if latest.began < asked:
                began = next(self._moments)
                latest.answer, latest.began = await self._read(key), began
            return latest.answer
