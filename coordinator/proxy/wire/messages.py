"""The messages, at version 1. A reader ignores a field that it does not know.

On a channel's first stream: `Challenge`, `Attach`, `Attached`, `Activate`, and then `Svid` from the
runtime and `Farewell` from the replica. To the credential service: one request, and one answer.
"""

from typing import Annotated, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter

from coordinator.proxy.refusals import Code

MAX_TOKEN_CHARS = 16 * 1024
DEFAULT_SECRET_HEADERS = ("Authorization", "X-Api-Key", "Api-Key")

Text = Annotated[str, Field(max_length=MAX_TOKEN_CHARS)]


class Message(BaseModel):
    model_config = ConfigDict(frozen=True, hide_input_in_errors=True)

    v: Literal[1] = 1

    def __repr_args__(self) -> tuple[()]:
        """Some hold secrets, so none shows its fields."""
        return ()


class Challenge(Message):
    kind: Literal["challenge"] = "challenge"
    challenge: Annotated[str, Field(pattern=r"^[0-9a-f]{32,64}$")]
    """Only hex, so that a runtime cannot have its owner sign the credential service's."""
    ping_s: Annotated[float, Field(ge=0.1, le=3600)]


class Attach(Message):
    kind: Literal["attach"] = "attach"
    grant: Text
    proof: Text


class Attached(Message):
    kind: Literal["attached"] = "attached"
    receipt: Text
    svid: Text | None = None


class Activate(Message):
    kind: Literal["activate"] = "activate"
    activation: Text


class Svid(Message):
    kind: Literal["svid"] = "svid"
    svid: Text | None


class Farewell(Message):
    kind: Literal["farewell"] = "farewell"
    cause: Text | None


class Declined(Message):
    kind: Literal["declined"] = "declined"
    code: Code = "credential_unavailable"
    detail: Text


class Owner(Message):
    workspace: Text
    sandbox: Text
    epoch: int
    proof: Text


class WantSecret(Message):
    kind: Literal["want_secret"] = "want_secret"
    owner: Owner
    key: Text
    destination: Text
    tls: bool
    path: Text
    svid: Text | None = None


class Released(Message):
    kind: Literal["released"] = "released"
    secret: Text
    life_s: float
    path: Text
    """The pattern of the paths at that destination for which it may be used again."""
    headers: tuple[Text, ...] = DEFAULT_SECRET_HEADERS
    """The headers in which it may be sent."""
    in_path: bool = False
    in_query: bool = False


class WantIntermediate(Message):
    kind: Literal["want_intermediate"] = "want_intermediate"
    owner: Owner
    key: Text
    """A public key in PEM."""
    host: Text | None = None
    """The host that it is needed for. Without one, it must cover all of the policy's hosts."""


class Certified(Message):
    kind: Literal["certified"] = "certified"
    certificate: str


Known = (Challenge | Attach | Attached | Activate | Svid | Farewell | Declined) | (
    WantSecret | Released | WantIntermediate | Certified
)
KNOWN: TypeAdapter[Known] = TypeAdapter(Annotated[Known, Field(discriminator="kind")])
M = TypeVar("M", bound=Message)

CREDENTIALS_CHALLENGE = "credentials"
"""It need not be fresh, as the proof counts only on a connection that is bound to the same key."""


def expect(kind: type[M], message: Message) -> M:
    if isinstance(message, kind):
        return message
    if isinstance(message, Declined):
        raise ConnectionError(f"the peer declined: {message.detail!r}")
    raise ConnectionError(f"the peer did not send {kind.__name__}")
