"""Format levels, which let a running cell be upgraded.

A cell's log records its level, and the cell writes nothing that a reader of that level could not
read. Every field that a level adds is left out while it is unset, and the rules refuse a message
that sets one until an operator has raised the level. Each release reads every earlier level.
"""

import re
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from pydantic import BaseModel

RELEASE = "0.2.0"
FIRST_RELEASE = "0.1.0"
FIRST_LEVEL = 1
LATEST_LEVEL = 2


@dataclass(frozen=True)
class Since:
    """Marks a field that a cell accepts only from this level on."""

    level: int


LEVEL_2 = Since(2)


@cache
def _marked_fields(model: type[BaseModel]) -> list[tuple[int, str]]:
    fields = model.model_fields.items()
    return [(m.level, name) for name, f in fields for m in f.metadata if isinstance(m, Since)]


def field_above(level: int, message: BaseModel) -> tuple[int, str] | None:
    """Return the level and name of a field that `message` sets, and that `level` lacks."""
    for needed, name in _marked_fields(type(message)):
        if needed > level and getattr(message, name) is not None:
            return needed, name
    return None


def too_old(who: str, what: str, level: int) -> str:
    return (
        f"{who} is too old: {what} is at format level {level}, and release {RELEASE} reads up to "
        f"level {LATEST_LEVEL}; upgrade it"
    )


class Software(NamedTuple):
    """What a sender says about itself, in the key of each record that it puts on a lane.

    A record's key is the only place that the first release ignores. It is not signed, so it informs
    an operator and decides nothing.
    """

    release: str = RELEASE
    level: int = LATEST_LEVEL
    """The highest that it reads."""
    reads_pool_topic: bool = False

    @property
    def problem(self) -> str | None:
        return f"reads only level {self.level}" if self.level < LATEST_LEVEL else None

    def encode(self) -> bytes:
        return f"{self.release} {self.level}{' pool' if self.reads_pool_topic else ''}".encode()

    @classmethod
    def parse(cls, key: bytes | None) -> "Software":
        if found := re.match(rb"([0-9A-Za-z.+-]{1,32}) ([0-9]{1,4})( pool)?", key or b""):
            return cls(found[1].decode(), int(found[2]), bool(found[3]))
        return cls(FIRST_RELEASE, FIRST_LEVEL)
