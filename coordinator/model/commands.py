"""What authorities and operators ask of a cell."""

from typing import Annotated, Literal

from pydantic import Field

from coordinator.model.codec import Codec
from coordinator.model.values import (
    MAX_ENVELOPE_MESSAGES,
    U64,
    AboutSandbox,
    Bytes,
    Count,
    Generation,
    Id,
    KeyId,
    Model,
    Nonce,
    Partition,
    Pins,
    Policy,
    PolicyHash,
    PolicyRevision,
    RawKey,
    digest_of,
)
from coordinator.model.words import Lane


class Admit(AboutSandbox):
    kind: Literal["admit"] = "admit"
    generation: Generation
    runtime_key: RawKey | None = None
    pins: Pins | None = None
    policy: Policy | None = None
    policy_revision: PolicyRevision = 1
    policy_hash: PolicyHash | None = None
    provider_revision: U64 = 0
    config_revision: U64 = 0
    auth_epoch: U64 = 0


class AboutRun(AboutSandbox):
    generation: Generation | None = None
    """When given, the command is refused unless this is the current generation."""


class Suspend(AboutRun):
    kind: Literal["suspend"] = "suspend"


class Resume(AboutRun):
    kind: Literal["resume"] = "resume"


class Revise(AboutRun):
    """Change the fields that are present. With none, publish the next policy revision."""

    kind: Literal["revise"] = "revise"
    policy: Policy | None = None
    policy_revision: PolicyRevision | None = None
    policy_hash: PolicyHash | None = None
    provider_revision: U64 | None = None
    config_revision: U64 | None = None
    auth_epoch: U64 | None = None


class Restart(AboutSandbox):
    """Retire the current generation and start this one."""

    kind: Literal["restart"] = "restart"
    generation: Generation
    runtime_key: RawKey | None = None


class Inspect(AboutSandbox):
    """Read a sandbox through the log, in order with every other command."""

    kind: Literal["inspect"] = "inspect"


class Revoke(AboutSandbox):
    kind: Literal["revoke"] = "revoke"
    generation: Generation


class Delete(AboutSandbox):
    kind: Literal["delete"] = "delete"


class AboutReplica(Model):
    replica: KeyId


class Drain(AboutReplica):
    kind: Literal["drain"] = "drain"


class Evict(AboutReplica):
    kind: Literal["evict"] = "evict"


class AttestDeath(AboutReplica):
    kind: Literal["attest_death"] = "attest_death"


SandboxCommand = Admit | Suspend | Resume | Revise | Restart | Inspect | Revoke | Delete
ReplicaCommand = Drain | Evict | AttestDeath
Command = SandboxCommand | ReplicaCommand
COMMANDS: Codec[Command] = Codec(Annotated[Command, Field(discriminator="kind")])


def lane_of(command: Command) -> Lane:
    irreversible = isinstance(command, Revoke | Delete | Evict | AttestDeath)
    return Lane.REVOCATIONS if irreversible else Lane.COMMANDS


class Request(Model):
    """A command under its id. The command stays encoded, so that a bad one can be answered."""

    id: Id
    command: Bytes
    expires_ms: Count | None = None
    """Unix time. Required on the commands lane; revocations never expire."""

    def digest(self) -> bytes:
        """What a reply names. It leaves out the expiry, which a later retry may extend."""
        return digest_of(self.id.encode() + b"\0" + self.command)


class Requests(Model):
    """The body of an envelope on the commands or the revocations lane."""

    client: Nonce
    reply_partition: Partition
    requests: Annotated[tuple[Request, ...], Field(max_length=MAX_ENVELOPE_MESSAGES)]
