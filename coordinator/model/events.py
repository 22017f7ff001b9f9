"""What happened. Each event carries the deadlines it set, so replay needs no clock or settings.

`deadline_ms` is in cell time. Fields that end in `_by_ms` or `_at_ms` are in heard time.
"""

from typing import Literal

from coordinator.model.values import (
    AboutSandbox,
    AboutSession,
    Capacity,
    Count,
    Generation,
    Id,
    KeyId,
    Model,
    Name,
    Nonce,
    Partition,
    Pins,
    Policy,
    RawKey,
    Revision,
    Token,
)
from coordinator.model.words import Cause, Lane, Role, Standing


class KeyAdded(Model):
    kind: Literal["key_added"] = "key_added"
    key: RawKey
    role: Role
    holder: Id
    """The cell, operator, authority or pool that the key speaks for."""
    certificate: Token | None = None
    """The root's word for a cell key, which clients check in place of reading the log."""


class PoolDeclared(Model):
    kind: Literal["pool_declared"] = "pool_declared"
    pool: Name
    receipts: bool


class WorkspaceDeclared(Model):
    kind: Literal["workspace_declared"] = "workspace_declared"
    workspace: Id
    authority: Id
    namespace_uid: Id
    pool: Name


class PolicyStored(Model):
    kind: Literal["policy_stored"] = "policy_stored"
    document: Policy


class SandboxAdmitted(AboutSandbox):
    kind: Literal["sandbox_admitted"] = "sandbox_admitted"
    generation: Generation
    authority: Id
    namespace_uid: Id
    pool: Name
    receipts: bool
    revision: Revision
    runtime_key: RawKey | None = None
    pins: Pins | None = None


class SandboxSuspended(AboutSandbox):
    kind: Literal["sandbox_suspended"] = "sandbox_suspended"


class SandboxResumed(AboutSandbox):
    kind: Literal["sandbox_resumed"] = "sandbox_resumed"


class SandboxRevised(AboutSandbox):
    kind: Literal["sandbox_revised"] = "sandbox_revised"
    revision: Revision
    acknowledge_by_ms: Count


class SandboxRestarted(AboutSandbox):
    kind: Literal["sandbox_restarted"] = "sandbox_restarted"
    generation: Generation
    runtime_key: RawKey | None = None


class GenerationStopped(AboutSandbox):
    """It may name a generation, or a sandbox, that the cell has not seen yet."""

    kind: Literal["generation_stopped"] = "generation_stopped"
    generation: Generation
    cause: Cause


class SandboxDeleted(AboutSandbox):
    kind: Literal["sandbox_deleted"] = "sandbox_deleted"


class SessionEvent(AboutSession):
    replica: KeyId


class SessionReserved(SessionEvent):
    kind: Literal["session_reserved"] = "session_reserved"
    activate_by_ms: Count


class SessionActivated(SessionEvent):
    kind: Literal["session_activated"] = "session_activated"
    activated_at_ms: Count
    nonce: Nonce | None = None


class RevisionAcknowledged(SessionEvent):
    kind: Literal["revision_acknowledged"] = "revision_acknowledged"
    revision: Count
    policy_revision: Count


class ReleaseOrdered(SessionEvent):
    kind: Literal["release_ordered"] = "release_ordered"
    cause: Cause
    deadline_ms: Count
    """When the last lease that could cover the session runs out."""


class SessionReleased(SessionEvent):
    kind: Literal["session_released"] = "session_released"
    cause: Cause
    failures: Count = 0
    retry_at_ms: Count | None = None
    recover_by_ms: Count | None = None


class ReplicaEvent(Model):
    replica: KeyId


class ReplicaJoined(ReplicaEvent):
    kind: Literal["replica_joined"] = "replica_joined"
    key: RawKey
    enrolled_by: KeyId
    name: Id
    pool: Name
    capacity: Capacity
    ownership_partition: Partition
    deadline_ms: Count
    joined_at_ms: Count


class LeaseRenewed(ReplicaEvent):
    kind: Literal["lease_renewed"] = "lease_renewed"
    heartbeat: Count
    deadline_ms: Count
    renewed_at_ms: Count
    leased: bool


class DirectivesApplied(ReplicaEvent):
    kind: Literal["directives_applied"] = "directives_applied"
    number: Count


class ReplicaFellSilent(ReplicaEvent):
    """It gets no new sessions until it is heard again. It keeps those that it has."""

    kind: Literal["replica_fell_silent"] = "replica_fell_silent"


class DrainStarted(ReplicaEvent):
    kind: Literal["drain_started"] = "drain_started"


class ReplicaEnded(ReplicaEvent):
    kind: Literal["replica_ended"] = "replica_ended"
    standing: Standing
    deadline_ms: Count
    """When its active sessions are free to move."""


class InputGapFound(Model):
    """An input topic was trimmed or recreated, so messages may have been lost."""

    kind: Literal["input_gap_found"] = "input_gap_found"
    lane: Lane
    expected_offset: Count
    resumed_offset: Count


Event = (
    KeyAdded
    | PoolDeclared
    | WorkspaceDeclared
    | PolicyStored
    | SandboxAdmitted
    | SandboxSuspended
    | SandboxResumed
    | SandboxRevised
    | SandboxRestarted
    | GenerationStopped
    | SandboxDeleted
    | SessionReserved
    | SessionActivated
    | RevisionAcknowledged
    | ReleaseOrdered
    | SessionReleased
    | ReplicaJoined
    | LeaseRenewed
    | DirectivesApplied
    | ReplicaFellSilent
    | DrainStarted
    | ReplicaEnded
    | InputGapFound
)
