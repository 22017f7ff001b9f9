"""What happened. Each event carries the deadlines it set, so replay needs no clock or settings.

`deadline_ms` is in cell time. Fields that end in `_by_ms` or `_at_ms` are in heard time.
"""

from typing import Literal

from coordinator.protocol.declaration import AuthorityTerms, PoolTerms, WorkspaceTerms
from coordinator.protocol.enums import Cause, Lane, ReplicaState, Role
from coordinator.protocol.values import (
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
    Percent,
    Pins,
    Policy,
    Protocol,
    RawKey,
    Revision,
    Token,
)

NO_DEADLINE = 2**53 - 1
"""The largest `Count`: a time that no clock reaches."""


class KeyAdded(Model):
    kind: Literal["key_added"] = "key_added"
    key: RawKey
    role: Role
    holder: Id
    """The cell, operator, authority or pool that the key speaks for."""
    certificate: Token | None = None
    """The root's word for a cell key, which clients check in place of reading the log."""
    serial: Count | None = None
    issuer: KeyId | None = None


class KeyRevoked(Model):
    kind: Literal["key_revoked"] = "key_revoked"
    key: KeyId


class PoolDeclared(Model):
    kind: Literal["pool_declared"] = "pool_declared"
    pool: Name
    terms: PoolTerms


class PoolRebalanced(Model):
    kind: Literal["pool_rebalanced"] = "pool_rebalanced"
    pool: Name
    rebalanced_at_ms: Count


class AuthorityDeclared(Model):
    kind: Literal["authority_declared"] = "authority_declared"
    authority: Id
    terms: AuthorityTerms


class AuthorityRevoked(Model):
    kind: Literal["authority_revoked"] = "authority_revoked"
    authority: Id


class WorkspaceDeclared(Model):
    kind: Literal["workspace_declared"] = "workspace_declared"
    workspace: Id
    terms: WorkspaceTerms


class WorkspaceEnded(Model):
    """Its sessions end at once. Its sandboxes are then stopped or deleted, batch by batch."""

    kind: Literal["workspace_ended"] = "workspace_ended"
    workspace: Id
    cause: Cause


class CanarySet(Model):
    kind: Literal["canary_set"] = "canary_set"
    workspace: Id
    pool: Name | None = None
    percent: Percent = 0


class PolicyStored(Model):
    kind: Literal["policy_stored"] = "policy_stored"
    document: Policy


class Binding(Model):
    """Where one generation runs, and on whose word."""

    authority: Id
    namespace_uid: Id
    pool: Name
    receipts: bool
    protocol: Protocol
    node: Id | None = None


class SandboxAdmitted(AboutSandbox):
    kind: Literal["sandbox_admitted"] = "sandbox_admitted"
    generation: Generation
    binding: Binding
    revision: Revision
    runtime_key: RawKey | None = None
    pins: Pins | None = None


class SandboxSuspended(AboutSandbox):
    kind: Literal["sandbox_suspended"] = "sandbox_suspended"


class SandboxResumed(AboutSandbox):
    kind: Literal["sandbox_resumed"] = "sandbox_resumed"
    node: Id | None = None


class SandboxBlocked(AboutSandbox):
    """Why a pending sandbox cannot be placed."""

    kind: Literal["sandbox_blocked"] = "sandbox_blocked"
    cause: Cause


class SandboxRevised(AboutSandbox):
    kind: Literal["sandbox_revised"] = "sandbox_revised"
    revision: Revision
    acknowledge_by_ms: Count


class SandboxRestarted(AboutSandbox):
    kind: Literal["sandbox_restarted"] = "sandbox_restarted"
    generation: Generation
    binding: Binding
    cause: Cause
    runtime_key: RawKey | None = None


class GenerationStopped(AboutSandbox):
    """It may name a generation, or a sandbox, that the cell has not seen yet."""

    kind: Literal["generation_stopped"] = "generation_stopped"
    generation: Generation
    cause: Cause


class SandboxDeleted(AboutSandbox):
    kind: Literal["sandbox_deleted"] = "sandbox_deleted"
    cause: Cause = Cause.DELETED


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
    policy_revision: Count | None = None
    acknowledge_by_ms: Count | None = None
    """Given in place of `policy_revision` when a newer revision is already waiting."""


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
    """Present if the sandbox was running. It is `NO_DEADLINE` unless `recovery_ms` is set."""
    handed_back: bool | None = None
    """Its owner gave it up before confirming the order to, so no lease had to run out."""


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
    protocols: tuple[Protocol, ...]
    domain: Id | None = None
    node: Id | None = None
    serves: AboutSandbox | None = None


class LeaseRenewed(ReplicaEvent):
    kind: Literal["lease_renewed"] = "lease_renewed"
    heartbeat: Count
    deadline_ms: Count
    renewed_at_ms: Count
    leased: bool
    load: Percent | None = None


class DirectivesApplied(ReplicaEvent):
    kind: Literal["directives_applied"] = "directives_applied"
    number: Count


class ReplicaFellSilent(ReplicaEvent):
    """It gets no new sessions until it is heard again. It keeps those that it has."""

    kind: Literal["replica_fell_silent"] = "replica_fell_silent"


class DrainStarted(ReplicaEvent):
    kind: Literal["drain_started"] = "drain_started"
    batch: Count
    force_at_ms: Count | None = None


class ReplicaCordoned(ReplicaEvent):
    kind: Literal["replica_cordoned"] = "replica_cordoned"


class ReplicaUncordoned(ReplicaEvent):
    kind: Literal["replica_uncordoned"] = "replica_uncordoned"


class ReplicaEnded(ReplicaEvent):
    kind: Literal["replica_ended"] = "replica_ended"
    standing: ReplicaState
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
    | KeyRevoked
    | PoolDeclared
    | PoolRebalanced
    | AuthorityDeclared
    | AuthorityRevoked
    | WorkspaceDeclared
    | WorkspaceEnded
    | CanarySet
    | PolicyStored
    | SandboxAdmitted
    | SandboxSuspended
    | SandboxResumed
    | SandboxBlocked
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
    | ReplicaCordoned
    | ReplicaUncordoned
    | DrainStarted
    | ReplicaEnded
    | InputGapFound
)
