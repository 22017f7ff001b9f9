"""The numbered directives that a cell sends to a replica, and the notice that carries them."""

from typing import Annotated

from pydantic import Field

from coordinator.protocol.enums import ReplicaState
from coordinator.protocol.fast_structs import OpenStruct, written
from coordinator.protocol.labels import Labels
from coordinator.protocol.program_pins import ProgramPin, ProgramPins
from coordinator.protocol.replies import Refusal
from coordinator.protocol.values import (
    Address,
    Count,
    Generation,
    Id,
    KeyId,
    Nonce,
    Pins,
    Policy,
    RawKey,
    Revision,
    SandboxKey,
    Token,
    key_of,
)


class SessionDirective(OpenStruct):
    workspace: Id
    sandbox: Id
    epoch: Count
    number: Count

    @property
    def key(self) -> SandboxKey:
        return key_of((self.workspace, self.sandbox))


class Take(SessionDirective):
    """Start a handler for this session, and have it attach to the runtime."""

    kind = "take"
    generation: Generation
    authority: Id
    namespace_uid: Id
    revision: Revision
    runtime_key: RawKey | None = None
    pins: Pins | None = None
    protocol: int = written(1)
    trace: str | None = None
    grant: Token | None = None
    """Absent where the pool waives receipts, as are the other tokens."""
    runtime_address: Address | None = None
    labels: Labels | None = None
    program_pins: ProgramPins | None = None


class Begin(SessionDirective):
    """Start acting on the session, because the cell has accepted its activation."""

    kind = "begin"
    activation: Token | None = None


class Apply(SessionDirective):
    kind = "apply"
    revision: Revision
    grant: Token | None = None
    labels: Labels | None = None


class Prepare(SessionDirective):
    """Get ready to take this sandbox over from its owner at `epoch`. It gives no authority."""

    kind = "prepare"
    generation: Generation
    revision: Revision
    runtime_key: RawKey | None = None
    runtime_address: Address | None = None
    labels: Labels | None = None


class Vacate(SessionDirective):
    """Release the session as soon as it has no work in flight."""

    kind = "vacate"
    cause: str
    within_ms: Count | None = None
    """After this long, the release will be ordered."""


class Keep(SessionDirective):
    """Ignore an earlier `Vacate`."""

    kind = "keep"


class Pinned(SessionDirective):
    """The log has this pin."""

    kind = "pinned"
    pin: ProgramPin


class Terminate(SessionDirective):
    """Pass this token to a runtime whose generation has stopped. It gives no authority."""

    kind = "terminate"
    generation: Generation
    runtime_key: RawKey
    runtime_address: Address
    termination: Token


class Drop(SessionDirective):
    kind = "drop"
    cause: str


class Purge(OpenStruct):
    """Drop every session of a workspace."""

    kind = "purge"
    number: Count
    workspace: Id
    cause: str


Directive = Take | Begin | Apply | Prepare | Vacate | Keep | Pinned | Terminate | Drop | Purge


class Notice(OpenStruct):
    """The body of a record on the ownership topic."""

    certificate: Token
    floor: Count = written(0)
    replica: KeyId
    directives: tuple[Annotated[Directive, Field(discriminator="kind")], ...] = written(())
    lease: Token | None = None
    policy: Policy | None = None
    ended: ReplicaState | None = None
    refusal: Refusal | None = None
    """Why its join failed."""
    ticket: Nonce | None = None
    """With it, this replica may push envelopes to the leader."""
