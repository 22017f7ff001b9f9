"""The claims that a runtime reads and writes, as msgspec structs.

Every sandbox has a runtime, and pydantic would add a third to its memory. `claims` defines each
token in full, and a test holds these against it. Bytes stay in their base64url form.
"""

from base64 import urlsafe_b64decode, urlsafe_b64encode
from typing import Annotated, ClassVar, Literal, Self

import msgspec

from coordinator.protocol.keys import PublicKey

Count = Annotated[int, msgspec.Meta(ge=0, lt=2**53)]
Decimal = Annotated[str, msgspec.Meta(pattern=r"\A[0-9]{1,20}\Z")]
EncodedKey = Annotated[str, msgspec.Meta(pattern=r"\A[A-Za-z0-9_+/-]{43}=?\Z")]
Text = Annotated[str, msgspec.Meta(min_length=1, max_length=256)]


def encoded(data: bytes) -> str:
    return urlsafe_b64encode(data).decode()


def public_key(text: str) -> PublicKey:
    return PublicKey(urlsafe_b64decode(text + "="))


def holds(text: str, data: bytes) -> bool:
    """Return whether `text` is `data` in either base64 alphabet, with or without padding."""
    return text.translate({ord("+"): "-", ord("/"): "_"}).rstrip("=") == encoded(data).rstrip("=")


class _Claims(msgspec.Struct, frozen=True, kw_only=True):
    TYPE: ClassVar[str]

    v: Literal[1] = 1
    cell: Text

    @classmethod
    def from_json(cls, payload: bytes) -> Self:
        try:
            # msgspec does not check the encoding of the claims that it skips.
            return msgspec.json.decode(payload.decode(), type=cls)
        except RecursionError:
            raise ValueError("it is nested too deeply") from None

    def to_json(self) -> bytes:
        return msgspec.json.encode(self)


class Certificate(_Claims, frozen=True, kw_only=True):
    TYPE = "coordinator-certificate+jwt"

    aud: Literal["coordinator:client"] = "coordinator:client"
    incarnation: Count
    key: EncodedKey
    role: Literal["cell", "root"] = "cell"
    serial: Count = 0


class SessionClaims(_Claims, frozen=True, kw_only=True):
    workspace: Text
    sandbox: Text
    generation: Text
    epoch: Count
    replica: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{32}\Z")]

    def session(self) -> tuple[str, str, str, str, int, str]:
        return self.cell, self.workspace, self.sandbox, self.generation, self.epoch, self.replica


class Grant(SessionClaims, frozen=True, kw_only=True):
    TYPE = "coordinator-grant+jwt"

    aud: Literal["coordinator:runtime"] = "coordinator:runtime"
    auth_epoch: Decimal | Annotated[int, msgspec.Meta(ge=0)]
    policy_revision: Count
    replica_key: EncodedKey
    exp: Count


class Proof(_Claims, frozen=True, kw_only=True):
    TYPE = "coordinator-proof+jwt"

    aud: Literal["coordinator:runtime:proof"] = "coordinator:runtime:proof"
    workspace: Text
    sandbox: Text
    epoch: Count
    challenge: Text
    grant_digest: Text


class Receipt(SessionClaims, frozen=True, kw_only=True):
    TYPE = "coordinator-receipt+jwt"

    aud: Literal["coordinator:cell"] = "coordinator:cell"
    nonce: Text


class Activation(SessionClaims, frozen=True, kw_only=True):
    TYPE = "coordinator-activation+jwt"

    aud: Literal["coordinator:runtime:activation"] = "coordinator:runtime:activation"
    nonce: Text


class Termination(_Claims, frozen=True, kw_only=True):
    TYPE = "coordinator-termination+jwt"

    aud: Literal["coordinator:runtime:termination"] = "coordinator:runtime:termination"
    workspace: Text
    sandbox: Text
    generation: Text
    cause: Text
