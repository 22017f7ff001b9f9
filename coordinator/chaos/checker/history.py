"""What was observed in one run. Every time is in seconds on one clock, which no party has."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

Outcome = Literal["ok", "refused", "unknown", "unsent"]


class Box(NamedTuple):
    workspace: str
    id: str

    def __str__(self) -> str:
        return f"{self.workspace}/{self.id}"


class Status(NamedTuple):
    generation: str | None
    phase: str
    epoch: int
    owner: str | None
    policy_revision: int


@dataclass(slots=True)
class Call:
    """One use of an SDK. A lookup in Redis is one too."""

    kind: str
    key: str
    began: float
    ended: float = 0.0
    outcome: Outcome = "unknown"
    box: Box | None = None
    target: str | None = None
    """The generation, replica, key or workspace that it names."""
    command_id: str | None = None
    auth_epoch: int | None = None
    reason: str | None = None
    status: Status | None = None


@dataclass(slots=True)
class Span:
    """`check()` passed at every look from `since` to `until`.

    `since` is read after the first look and `until` before the last, so that a pause between a look
    and its reading can only shorten a span.
    """

    box: Box
    generation: str
    epoch: int
    replica: str
    replica_name: str
    policy_revision: int
    auth_epoch: int
    since: float
    until: float
    closed_at: float = float("inf")
    """When a look first found it over."""

    @property
    def closed(self) -> bool:
        return self.closed_at != float("inf")


class Write(NamedTuple):
    """One that a runtime's fence let through."""

    box: Box
    generation: str
    epoch: int
    replica: str
    at: float


@dataclass(slots=True)
class Fault:
    kind: str
    target: str
    began: float
    ended: float = 0.0
    proof: str | None = None
    """What shows that it took effect. A fault without one does not count."""


class Logged(NamedTuple):
    offset: int
    data: bytes
    landed: float = float("-inf")
    """When Kafka took it, if that is known."""


class Ending(NamedTuple):
    """What Redis held when the run had settled, or when its time was up."""

    at: float
    head: bytes
    statuses: dict[Box, Status]
    reasons: dict[Box, str | None]


@dataclass
class History:
    cell: str
    root: bytes
    lease_s: float
    drift_s: float
    recovery_bound_s: float
    recovery_limited: bool
    """Whether `recovery_ms` was set, without which no outage may stop a sandbox."""
    unix_offset_s: float
    """The true Unix time at this history's zero."""
    began: float = 0.0
    healed: float = 0.0
    calls: list[Call] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)
    writes: list[Write] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)
    log: list[Logged] = field(default_factory=list)
    ending: Ending | None = None
    undisturbed: list[Box] = field(default_factory=list)
    """Sandboxes that, under this run's faults, must never be interrupted."""
    survivors: list[Box] = field(default_factory=list)
    """Sandboxes that may change owner, but must be active at the end."""
    without_replicas: Ending | None = None
    """What Redis held when the survivors' pool had long had no replica."""
    recoveries_s: list[float] = field(default_factory=list)
    """From the last fault until every sandbox that was to run again was running."""
    failures: list[str] = field(default_factory=list)
    """Halts and crashes that no fault called for."""
    doubts: list[str] = field(default_factory=list)
    """Reasons to think that the run did not test what it says."""
