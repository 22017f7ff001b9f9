"""The events in the log. Each carries the deadlines that it set, so replay needs no clock.

`deadline_ms` is in cell time. Fields that end in `_by_ms` or `_at_ms` are in connected time.
`records.BatchTime` describes both.
"""

from coordinator.protocol.declaration import AuthorityTerms, PoolTerms, WorkspaceTerms
from coordinator.protocol.enums import Cause, Lane, ReplicaState, Role
from coordinator.protocol.fast_structs import FastStruct, written
from coordinator.protocol.labels import Labels
from coordinator.protocol.program_pins import ProgramPin
from coordinator.protocol.values import (
    AboutSandbox,
    Address,
    Capacity,
    Count,
    Generation,
    Id,
    IdleSeconds,
    KeyId,
    Line,
    Name,
    Nonce,
    Partition,
    Percent,
    Pins,
    Policy,
    Protocol,
    RawKey,
    Revision,
    SandboxKey,
    Token,
    key_of,
)

NO_DEADLINE = 2**53 - 1
"""The largest `Count`: a time that no clock reaches."""


class KeyAdded(FastStruct):
    kind = "key_added"
    key: RawKey
    role: Role
    holder: Id
    """The name of the cell, operator, authority or pool that uses the key."""
    certificate: Token | None = None
    """A root's certificate for a cell key, which clients check in place of reading the log."""
    serial: Count | None = None
    issuer: KeyId | None = None


class KeyRevoked(FastStruct):
    kind = "key_revoked"
    key: KeyId


class PoolDeclared(FastStruct):
    kind = "pool_declared"
    pool: Name
    terms: PoolTerms


class PoolRebalanced(FastStruct):
    kind = "pool_rebalanced"
    pool: Name
    rebalanced_at_ms: Count


class AuthorityDeclared(FastStruct):
    kind = "authority_declared"
    authority: Id
    terms: AuthorityTerms


class AuthorityRevoked(FastStruct):
    kind = "authority_revoked"
    authority: Id


class WorkspaceDeclared(FastStruct):
    kind = "workspace_declared"
    workspace: Id
    terms: WorkspaceTerms


class WorkspaceEnded(FastStruct):
    """Its sessions end at once. Its sandboxes are then stopped or deleted, batch by batch."""

    kind = "workspace_ended"
    workspace: Id
    cause: Cause


class CanarySet(FastStruct):
    kind = "canary_set"
    workspace: Id
    pool: Name | None = None
    percent: Percent = written(0)


class LevelRaised(FastStruct):
    kind = "level_raised"
    level: Count


class DeletionsCompacted(FastStruct):
    """From level 2: these deleted sandboxes lose their rows, and only a hash of each id is kept."""

    kind = "deletions_compacted"
    workspace: Id
    sandboxes: tuple[Id, ...]
    refreshed: Id | None = None
    """A remaining sandbox that gets a new version, so that a listing ends after the removals."""


class PolicyStored(FastStruct):
    kind = "policy_stored"
    document: Policy


class Binding(FastStruct):
    """The pool in which one generation runs, and the authority that admitted it."""

    authority: Id
    namespace_uid: Id
    pool: Name
    receipts: bool
    protocol: Protocol
    node: Id | None = None


class SandboxEvent(FastStruct):
    workspace: Id
    sandbox: Id

    @property
    def key(self) -> SandboxKey:
        return key_of((self.workspace, self.sandbox))


class SandboxAdmitted(SandboxEvent):
    kind = "sandbox_admitted"
    generation: Generation
    binding: Binding
    revision: Revision
    runtime_key: RawKey | None = None
    pins: Pins | None = None
    runtime_address: Address | None = None
    labels: Labels | None = None


class SandboxSuspended(SandboxEvent):
    kind = "sandbox_suspended"


class SandboxResumed(SandboxEvent):
    """It has only what changed. A new runtime key retires the one before."""

    kind = "sandbox_resumed"
    node: Id | None = None
    runtime_address: Address | None = None
    runtime_key: RawKey | None = None


