"""What was observed in one run. Times are seconds on one true clock, not on any process's own."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

Outcome = Literal["ok", "refused", "unknown", "unsent"]


BAD_POLICY = b"not a policy"
"""The one document that a run's supervisors reject."""


class SandboxRef(NamedTuple):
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


COMPACTED = Status(None, "deleted", 0, None, 0)
"""All that a cell says about a sandbox that was deleted long ago."""


@dataclass(slots=True)
class Call:
    """One call to an SDK, or one lookup in Redis."""

    kind: str
    key: str
    began: float
    ended: float = 0.0
    outcome: Outcome = "unknown"
    sandbox: SandboxRef | None = None
    target: str | None = None
    """The generation, replica, key or workspace that it names."""
    command_id: str | None = None
    auth_epoch: int | None = None
    reason: str | None = None
    status: Status | None = None


@dataclass(slots=True)
class Span:
    """A period in which a session's `check()` passed at every poll.

    `since` is read after the first poll and `until` before the last, so that a pause between a poll
    and its clock reading can only shorten a span.
    """

    sandbox: SandboxRef
    generation: str
    epoch: int
    replica: str
    replica_name: str
    policy_revision: int
    auth_epoch: int
    since: float
    until: float
    closed_at: float = float("inf")
    """When a poll first found that `check()` failed."""

    @property
    def closed(self) -> bool:
        return self.closed_at != float("inf")


@dataclass(slots=True)
class Work:
    """A block in which a handler said that it was busy."""

    sandbox: SandboxRef
    epoch: int
    since: float
    until: float = float("inf")
    cut_for: str | None = None
    """The session's `cause`, if the session ended first."""


class ProgramUse(NamedTuple):
    """An owner was told that a program had the hash of its first use."""

    sandbox: SandboxRef
    generation: str
    path: str
    sha256: bytes


@dataclass(slots=True)
class AgentRequest:
    """One request from a sandbox or into one. Its sender never repeats it."""

    sandbox: SandboxRef
    began: float
    answered: float | None = None
    """When the first byte of its response came."""
    error: str | None = "it never ended"
    times_served: int = 0
    may_fail: bool = False
    """A fault that no design could hide was in force."""


class FencedWrite(NamedTuple):
    """A write that a runtime's fence let through."""

    sandbox: SandboxRef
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


class LogRecord(NamedTuple):
    offset: int
    data: bytes
    landed: float = float("-inf")
    """When Kafka appended it, if that is known."""


class FinalState(NamedTuple):
    """What Redis held when the run had settled, or when its time was up."""

    at: float
    head: bytes
    statuses: dict[SandboxRef, Status]
    reasons: dict[SandboxRef, str | None]
    rejected: frozenset[SandboxRef] = frozenset()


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
    writes: list[FencedWrite] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)
    log: list[LogRecord] = field(default_factory=list)
    shared: list[bytes] = field(default_factory=list)
    """The records on the topics that every tenant may read."""
    lanes: list[bytes] | None = None
    """Every record that reached the commands or the revocations lane, if that is known."""
    final_state: FinalState | None = None
    undisturbed: list[SandboxRef] = field(default_factory=list)
    """Sandboxes that, under this run's faults, must never be interrupted."""
    survivors: list[SandboxRef] = field(default_factory=list)
    """Sandboxes that may change owner, but must be active at the end."""
    without_replicas: FinalState | None = None
    """What Redis held when the survivors' pool had long had no replica."""
    work: list[Work] = field(default_factory=list)
    programs: list[ProgramUse] = field(default_factory=list)
    requests: list[AgentRequest] = field(default_factory=list)
    deploys: list[tuple[float, float]] = field(default_factory=list)
    """When each replacement of all replicas began and ended, with no other fault from then on."""
    seen_dead: list[str] = field(default_factory=list)
    """Names of replicas whose parents saw them die, with no other fault in force."""
    recoveries_s: list[float] = field(default_factory=list)
    """From the last fault until every sandbox that was to run again was running."""
    failures: list[str] = field(default_factory=list)
    """Halts and crashes that were not injected."""
    caveats: list[str] = field(default_factory=list)
    """Reasons to think that the run did not test what it says."""
