"""The claims of each JWT. Every kind has its own `typ` header and audience."""

from typing import Any, ClassVar, Literal, Self

from pydantic import ValidationError

from coordinator.protocol.codec import explain
from coordinator.protocol.values import (
    U64,
    Count,
    Digest,
    Generation,
    HeadFrame,
    Id,
    Incarnation,
    KeyId,
    Name,
    Nonce,
    OpenModel,
    PolicyRevision,
    RawKey,
)

_SESSION_FIELDS = ("cell", "workspace", "sandbox", "generation", "epoch", "replica")


class Claims(OpenModel):
    TYPE: ClassVar[str]

    v: Literal[1] = 1
    cell: Name

    @classmethod
    def from_json(cls, payload: bytes) -> Self:
        try:
            return cls.model_validate_json(payload)
        except ValidationError as error:
            raise ValueError(explain(error)) from None

    def to_json(self) -> bytes:
        return self.__pydantic_serializer__.to_json(self)


class Certificate(Claims):
    """A root key's statement that `key` may sign for the cell, or is another root."""

    TYPE = "coordinator-certificate+jwt"

    aud: Literal["coordinator:client"] = "coordinator:client"
    incarnation: Incarnation
    key: RawKey
    role: Literal["cell", "root"] = "cell"
    serial: Count = 0
    """Rises with each new cell key."""


class Bearer(Claims):
    """A token for the HTTP API, signed by an authority or an operator."""

    TYPE = "coordinator-bearer+jwt"

    aud: Literal["coordinator:api"] = "coordinator:api"
    exp: Count


class Lease(Claims):
    """The answer to a heartbeat: the replica may act on its sessions for `length_ms`."""

    TYPE = "coordinator-lease+jwt"

    aud: Literal["coordinator:replica"] = "coordinator:replica"
    replica: KeyId
    heartbeat: Count
    length_ms: Count
    """Counted from when the replica sent that heartbeat."""
    directive: Count
    """The lease is usable only once every directive up to this one is applied."""
    grace_ms: Count = 0
    """How much longer sessions that are already running may go on if no renewal comes."""
    receipts: Literal["required", "waived"] | None = None
    """What the replica's pool says about receipts."""
    heartbeat_ms: Count
    head: HeadFrame


class SessionClaims(Claims):
    workspace: Id
    sandbox: Id
    generation: Generation
    epoch: Count
    replica: KeyId

    def session(self) -> tuple[str, str, str, str, int, str]:
        return self.cell, self.workspace, self.sandbox, self.generation, self.epoch, self.replica

    def session_fields(self) -> dict[str, Any]:
        return dict(zip(_SESSION_FIELDS, self.session(), strict=True))


class Grant(SessionClaims):
    TYPE = "coordinator-grant+jwt"

    aud: Literal["coordinator:runtime"] = "coordinator:runtime"
    authority: Id
    namespace_uid: Id
    auth_epoch: U64
    policy_revision: PolicyRevision
    replica_key: RawKey
    exp: Count


class Proof(Claims):
    """Signed by the replica: it holds the key that the grant names."""

    TYPE = "coordinator-proof+jwt"

    aud: Literal["coordinator:runtime:proof"] = "coordinator:runtime:proof"
    workspace: Id
    sandbox: Id
    epoch: Count
    challenge: Id
    grant_digest: Digest


class Receipt(SessionClaims):
    """Signed by the runtime: it has shut out every older epoch."""

    TYPE = "coordinator-receipt+jwt"

    aud: Literal["coordinator:cell"] = "coordinator:cell"
    nonce: Nonce


class Activation(SessionClaims):
    TYPE = "coordinator-activation+jwt"

    aud: Literal["coordinator:runtime:activation"] = "coordinator:runtime:activation"
    nonce: Nonce


class Termination(Claims):
    """This generation has stopped for good. A generation never returns, so it does not expire."""

    TYPE = "coordinator-termination+jwt"

    aud: Literal["coordinator:runtime:termination"] = "coordinator:runtime:termination"
    workspace: Id
    sandbox: Id
    generation: Generation
    cause: Id
