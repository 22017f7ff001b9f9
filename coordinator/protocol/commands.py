"""The commands that authorities and operators send to a cell."""

from typing import Annotated, Literal, Self, get_args

from pydantic import Field, model_validator

from coordinator.protocol.codec import Codec
from coordinator.protocol.enums import Lane
from coordinator.protocol.labels import LabelChanges, Labels, SelectorText
from coordinator.protocol.levels import LEVEL_2
from coordinator.protocol.values import (
    MAX_ENVELOPE_MESSAGES,
    MAX_KEEP_MS,
    U64,
    AboutSandbox,
    Address,
    Bytes,
    Count,
    Generation,
    Id,
    IdleSeconds,
    Incoming,
    KeyId,
    Line,
    Model,
    Name,
    Nonce,
    OpenModel,
    Partition,
    Percent,
    Pins,
    Policy,
    PolicyHash,
    PolicyRevision,
    Protocol,
    RawKey,
    Token,
    TraceParent,
    digest_of,
)


class Attributed(Model):
    """The sender's word on who asked for a command, and why. The cell logs it, unchecked."""

    actor: Annotated[Line | None, LEVEL_2] = None
    reason: Annotated[Line | None, LEVEL_2] = None


class SandboxChange(AboutSandbox, Attributed):
    pass


class Selected(SandboxChange):
    selector: Annotated[SelectorText | None, LEVEL_2] = None
    """When given, the command is refused unless the sandbox's labels match."""


class Admit(SandboxChange):
    kind: Literal["admit"] = "admit"
    generation: Generation
    runtime_key: RawKey | None = None
    node: Id | None = None
    protocol: Protocol = 1
    pins: Pins | None = None
    policy: Policy | None = None
    policy_revision: PolicyRevision = 1
    policy_hash: PolicyHash | None = None
    provider_revision: U64 = 0
    config_revision: U64 = 0
    auth_epoch: U64 = 0
    runtime_address: Annotated[Address | None, LEVEL_2] = None
    labels: Annotated[Labels | None, LEVEL_2] = None
    suspend_after_idle: Annotated[IdleSeconds | None, LEVEL_2] = None


class AboutRun(SandboxChange):
    generation: Generation | None = None
    """When given, the command is refused unless this is the current generation."""


class Suspend(AboutRun, Selected):
    kind: Literal["suspend"] = "suspend"
    if_idle_since: Annotated[Count | None, LEVEL_2] = None
    """The `idle_since_ms` of a status. Its owner agrees only if it has had no use since."""


class Resume(AboutRun):
    """Wake a sandbox. A running one gets a new session only if its runtime has changed."""

    kind: Literal["resume"] = "resume"
    node: Id | None = None
    runtime_address: Annotated[Address | None, LEVEL_2] = None
    runtime_key: Annotated[RawKey | None, LEVEL_2] = None


class Revise(AboutRun, Selected):
    """Change the fields that are present. With none, publish the next policy revision."""

    kind: Literal["revise"] = "revise"
    policy: Policy | None = None
    policy_revision: PolicyRevision | None = None
    policy_hash: PolicyHash | None = None
    provider_revision: U64 | None = None
    config_revision: U64 | None = None
    auth_epoch: U64 | None = None
    labels: Annotated[LabelChanges | None, LEVEL_2] = None
    if_changed: Annotated[Literal[True] | None, LEVEL_2] = None
    """A policy that the sandbox already has does not take the next revision."""
    suspend_after_idle: Annotated[IdleSeconds | None, LEVEL_2] = None
    """It is not one of the terms, so a change to it alone is no revision."""


class Restart(SandboxChange):
    """Retire the current generation and start this one."""

    kind: Literal["restart"] = "restart"
    generation: Generation
    runtime_key: RawKey | None = None
    node: Id | None = None
    protocol: Protocol | None = None
    runtime_address: Annotated[Address | None, LEVEL_2] = None


class Migrate(SandboxChange):
    """Move the sandbox to the pool that its workspace now chooses, if that is another and has room.

    It starts a new generation. Omitted fields keep their values, and a suspended sandbox stays
    suspended.
    """

    kind: Literal["migrate"] = "migrate"
    generation: Generation
    runtime_key: RawKey | None = None
    node: Id | None = None
    protocol: Protocol | None = None
    runtime_address: Annotated[Address | None, LEVEL_2] = None


class Inspect(AboutSandbox):
    """Read a sandbox through the log, in order with every other command."""

    kind: Literal["inspect"] = "inspect"
    with_policy: Annotated[Literal[True] | None, LEVEL_2] = None


class Removal(Selected):
    if_admitted: Annotated[Literal[True] | None, LEVEL_2] = None
    """Refuse it if what it names has not been admitted, in place of recording it for later."""


class Revoke(Removal):
    kind: Literal["revoke"] = "revoke"
    generation: Generation | None = None
    current: Annotated[Literal[True] | None, LEVEL_2] = None
    """In place of `generation`: the one that is current when the request is first decided."""

    @model_validator(mode="after")
    def _name_one_generation(self) -> Self:
        if (self.generation is None) == (self.current is None):
            raise ValueError("generation: give either this or `current`")
        return self


class Delete(Removal):
    kind: Literal["delete"] = "delete"


class AboutReplica(Attributed):
    replica: KeyId


DRAIN_BATCH = 64
DrainDelay = Annotated[Count, Field(le=7 * 24 * 60 * 60 * 1000)]


