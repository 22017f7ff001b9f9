"""What every rule is given, and what it returns."""

from typing import NamedTuple

from coordinator.core.state import State
from coordinator.model.events import Event
from coordinator.model.records import Moment
from coordinator.model.replies import Refusal
from coordinator.model.timing import Timing
from coordinator.model.words import Reason

Verdict = list[Event] | Refusal
"""No events means that what was asked for already holds."""


class Context(NamedTuple):
    state: State
    now: Moment
    timing: Timing
    signer: str
    """The id of the cell key that will sign this batch."""


def refuse(reason: Reason, detail: str) -> Refusal:
    return Refusal(reason=reason.value, detail=detail)