class SandboxBlocked(SandboxEvent):
    """Why a pending sandbox cannot be placed."""

    kind = "sandbox_blocked"
    cause: Cause


class SandboxRevised(SandboxEvent):
    kind = "sandbox_revised"
    revision: Revision
    acknowledge_by_ms: Count
    labels: Labels | None = None
    """All of its labels, if they have changed."""


class IdleLimitSet(SandboxEvent):
    """From level 2: the sandbox's own `suspend_after_idle`, which replaces its workspace's."""

    kind = "idle_limit_set"
    seconds: IdleSeconds


class SandboxRestarted(SandboxEvent):
    kind = "sandbox_restarted"
    generation: Generation
    binding: Binding
    cause: Cause
    runtime_key: RawKey | None = None
    runtime_address: Address | None = None


class TerminationSent(SandboxEvent):
    """From level 2: a replica is to tell the runtime that this decision stops its generation."""

    kind = "termination_sent"
    generation: Generation
    cause: Cause
    messenger: KeyId


class GenerationStopped(SandboxEvent):
    """A generation may never run again. The cell may not have seen it, or its sandbox, yet."""

    kind = "generation_stopped"
    generation: Generation
    cause: Cause


class SandboxDeleted(SandboxEvent):
    kind = "sandbox_deleted"
    cause: Cause = written(Cause.DELETED)


class SessionEvent(SandboxEvent):
    epoch: Count
    replica: KeyId


class SessionReserved(SessionEvent):
    kind = "session_reserved"
    activate_by_ms: Count


class SessionActivated(SessionEvent):
    kind = "session_activated"
    activated_at_ms: Count
    nonce: Nonce | None = None
    message: Line | None = None


class SessionExplained(SessionEvent):
    """From level 2: the owner says what is wrong, or with no message that nothing is any more."""

    kind = "session_explained"
    message: Line | None = None


class RevisionAcknowledged(SessionEvent):
    kind = "revision_acknowledged"
    revision: Count
    policy_revision: Count | None = None
    acknowledge_by_ms: Count | None = None
    """Given in place of `policy_revision` when a newer revision is already waiting."""


class ActivityReported(SessionEvent):
    """From level 2: the owner says that the sandbox is idle, or with no time that it is in use."""

    kind = "activity_reported"
    number: Count
    idle_since_ms: Count | None = None
    """Unix time."""


class ProgramPinned(SessionEvent):
    """From level 2: a program of the sandbox was used for the first time in this generation."""

    kind = "program_pinned"
    pin: ProgramPin


class SuspendAdvised(SessionEvent):
    """From level 2: the sandbox has been idle for its limit. With no limit, that is withdrawn."""

    kind = "suspend_advised"
    seconds: IdleSeconds | None = None


class MovePlanned(SessionEvent):
    """From level 2: another replica is told to prepare for the sandbox, and keeps a slot for it."""

    kind = "move_planned"
    cause: Cause
    successor: KeyId
    prepare_by_ms: Count


class ReleaseRequested(SessionEvent):
    """From level 2: the owner is asked to release the session once it has no work in flight."""

    kind = "release_requested"
    cause: Cause
    release_by_ms: Count | None = None
    """When a drain orders the release, and any other request is cancelled."""


class ReleaseCancelled(SessionEvent):
    """From level 2: a planned move or a requested release will not take place."""

    kind = "release_cancelled"


class ReleaseOrdered(SessionEvent):
    kind = "release_ordered"
    cause: Cause
    deadline_ms: Count
    """When the last lease that could cover the session runs out."""


class SessionReleased(SessionEvent):
    kind = "session_released"
    cause: Cause
    failures: Count = written(0)
    retry_at_ms: Count | None = None
    recover_by_ms: Count | None = None
    """Present if the sandbox was running. It is `NO_DEADLINE` unless `recovery_ms` is set."""
    handed_back: bool | None = None
    """The owner released it on request, or before confirming the order, so no lease had to run
    out."""
    message: Line | None = None
    """What an owner last said was wrong, if the session failed."""
    rejected: bool | None = None
    """The message says why the owner cannot enforce the current revision."""