class Drain(AboutReplica):
    kind: Literal["drain"] = "drain"
    batch: Annotated[Count, Field(ge=1, le=1024)] = DRAIN_BATCH
    """How many sessions may be between owners at once."""
    force_after_ms: DrainDelay | None = None
    """After this long, sessions are released whether or not another replica has room."""
    deadline_ms: Annotated[DrainDelay | None, LEVEL_2] = None
    """After this long, busy sessions are moved too."""


class Cordon(AboutReplica):
    kind: Literal["cordon"] = "cordon"


class Uncordon(AboutReplica):
    """Undo a cordon or a drain."""

    kind: Literal["uncordon"] = "uncordon"


class Evict(AboutReplica):
    kind: Literal["evict"] = "evict"


class AttestDeath(AboutReplica):
    kind: Literal["attest_death"] = "attest_death"


class Configure(Attributed):
    """Apply all of a declaration, or none of it."""

    kind: Literal["configure"] = "configure"
    declaration: Bytes
    """msgpack, compressed with zlib."""
    prune: bool = False
    dry_run: bool = False


class Describe(Model):
    """List the pools, workspaces and keys. From level 2 they come a page at a time."""

    kind: Literal["describe"] = "describe"
    after: Annotated[tuple[Name, Id] | None, LEVEL_2] = None
    """The `next` of the reply before."""


class DescribeUpgrade(Model):
    kind: Literal["describe_upgrade"] = "describe_upgrade"


class RaiseLevel(Model):
    """Raise the cell's format level, for good."""

    kind: Literal["raise_level"] = "raise_level"
    level: Count


class AddCertifiedKey(Attributed):
    """Add a cell key or a root key that a current root key has certified."""

    kind: Literal["add_certified_key"] = "add_certified_key"
    certificate: Token


class SetCanary(Attributed):
    """Send a percentage of a workspace's sandboxes to another pool. With no pool, undo that."""

    kind: Literal["set_canary"] = "set_canary"
    workspace: Id
    pool: Name | None = None
    percent: Percent = 0


class RevokeKey(Attributed):
    kind: Literal["revoke_key"] = "revoke_key"
    key: KeyId
    evict: bool = False
    """For an enrolment key: also evict the replicas that joined with it."""


class RevokeAuthority(Attributed):
    kind: Literal["revoke_authority"] = "revoke_authority"
    authority: Id


class CreateWorkspace(Attributed):
    """Sent by an authority that has templates. A workspace that it has already is not changed."""

    kind: Literal["create_workspace"] = "create_workspace"
    workspace: Id
    template: Annotated[Name, LEVEL_2]


class DeleteWorkspace(Attributed):
    kind: Literal["delete_workspace"] = "delete_workspace"
    workspace: Id


SandboxCommand = Admit | Suspend | Resume | Revise | Restart | Migrate | Inspect | Revoke | Delete
ReplicaCommand = Cordon | Uncordon | Drain | Evict | AttestDeath
CellCommand = (
    Configure
    | Describe
    | DescribeUpgrade
    | RaiseLevel
    | AddCertifiedKey
    | SetCanary
    | RevokeKey
    | RevokeAuthority
    | CreateWorkspace
    | DeleteWorkspace
)
Command = SandboxCommand | ReplicaCommand | CellCommand
_REMOVALS = (Revoke, Delete, Evict, AttestDeath, RevokeKey, RevokeAuthority, DeleteWorkspace)
_LANES = {
    kind: Lane.REVOCATIONS if kind in _REMOVALS else Lane.COMMANDS for kind in get_args(Command)
}
COMMANDS: Codec[Command] = Codec(Annotated[Command, Field(discriminator="kind")], incoming=True)


def lane_of(command: Command) -> Lane:
    return _LANES[type(command)]


def only_reads(command: Command) -> bool:
    dry_run = type(command) is Configure and command.dry_run
    return dry_run or type(command) in (Inspect, Describe, DescribeUpgrade)


class Request(Model):
    """A command with its id. The command stays encoded, so that a malformed one can be refused."""

    id: Id
    command: Bytes
    expires_ms: Count | None = None
    """Unix time. Required on the commands lane; revocations never expire."""
    keep_ms: Annotated[Count, Field(le=MAX_KEEP_MS)] | None = None
    """How long past the expiry the outcome is kept, for a later retry."""
    on_behalf_of: KeyId | None = None
    """Set only by the HTTP API: the authority key that it has authenticated."""
    trace: TraceParent | None = None

    def digest(self) -> bytes:
        """Return the digest that a reply names. It omits the expiry, which a retry may extend."""
        return digest_of(self.id.encode() + b"\0" + self.command)


class Requests(Incoming):
    """The body of an envelope on the commands or the revocations lane."""

    client: Nonce
    reply_partition: Partition
    requests: Annotated[
        tuple[Request, ...], Field(max_length=MAX_ENVELOPE_MESSAGES, fail_fast=True)
    ]


class _AnyRequest(OpenModel):
    id: Id
    command: Bytes
    expires_ms: Count | None = None
    on_behalf_of: KeyId | None = None


class AnyRequests(Incoming, OpenModel):
    """The part of `Requests` that no level changes, which is enough to refuse a newer one."""

    client: Nonce
    reply_partition: Partition
    requests: tuple[_AnyRequest, ...]

    def known_part(self) -> Requests:
        return Requests.model_validate(self.model_dump())
