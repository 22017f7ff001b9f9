"""What every rule is given, and what it returns."""

from typing import NamedTuple

from coordinator.engine.rules.state import State
from coordinator.protocol.enums import Reason
from coordinator.protocol.events import Event
from coordinator.protocol.records import BatchTime
from coordinator.protocol.replies import Refusal
from coordinator.protocol.timing import Timing

RuleResult = list[Event] | Refusal
"""No events means that what was asked for already holds."""


class RuleContext(NamedTuple):
    state: State
    now: BatchTime
    timing: Timing
    signer: str
    """The id of the cell key that will sign this batch."""


def refuse(reason: Reason, detail: str) -> Refusal:
    return Refusal(reason=reason.value, detail=detail)
