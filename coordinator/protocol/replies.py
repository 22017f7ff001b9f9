"""The statuses and replies that a cell gives to authorities and operators."""

from pydantic import Field

from coordinator.protocol.enums import Phase
from coordinator.protocol.fast_structs import OpenStruct, written
from coordinator.protocol.values import Count, Digest, KeyId, Nonce, OpenModel, Policy, Token


class Refusal(OpenModel):
    reason: str
    """A value of `Reason`. It is plain text here so that an old client can carry a new one."""
    detail: str
    path: tuple[str, ...] | None = None
    """Where in a declaration the mistake is."""


class SandboxStatus(OpenModel):
    """One sandbox at one moment."""

    id: str
    workspace: str
    generation: str | None = None
    phase: Phase
    owner: str | None = None
    """The name of the replica that holds its session."""
    epoch: Count
    policy_revision: Count
    reason: str | None = None
    """Why it waits, is being or will soon be released, or has stopped."""
    owner_id: str | None = None
    pool: str | None = None
    """None for an id that was revoked or deleted without ever being admitted."""
    receipts_waived: bool = False
    applied_policy_revision: Count | None = None
    """The highest policy revision that an owner has acknowledged."""
    recovering: bool = False
    """It was running and lost its owner. It stays frozen until another owner is active."""
    acknowledged: bool = False
    """Whether the owner has acknowledged every revision, of any kind."""
    version: Count
    """Rises with every change in the cell, so it orders statuses and resumes a watch."""
    message: str | None = None
    """What its owner, or the last one that failed, says is wrong."""
    rejected: bool = False
    """`message` says why an owner cannot enforce the current policy."""
    since_ms: Count | None = None
    """The Unix time at which its phase began. `pending` and `reserved` count as one wait."""
    owner_address: str | None = None
    """The address that its owner advertises."""
    runtime_address: str | None = None
    labels: dict[str, str] = Field(default_factory=dict)
    idle_since_ms: Count | None = None
    """The Unix time since which its owner has had no work for it, if the owner reports that."""
    suspend_after_idle: Count | None = None
    """Its own limit in seconds, which replaces its workspace's."""
    suspend_advised: bool = False
    """It has been idle for its limit. Its authority decides whether to suspend it."""


class ReplicaStatus(OpenModel):
    """One replica at one moment."""

    id: str
    name: str
    pool: str
    state: str
    sessions: Count
    capacity: Count
    load: int | None = None
    """In percent, as the replica last reported it."""
    domain: str | None = None
    node: str | None = None
    address: str | None = None


class PoolStatus(OpenModel):
    name: str
    placement: str
    health: str
    """`ok`, or `degraded` if a sandbox has no replica to serve it or `spare` is below zero."""
    replicas: Count
    capacity: Count
    """The capacity of the replicas that are sending heartbeats and are not cordoned."""
    sessions: Count
    pending: Count
    spare: int
    """Room that is left after its running sandboxes and its failure budget."""


class WorkspaceStatus(OpenModel):
    id: str
    state: str
    """`live`, `workspace_deleted` or `authority_revoked`."""
    authority: str
    pool: str
    canary_pool: str | None = None
    canary_percent: Count = 0
    sandboxes: Count
    sessions: Count


class KeyStatus(OpenModel):
    id: str
    role: str
    holder: str
    key: str
    serial: Count | None = None


class CellStatus(OpenModel):
    """A cell's pools, workspaces and keys, as `Operator.describe` gives them."""

    pools: tuple[PoolStatus, ...]
    workspaces: tuple[WorkspaceStatus, ...]
    keys: tuple[KeyStatus, ...]


class RunningSoftware(OpenModel):
    """Processes of one role and release that the cell's leader has heard from."""

    role: str
    release: str | None = None
    """None for replicas that have not reported to this leader yet."""
    problem: str | None = None
    """Why they are not ready for the latest level."""
    count: Count
    names: tuple[str, ...]
    """The names of the first few replicas, or of the holders of the first few keys."""


class UpgradeStatus(OpenModel):
    """A cell's format level, and the releases of the processes that it can see."""

    level: Count
    latest: Count
    """The highest level that this release can write."""
    running: tuple[RunningSoftware, ...]


class Change(OpenModel):
    """One difference between a declaration and a cell."""

    action: str
    """`add`, `change`, `remove`, or `keep` for what the cell has and the declaration omits."""
    kind: str
    name: str
    detail: str = ""


class Reply(OpenStruct):
    digest: Digest
    refusal: Refusal | None = None
    expires_ms: Count | None = None
    """With a refusal, the expiry of the refused request. A retry with another may be accepted."""
    on_behalf_of: KeyId | None = None
    sandbox: SandboxStatus | None = None
    replica: ReplicaStatus | None = None
    cell: CellStatus | None = None
    next: tuple[str, str] | None = None
    """`cell` is one page, and this is the `after` that asks for the next."""
    upgrade: UpgradeStatus | None = None
    changes: tuple[Change, ...] | None = None
    policy: Policy | None = None

    @property
    def status(self) -> SandboxStatus:
        if self.sandbox is None:
            raise RuntimeError("the cell accepted a sandbox command and sent no status")
        return self.sandbox


class Replies(OpenStruct):
    """The body of a record on the replies topic."""

    certificate: Token
    floor: Count = written(0)
    """Cell keys with a lower serial have been revoked."""
    to: KeyId
    client: Nonce
    replies: tuple[Reply, ...]
    ticket: Nonce | None = None
    """With it, this client may push envelopes to the leader."""
