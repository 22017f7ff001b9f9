"""The stored forms of usage, and how rows are added up. No I/O."""

from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from typing import Any, Literal, TypeVar

import msgspec

from coordinator.errors import InvalidInput

T = TypeVar("T")

HOUR_MS = 60 * 60 * 1000
WINDOW_MS = {"hour": HOUR_MS, "day": 24 * HOUR_MS}
DURATIONS = ("active_seconds", "suspended_seconds", "frozen_seconds", "reserved_seconds")
COUNTS = ("wakes", "takeovers", "moves", "admissions")
COLUMNS = ("cell", "workspace", "start", "end", *DURATIONS, *COUNTS, "complete")


class UsageRow(msgspec.Struct, frozen=True, kw_only=True, gc=False):
    """One workspace's usage in one window. Seconds are summed over its sandboxes."""

    v: Literal[1] = 1
    cell: str
    workspace: str
    start: datetime
    end: datetime
    active_seconds: float = 0.0
    suspended_seconds: float = 0.0
    frozen_seconds: float = 0.0
    reserved_seconds: float = 0.0
    wakes: int = 0
    takeovers: int = 0
    moves: int = 0
    admissions: int = 0
    complete: bool = True
    """False if the log has not yet reached the window's end."""

    @property
    def key(self) -> bytes:
        return f"{self.cell}/{self.workspace}/{self.start:%Y-%m-%dT%H:%M:%SZ}".encode()

    def document(self) -> dict[str, Any]:
        fields = msgspec.to_builtins(self)
        return {name: fields[name] for name in COLUMNS}


class Progress(msgspec.Struct, frozen=True, kw_only=True):
    """Where the agent is in a cell's log, with all that it needs to go on from there."""

    v: Literal[1] = 1
    seq: int
    hash: bytes
    offset: int
    """Of batch `seq`, which has that hash."""
    through_ms: int
    open_rows: list[UsageRow]
    lease_ends_ms: dict[str, int]


def read(kind: type[T], data: bytes) -> T:
    try:
        return msgspec.json.decode(data, type=kind)
    except msgspec.DecodeError as error:
        raise InvalidInput(
            f"a usage record is damaged, or is from a newer release: {error}"
        ) from None


def moment(ms: int) -> datetime:
    return datetime.fromtimestamp(ms // 1000, UTC)


def ms_of(at: datetime) -> int:
    return round(at.timestamp() * 1000)


def whole_windows(from_ms: int, to_ms: int, by: str) -> tuple[int, int]:
    """Widen a period to the windows that it touches. Its end is not part of it."""
    if to_ms <= from_ms:
        raise InvalidInput("the period must end after it starts; its end is not included")
    size = WINDOW_MS[by]
    return from_ms // size * size, -(-to_ms // size) * size


def by_window(hours: Iterable[UsageRow], by: str, through_ms: int) -> list[UsageRow]:
    size = WINDOW_MS[by]

    def widened(row: UsageRow) -> UsageRow:
        start = ms_of(row.start) // size * size
        window = {"start": moment(start), "end": moment(start + size)}
        return msgspec.structs.replace(row, **window, complete=start + size <= through_ms)

    return summed(map(widened, hours), lambda row: (row.start, row.cell, row.workspace))


def summed(rows: Iterable[UsageRow], group: Callable[[UsageRow], Any]) -> list[UsageRow]:
    """Add up each group's rows, and return the sums in the order of their groups."""
    groups: dict[Any, list[UsageRow]] = {}
    for row in rows:
        groups.setdefault(group(row), []).append(row)
    return [_sum(groups[name]) for name in sorted(groups)]


def _sum(rows: list[UsageRow]) -> UsageRow:
    if len(rows) == 1:
        return rows[0]
    totals = {name: round(sum(getattr(r, name) for r in rows), 3) for name in (*DURATIONS, *COUNTS)}
    start, end = min(row.start for row in rows), max(row.end for row in rows)
    complete = all(row.complete for row in rows)
    return msgspec.structs.replace(rows[0], **totals, start=start, end=end, complete=complete)
