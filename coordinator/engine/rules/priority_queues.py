"""Two priority queues whose entries can be moved and removed."""

from bisect import bisect_left, insort
from collections.abc import Hashable, Iterator
from heapq import heapify, heappop, heappush
from typing import Any, Generic, TypeVar

K = TypeVar("K", bound=Hashable)
R = TypeVar("R")

STALE_ENTRIES_ALLOWED = 64


class SortedIndex(Generic[K, R]):
    """A sorted list, for replicas. It can be read in order, and a change takes linear time."""

    def __init__(self) -> None:
        self._ranks: dict[K, R] = {}
        self._order: list[Any] = []

    def __len__(self) -> int:
        return len(self._ranks)

    def __iter__(self) -> Iterator[tuple[R, K]]:
        return iter(self._order)

    def rank(self, key: K) -> R | None:
        return self._ranks.get(key)

    def first(self) -> tuple[R, K] | None:
        return self._order[0] if self._order else None

    def set(self, key: K, rank: R | None) -> None:
        """Move `key` to `rank`, or remove it if that is None."""
        old = self._ranks.get(key)
        if old == rank:
            return
        if old is not None:
            del self._order[bisect_left(self._order, (old, key))]
        if rank is None:
            del self._ranks[key]
        else:
            self._ranks[key] = rank
            insort(self._order, (rank, key))


class DeadlineHeap(Generic[K]):
    """A heap, for sandboxes. Only the first entry is read, and stale entries are skipped."""

    def __init__(self) -> None:
        self.ranks: dict[K, int] = {}
        self._heap: list[tuple[int, K]] = []

    def __len__(self) -> int:
        return len(self.ranks)

    def first(self) -> tuple[int, K] | None:
        heap = self._heap
        while heap and self.ranks.get(heap[0][1]) != heap[0][0]:
            heappop(heap)
        return heap[0] if heap else None

    def set(self, key: K, rank: int | None) -> None:
        """Move `key` to `rank`, or remove it if that is None."""
        if rank is None:
            self.ranks.pop(key, None)
        elif self.ranks.get(key) != rank:
            self.ranks[key] = rank
            heappush(self._heap, (rank, key))
            if len(self._heap) > 2 * len(self.ranks) + STALE_ENTRIES_ALLOWED:
                self._heap = [(rank, key) for key, rank in self.ranks.items()]
                heapify(self._heap)
