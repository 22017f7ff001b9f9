"""What the files of this package share."""

from collections.abc import Callable
from typing import Any, TypeVar, get_type_hints

from coordinator.engine.rules.state import State

E = TypeVar("E")

APPLY: dict[str, Callable[[State, Any], None]] = {}


class BrokenInvariant(Exception):
    pass


def applies(function: Callable[[State, E], None]) -> Callable[[State, E], None]:
    APPLY[get_type_hints(function)["event"].model_fields["kind"].default] = function
    return function


def require(holds: object, otherwise: str) -> None:
    if not holds:
        raise BrokenInvariant(otherwise)
