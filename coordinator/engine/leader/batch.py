"""The batch that is being decided, and what will be said once it is accepted."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from coordinator.engine.rules.evolve import evolve, remember
from coordinator.engine.rules.state import State
from coordinator.protocol.enums import Lane, Reason, ReplicaState
from coordinator.protocol.events import Event
from coordinator.protocol.lookalikes import lookalike
from coordinator.protocol.records import Decision, Position, RequestInfo
from coordinator.protocol.replies import Refusal, Reply
from coordinator.protocol.values import SandboxKey

LANE_MESSAGES = 512
LANE_BYTES = 128 * 1024
"""Each lane's share of a batch. The envelope that crosses it is still taken whole."""
TIMER_EVENTS = 512
STRANGERS_ANSWERED = 16
AUDITS_PER_ENVELOPE = 16
POLICY_BYTES = 4 * 1024 * 1024
"""Of documents sent to replicas with one batch. Beyond it, a replica has to ask again."""
_Decision = lookalike(Decision)


class ReplyAddress(NamedTuple):
    key: str
    client: bytes
    partition: int


class Traced(NamedTuple):
    """A command that came with a trace context."""

    parent: str
    kind: str
    sandbox: SandboxKey | None
    refusal: str | None
    wall_ms: int


@dataclass
class ExtraNotice:
    """What one replica is told besides its lease and its directives."""

    partition: int
    ended: ReplicaState | None = None
    refusal: Refusal | None = None
    policies: dict[bytes, bytes] = field(default_factory=dict)


class OpenBatch:
    def __init__(self, state: State) -> None:
        self._state = state
        self._decisions: list[Decision] = []
        self._unasked: list[Event] = []
        self._configured = False
        self._strangers = self._audits_left = 0
        self.inputs: dict[Lane, Position] = {}
        self.set_aside: Counter[Reason] = Counter()
        self.messages: Counter[Lane] = Counter()
        self.bytes: Counter[Lane] = Counter()
        self.timer_events = 0
        self.policy_bytes = 0
        self.replies: defaultdict[ReplyAddress, list[Reply]] = defaultdict(list)
        self.renewals: dict[str, int] = {}
        self.asides: dict[str, ExtraNotice] = {}
        self.traced: list[Traced] = []
        self.urgent = False
        """Someone is waiting for it. Otherwise it can gather more, such as other renewals."""

    def has_room(self, lane: Lane) -> bool:
        return self.messages[lane] < LANE_MESSAGES and self.bytes[lane] < LANE_BYTES

    def may_answer_a_stranger(self) -> bool:
        """An answer costs a signature, and anyone who can reach Kafka can ask for one."""
        self._strangers += 1
        return self._strangers <= STRANGERS_ANSWERED

    def may_configure(self) -> bool:
        """A declaration can be far larger than its envelope, so it uses up its lane's share."""
        first, self._configured = not self._configured, True
        self.messages[Lane.COMMANDS] = LANE_MESSAGES
        return first

    def aside(self, replica: str, partition: int) -> ExtraNotice:
        return self.asides.setdefault(replica, ExtraNotice(partition))

    def apply(self, events: list[Event]) -> None:
        """Evolve the state. The events must then be passed to `record`."""
        for event in events:
            evolve(self._state, event)
            if event.kind == "lease_renewed":
                self.renewals[event.replica] = event.heartbeat
            elif event.kind == "replica_ended":
                partition = self._state.replicas[event.replica].ownership_partition
                self.aside(event.replica, partition).ended = event.standing

    def happen(self, events: list[Event]) -> None:
        """Apply and record events that name their own cause."""
        self.apply(events)
        self._unasked += events
        self.urgent = self.urgent or any(event.kind != "lease_renewed" for event in events)

    def record(self, decision: Decision) -> None:
        """Record a decision whose events are applied."""
        self.decisions().append(decision)
        remember(self._state, decision)
        self.urgent = True

    def begin_envelope(self, lane: Lane, messages: int, size: int) -> None:
        self.messages[lane] += messages
        self.bytes[lane] += size
        self.urgent = self.urgent or not self.has_room(lane)
        self._audits_left = AUDITS_PER_ENVELOPE

    def audit(self, asked: RequestInfo, refusal: Refusal) -> None:
        """Record a refusal that leaves no other trace. Anyone can replay one, so few are kept."""
        if self._audits_left:
            self._audits_left -= 1
            self.record(_Decision(asked=asked, refusal=refusal))
        else:
            self.set_aside[Reason(refusal.reason)] += 1

    def decisions(self) -> list[Decision]:
        if self._unasked:
            self._decisions.append(_Decision(events=tuple(self._unasked)))
            self._unasked = []
        return self._decisions
