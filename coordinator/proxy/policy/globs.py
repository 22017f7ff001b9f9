"""Patterns over values that are split at a separator. No match ever backtracks."""

import fnmatch
import re
from collections.abc import Callable, Sequence
from functools import partial
from operator import eq

_Run = list[Callable[[str], object]]


class Glob:
    """`*`, `?` and `[...]` stay inside one part. A part that is `**` stands for one or more."""

    def __init__(self, parts: Sequence[str]) -> None:
        self._runs: list[_Run] = [[]]
        for part in parts:
            if part == "**":
                self._runs.append([])
            elif any(special in part for special in "*?["):
                self._runs[-1].append(re.compile(fnmatch.translate(part)).match)
            else:
                self._runs[-1].append(partial(eq, part))

    def matches(self, parts: Sequence[str]) -> bool:
        first, last = self._runs[0], self._runs[-1]
        if len(self._runs) == 1:
            return len(parts) == len(first) and _fits(first, parts, 0)
        start, end = len(first) + 1, len(parts) - len(last)
        if start > end or not (_fits(first, parts, 0) and _fits(last, parts, end)):
            return False
        for run in self._runs[1:-1]:  # the earliest place leaves the most room for the rest
            places = (at for at in range(start, end - len(run)) if _fits(run, parts, at))
            if (at := next(places, None)) is None:
                return False
            start = at + len(run) + 1
        return True


def _fits(run: _Run, parts: Sequence[str], at: int) -> bool:
    return all(matches(parts[at + number]) for number, matches in enumerate(run))
