"""What a cell tells one replica, on the ownership topic and through Redis."""

from typing import Annotated, Literal

from pydantic import Field

from coordinator.protocol.enums import ReplicaState
from coordinator.protocol.replies import Refusal
from coordinator.protocol.values import (
    AboutSession,
    Count,
    Generation,
    Id,
    KeyId,
    OpenModel,
    Pins,
    Policy,
    RawKey,
    Revision,
    Token,
)


class Numbered(AboutSession, OpenModel):
    model_config = OpenModel.model_config

    number: Count


class Take(Numbered):
    kind: Literal["take"] = "take"
    generation: Generation
    authority: Id
    namespace_uid: Id
    revision: Revision
    runtime_key: RawKey | None = None
    pins: Pins | None = None
    protocol: int = 1
    trace: str | None = None
    grant: Token | None = None
    """Absent where the pool waives receipts, as are the other tokens."""


class Begin(Numbered):
    """The activation was accepted."""

    kind: Literal["begin"] = "begin"
    activation: Token | None = None


class Apply(Numbered):
    kind: Literal["apply"] = "apply"
    revision: Revision
    grant: Token | None = None


class Drop(Numbered):
    kind: Literal["drop"] = "drop"
    cause: str


class Purge(OpenModel):
    """Drop every session of a workspace."""

    kind: Literal["purge"] = "purge"
    number: Count
    workspace: Id
    cause: str


Directive = Take | Begin | Apply | Drop | Purge


class Notice(OpenModel):
    """The body of a record on the ownership topic."""

    certificate: Token
    floor: Count = 0
    replica: KeyId
    directives: tuple[Annotated[Directive, Field(discriminator="kind")], ...] = ()
    lease: Token | None = None
    policy: Policy | None = None
    ended: ReplicaState | None = None
    refusal: Refusal | None = None
    """Why its join failed."""
