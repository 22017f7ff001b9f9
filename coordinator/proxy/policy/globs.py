"""Match glob patterns without backtracking, and within a budget of work.

A tenant writes both the patterns and the requests, and one event loop serves every tenant. So each
comparison is charged to the decision's budget before it is made.
"""

import re
from collections.abc import Iterator, Sequence

from coordinator.proxy.errors import ProxyError

MAX_STEPS = 80_000
"""A step is a microsecond of work at most."""
CHARS_PER_STEP = 256
_HINT_CHARS = 8

_CLASS = r"\[!?+\]?+[^\]]*+\]"
_TOKEN = re.compile(rf"\*+|\?|{_CLASS}|\[|[^*?[]+")
_WILDCARD = re.compile(rf"\*+|\?|{_CLASS}")
_RANGE = re.compile(r"(.)-(.)", re.DOTALL)


class StepBudget:
    """The work that one decision may still do."""

    def __init__(self, steps: int = MAX_STEPS) -> None:
        self.left = steps

    def spend(self, steps: int) -> None:
        self.left -= steps
        if self.left < 0:
            why = "matching this request against the patterns takes too much work"
            raise ProxyError("policy_denied", f"{why}; shorten it, or use fewer wildcards")


def check_syntax(pattern: str, separator: str) -> None:
    """Raise `ValueError` for syntax that glob dialects, OpenShell's among them, disagree on."""
    if "{" in pattern or "}" in pattern:
        raise ValueError("braces are not supported; use * for a variable, or list each alternative")
    if "\\" in pattern:
        raise ValueError("a backslash is not supported; write a literal * as [*]")
    for part in pattern.split(separator) if "**" in pattern or "[" in pattern else ():
        if "**" in part and part != "**":
            raise ValueError(f"** must stand alone between {separator!r}, as in a{separator}**")
        for token in _TOKEN.findall(part) if "[" in part else ():
            if token == "[":
                raise ValueError(f"a [ is not closed before the next {separator!r} or the end")
            if token.startswith("["):
                _check_class(token)


def _check_class(token: str) -> None:
    if token.startswith("[^"):
        raise ValueError("write a negated class as [!...]")
    if not token.isascii() or "%" in token or token.startswith("[[:"):
        raise ValueError("a class can hold only ASCII characters and ranges, with no escapes")
    if any(low > high for low, high in _RANGE.findall(token[1:-1].removeprefix("!"))):
        raise ValueError("a range in a class runs backwards")