class ReplicaEvent(FastStruct):
    replica: KeyId


class ReplicaJoined(ReplicaEvent):
    kind = "replica_joined"
    key: RawKey
    enrolled_by: KeyId
    name: Id
    pool: Name
    capacity: Capacity
    ownership_partition: Partition
    deadline_ms: Count
    joined_at_ms: Count
    protocols: tuple[Protocol, ...]
    domain: Id | None = None
    node: Id | None = None
    serves: AboutSandbox | None = None
    address: Address | None = None


class LeaseRenewed(ReplicaEvent):
    kind = "lease_renewed"
    heartbeat: Count
    deadline_ms: Count
    renewed_at_ms: Count
    leased: bool
    load: Percent | None = None


class LeasesRenewed(FastStruct):
    """From level 2: a short form of several `LeaseRenewed` of replicas that hold their leases."""

    kind = "leases_renewed"
    deadline_ms: Count
    renewed_at_ms: Count
    renewals: tuple[tuple[Count, Count, Count, Percent | None], ...]
    """Each has the first eight hex digits of a replica's id as a number, its heartbeat, how many
    milliseconds to add to both times, and its load."""


class DirectivesApplied(ReplicaEvent):
    kind = "directives_applied"
    number: Count


class ReplicaFellSilent(ReplicaEvent):
    """The replica gets no new sessions until its next heartbeat. It keeps those that it has."""

    kind = "replica_fell_silent"


class DrainStarted(ReplicaEvent):
    kind = "drain_started"
    batch: Count
    force_at_ms: Count | None = None
    busy_by_ms: Count | None = None
    """When busy sessions are moved too."""


class ReplicaCordoned(ReplicaEvent):
    kind = "replica_cordoned"


class ReplicaUncordoned(ReplicaEvent):
    kind = "replica_uncordoned"


class ReplicaEnded(ReplicaEvent):
    kind = "replica_ended"
    standing: ReplicaState
    deadline_ms: Count
    """When its active sessions are free to move."""
    by_parent: bool | None = None
    """Its parent process saw it exit, and sent the report that it had signed for that."""


class InputGapFound(FastStruct):
    """An input topic was trimmed or recreated, so messages may have been lost."""

    kind = "input_gap_found"
    lane: Lane
    expected_offset: Count
    resumed_offset: Count


AnyCellEvent = (
    (KeyAdded | KeyRevoked)
    | (PoolDeclared | PoolRebalanced | AuthorityDeclared | AuthorityRevoked)
    | (WorkspaceDeclared | WorkspaceEnded | CanarySet | PolicyStored | InputGapFound)
    | (LevelRaised | DeletionsCompacted)
)
AnySandboxEvent = (
    (SandboxAdmitted | SandboxSuspended | SandboxResumed | SandboxBlocked)
    | (SandboxRevised | IdleLimitSet | SandboxRestarted)
    | (TerminationSent | GenerationStopped | SandboxDeleted)
)
AnyPlanEvent = MovePlanned | ReleaseRequested | ReleaseCancelled
AnySessionEvent = (
    (SessionReserved | SessionActivated | RevisionAcknowledged | SessionExplained)
    | (ActivityReported | SuspendAdvised | ProgramPinned | AnyPlanEvent)
    | (ReleaseOrdered | SessionReleased)
)
AnyReplicaEvent = (ReplicaJoined | LeaseRenewed | DirectivesApplied | ReplicaFellSilent) | (
    ReplicaCordoned | ReplicaUncordoned | DrainStarted | ReplicaEnded
)
Event = AnyCellEvent | AnySandboxEvent | AnySessionEvent | AnyReplicaEvent | LeasesRenewed
