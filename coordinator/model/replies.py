"""What a cell shows to authorities and operators, in replies and in Redis."""

from coordinator.model.values import Count, Digest, KeyId, Nonce, OpenModel, Token
from coordinator.model.words import Phase


class Refusal(OpenModel):
    reason: str
    """A value of `Reason`. It is plain text here so that an old client can carry a new one."""
    detail: str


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
    """Why it waits, is being released or has stopped."""
    owner_id: str | None = None
    pool: str | None = None
    """None for an id that was revoked or deleted without ever being admitted."""
    receipts_waived: bool = False
    applied_policy_revision: Count | None = None
    """The highest policy revision that an owner has acknowledged."""
    acknowledged: bool = False
    """Whether the owner has acknowledged every revision, of any kind."""
    version: Count
    """Rises with every change in the cell, so it orders statuses and resumes a watch."""


class ReplicaStatus(OpenModel):
    id: str
    name: str
    pool: str
    state: str
    sessions: Count
    capacity: Count


class Reply(OpenModel):
    digest: Digest
    refusal: Refusal | None = None
    sandbox: SandboxStatus | None = None
    replica: ReplicaStatus | None = None


class Replies(OpenModel):
    """The body of a record on the replies topic."""

    certificate: Token
    to: KeyId
    client: Nonce
    replies: tuple[Reply, ...]
