"""What deciding one envelope gives: decisions for the log, and answers to send afterwards."""

from dataclasses import dataclass, field
from typing import NamedTuple

from coordinator.engine.rules.evolve import evolve, remember
from coordinator.engine.rules.state import State
from coordinator.protocol.enums import Reason, ReplicaState
from coordinator.protocol.events import Event
from coordinator.protocol.keys import PublicKey
from coordinator.protocol.records import Decision, RequestInfo
from coordinator.protocol.replies import Refusal, Reply
from coordinator.protocol.values import SandboxKey

REFUSALS_LOGGED_PER_ENVELOPE = 16


class ReplyAddress(NamedTuple):
    key: PublicKey
    client: bytes
    partition: int
    pushed: bool = False
    """The request was pushed, and so its reply is."""


class TracedCommand(NamedTuple):
    """A command that came with a trace context."""

    parent: str
    kind: str
    sandbox: SandboxKey | None
    refusal: str | None
    wall_ms: int


@dataclass
class ExtraNotice:
    """What one replica is told besides its lease and its directives."""

    key: bytes
    pool: str | None
    """None unless the cell has a row for the replica."""
    partition: int
    ended: ReplicaState | None = None
    refusal: Refusal | None = None
    policies: dict[bytes, bytes] = field(default_factory=dict)


class Results:
    """Each decision is applied to the state as it is added, so that the next one sees it."""

    def __init__(self, state: State) -> None:
        self._state, self._refusals_left = state, REFUSALS_LOGGED_PER_ENVELOPE
        self.decisions: list[Decision] = []
        self.set_aside: list[Reason] = []
        """One for each message that is only counted in the log."""
        self.replies: dict[ReplyAddress, list[Reply]] = {}
        self.notices: dict[str, ExtraNotice] = {}
        self.traced: list[TracedCommand] = []
        self.urgent = False
        """A sender waits for the batch, even if nothing was decided."""

    def apply(self, events: list[Event]) -> None:
        """Apply events that will be passed to `record` with their command."""
        for event in events:
            evolve(self._state, event)

    def record(self, decision: Decision) -> None:
        self.decisions.append(decision)
        remember(self._state, decision)

    def emit(self, events: list[Event]) -> None:
        """Apply and record events that no command asked for."""
        if events:
            self.apply(events)
            self.decisions.append(Decision(events=tuple(events)))

    def log_refusal(self, asked: RequestInfo, refusal: Refusal) -> None:
        """Record a refusal that is not remembered. Anyone can replay one, so most are counted."""
        if self._refusals_left:
            self._refusals_left -= 1
            self.record(Decision(asked=asked, refusal=refusal))
        else:
            self.set_aside.append(Reason(refusal.reason))
