"""The input and the output types that the rules share."""

from typing import NamedTuple

from coordinator.engine.rules.evolve import evolve
from coordinator.engine.rules.state import State
from coordinator.protocol.enums import Reason
from coordinator.protocol.events import Event
from coordinator.protocol.records import BatchTime
from coordinator.protocol.replies import Refusal
from coordinator.protocol.timing import Timing

RuleResult = list[Event] | Refusal
"""An empty list means that the state is already what was asked for."""


class RuleContext(NamedTuple):
    state: State
    now: BatchTime
    timing: Timing
    signer: str
    """The id of the cell key that will sign this batch."""
    recovering: bool = False
    """`coordinator recover` is deciding again what the log has lost."""


class Emitter:
    """Applies events to the state as they are decided, so that the next decision sees them."""

    def __init__(self, state: State, limit: int) -> None:
        self._state, self._limit = state, limit
        self.events: list[Event] = []

    @property
    def has_room(self) -> bool:
        return len(self.events) < self._limit

    def emit(self, events: list[Event]) -> None:
        for event in events:
            evolve(self._state, event)
        self.events += events


def refuse(reason: Reason, detail: str) -> Refusal:
    return Refusal(reason=reason.value, detail=detail)
