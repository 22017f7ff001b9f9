"""A priority queue whose entries can be moved and removed."""

from collections.abc import Hashable, Iterator
from typing import Generic, TypeVar

from sortedcontainers import SortedList

K = TypeVar("K", bound=Hashable)
R = TypeVar("R")


class Ranking(Generic[K, R]):
    """Keys in order of rank. Every change costs O(log n), and reading changes nothing."""

    def __init__(self) -> None:
        self._ranks: dict[K, R] = {}
        self._order = SortedList()

    def __len__(self) -> int:
        return len(self._ranks)

    def __iter__(self) -> Iterator[tuple[R, K]]:
        yield from self._order

    def rank(self, key: K) -> R | None:
        return self._ranks.get(key)

    def first(self) -> tuple[R, K] | None:
        return self._order[0] if self._ranks else None

    def set(self, key: K, rank: R | None) -> None:
        """Move `key` to `rank`, or remove it if that is None."""
        old = self._ranks.get(key)
        if old == rank:
            return
        if old is not None:
            self._order.remove((old, key))
        if rank is None:
            del self._ranks[key]
        else:
            self._ranks[key] = rank
            self._order.add((rank, key))