class _Piece:
    """The part of a pattern between two stars, which matches a fixed number of characters."""

    __slots__ = ("_classes", "_literals", "_steps", "length")

    def __init__(self, tokens: Sequence[str]) -> None:
        self._literals: list[tuple[int, str]] = []
        self._classes: list[tuple[int, frozenset[str], bool]] = []
        self.length = 0
        for token in tokens:
            if token.startswith("[") and token != "[":
                members = _RANGE.sub(_expand_range, token[1:-1].removeprefix("!"))
                self._classes.append((self.length, frozenset(members), token[1] == "!"))
            elif token != "?":
                self._literals.append((self.length, token))
            self.length += 1 if token[0] in "?[" else len(token)
        self._steps = 2 + len(self._literals) + len(self._classes)

    def fits(self, text: str, at: int, budget: StepBudget) -> bool:
        budget.spend(self._steps)
        for offset, literal in self._literals:
            if not text.startswith(literal, at + offset):
                return False
        for offset, members, negated in self._classes:
            if (text[at + offset] in members) == negated:
                return False
        return True

    def find(self, text: str, start: int, end: int, budget: StepBudget) -> int | None:
        """Return the first position in `text[start:end]` at which this piece matches."""
        offset, literal = self._literals[0] if self._literals else (0, "")
        while start + self.length <= end:
            found = text.find(literal, start + offset, end) - offset
            searched = (end if found < start else found) - start
            budget.spend(1 + searched * len(literal) // (_HINT_CHARS * CHARS_PER_STEP))
            if found < start or found + self.length > end:
                break
            if self.fits(text, found, budget):
                return found
            start = found + 1
        return None


def _expand_range(match: re.Match[str]) -> str:
    return "".join(map(chr, range(ord(match[1]), min(ord(match[2]), 0x7F) + 1)))


class _Part:
    """The pattern of one path segment or host label that has wildcards."""

    __slots__ = ("_min_length", "_pieces")

    def __init__(self, pattern: str) -> None:
        groups: list[list[str]] = [[]]
        for token in _TOKEN.findall(pattern):
            if token.startswith("*"):
                groups.append([])
            else:
                groups[-1].append(token)
        self._pieces = [_Piece(group) if group else _EMPTY for group in groups]
        self._min_length = sum(piece.length for piece in self._pieces)

    def matches(self, text: str, budget: StepBudget) -> bool:
        first, last = self._pieces[0], self._pieces[-1]
        if len(self._pieces) == 1:
            return len(text) == first.length and first.fits(text, 0, budget)
        start, end = first.length, len(text) - last.length
        if len(text) < self._min_length:
            return False
        if not (first.fits(text, 0, budget) and last.fits(text, end, budget)):
            return False
        for piece in self._pieces[1:-1]:  # the earliest place leaves the most room for the rest
            if (at := piece.find(text, start, end, budget)) is None:
                return False
            start = at + piece.length
        return True


_EMPTY = _Piece(())
_Run = list[str | _Part]


class Glob:
    """A pattern in which `*`, `?` and `[...]` stay between separators, and `**` spans them.

    `**` stands for one or more parts. With `optional_middle` it may also stand for none, where it
    is neither first nor last. With no separator, `*` matches any text.
    """

    def __init__(self, pattern: str, separator: str | None, optional_middle: bool = False) -> None:
        self._separator, self._gap = separator, 0 if optional_middle else 1
        self._runs: list[_Run] = [[]]
        for part in pattern.split(separator) if separator else [pattern]:
            if part == "**" and separator:
                self._runs.append([])
            else:
                self._runs[-1].append(_Part(part) if _WILDCARD.search(part) else part)
        # Literal text that every match contains. Checking it rejects most texts without a split.
        literals = _WILDCARD.split(pattern)
        self._prefix, self._suffix = literals[0], literals[-1]
        self._hint = max(literals[1:-1], key=len, default="")[-_HINT_CHARS:]

    def matches(self, text: str, budget: StepBudget) -> bool:
        budget.spend(1)
        if not (text.startswith(self._prefix) and text.endswith(self._suffix)):
            return False
        if self._hint:
            budget.spend(len(text) // CHARS_PER_STEP)
            if self._hint not in text:
                return False
        parts = text.split(self._separator) if self._separator else [text]
        budget.spend(2 + len(parts) // 16 + len(text) // (2 * CHARS_PER_STEP))
        first, last = self._runs[0], self._runs[-1]
        if len(self._runs) == 1:
            return len(parts) == len(first) and _fits(first, parts, 0, budget)
        start, end = len(first) + self._gap, len(parts) - len(last)
        if start > end or (end == start and not (last or self._gap)):
            return False
        if not (_fits(first, parts, 0, budget) and _fits(last, parts, end, budget)):
            return False
        for run in self._runs[1:-1]:
            stop = end - len(run) + 1 - (self._gap if last else 1)
            if (at := next(_places(run, parts, range(start, stop), budget), None)) is None:
                return False
            start = at + len(run) + self._gap
        return True


def _places(run: _Run, parts: Sequence[str], among: range, budget: StepBudget) -> Iterator[int]:
    return (at for at in among if _fits(run, parts, at, budget))


def _fits(run: _Run, parts: Sequence[str], at: int, budget: StepBudget) -> bool:
    budget.spend(1)
    for index, wanted in enumerate(run, at):
        budget.spend(1)
        part = parts[index]
        if not (part == wanted if isinstance(wanted, str) else wanted.matches(part, budget)):
            return False
    return True
