"""The proxy's messages, at version 1. A reader ignores a field that it does not know.

A runtime and its replica share one channel. Its first stream carries the handshake:
`Challenge`, `Attach`, `Attached` and `ActivateFence`. Later the runtime may send `Svid` and
`Refusals`, and the replica `Detach`. A connection to the credential service, which holds the
secrets and the root CA, carries one request at a time. A connection into a sandbox starts
with `Connect` on each of its two hops, and carries the port's own bytes after `Connected`.
"""

from typing import Annotated, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter

from coordinator.proxy.errors import Code

MAX_TOKEN_CHARS = 16 * 1024
DEFAULT_SECRET_HEADERS = ("Authorization", "X-Api-Key", "Api-Key")
AWS_KEY = "AWS credentials"
"""The name of what an `aws` provider lends. No placeholder can spell it."""

Text = Annotated[str, Field(max_length=MAX_TOKEN_CHARS)]


class ProxyMessage(BaseModel):
    model_config = ConfigDict(frozen=True, hide_input_in_errors=True)

    v: Literal[1] = 1

    def __repr_args__(self) -> tuple[()]:
        """Hide every field from `repr`, because some messages hold secrets."""
        return ()


class Challenge(ProxyMessage):
    kind: Literal["challenge"] = "challenge"
    challenge: Annotated[str, Field(pattern=r"^[0-9a-f]{32,64}$")]
    """Only hex, so that a runtime cannot send `CREDENTIALS_CHALLENGE` and fetch secrets with the
    proof that it gets back."""
    ping_s: Annotated[float, Field(ge=0.1, le=3600)]


class Attach(ProxyMessage):
    kind: Literal["attach"] = "attach"
    grant: Text
    proof: Text


class Attached(ProxyMessage):
    kind: Literal["attached"] = "attached"
    receipt: Text
    svid: Text | None = None


class ActivateFence(ProxyMessage):
    kind: Literal["activate"] = "activate"
    activation: Text


class Svid(ProxyMessage):
    """The sandbox's renewed SPIFFE identity token (a JWT-SVID), for token exchanges."""

    kind: Literal["svid"] = "svid"
    svid: Text | None


class Refusals(ProxyMessage):
    """How many connections the runtime has answered with a 503, between two Unix times."""

    kind: Literal["refusals"] = "refusals"
    count: Annotated[int, Field(ge=1, lt=2**31)]
    first_ms: Annotated[int, Field(ge=0, lt=2**53)]
    last_ms: Annotated[int, Field(ge=0, lt=2**53)]


class Connect(ProxyMessage):
    kind: Literal["connect"] = "connect"
    workspace: Text
    sandbox: Text
    epoch: int
    port: Annotated[int, Field(ge=1, le=65_535)]
    name: Annotated[str, Field(max_length=64)] = ""
    """The caller's random name for the connection."""
    received: Annotated[int, Field(ge=0)] | None = None
    """To go on with a connection that lost its owner: how many bytes the caller has from it."""


class Connected(ProxyMessage):
    kind: Literal["connected"] = "connected"
    delivered: Annotated[int, Field(ge=0)] = 0
    """How many of the caller's bytes the port has been given already."""


class Detach(ProxyMessage):
    """The replica has stopped, and has done nothing with the streams that it did not accept."""

    kind: Literal["farewell"] = "farewell"
    cause: Text | None


class Declined(ProxyMessage):
    kind: Literal["declined"] = "declined"
    code: Code = "credential_unavailable"
    detail: Text


class OwnerProof(ProxyMessage):
    workspace: Text
    sandbox: Text
    epoch: int
    proof: Text


class SecretRequest(ProxyMessage):
    kind: Literal["want_secret"] = "want_secret"
    owner: OwnerProof
    key: Text
    """The secret's name, as in its placeholder."""
    destination: Text
    tls: bool
    path: Text
    svid: Text | None = None
    provider: Text | None = None
    """The only provider that may answer, if the policy names one."""


class SecretResponse(ProxyMessage):
    kind: Literal["released"] = "released"
    secret: Text
    life_s: float
    path: Text
    """The secret may be used again for paths that match this pattern, at the same destination."""
    headers: tuple[Text, ...] = DEFAULT_SECRET_HEADERS
    """The headers in which it may be sent."""
    in_path: bool = False
    in_query: bool = False
    in_body: bool = False
    provider: Text | None = None
    labels: dict[str, str] = Field(default_factory=dict)
    """The sandbox's labels on which the loan depends."""


class CallerRequest(ProxyMessage):
    """Ask whether the holder of a key may connect into the sandbox. `Connected` says yes."""

    kind: Literal["check_caller"] = "check_caller"
    owner: OwnerProof
    key: Text


class IntermediateRequest(ProxyMessage):
    """Ask for an intermediate CA certificate, with which to intercept the sandbox's TLS."""

    kind: Literal["want_intermediate"] = "want_intermediate"
    owner: OwnerProof
    key: Text
    """A public key in PEM."""
    host: Text | None = None
    """The host that it is needed for. Without one, it must cover all of the policy's hosts."""


class IntermediateResponse(ProxyMessage):
    kind: Literal["certified"] = "certified"
    certificate: str


ServiceRequest = SecretRequest | IntermediateRequest | CallerRequest
AnyMessage = (
    (Challenge | Attach | Attached | ActivateFence | Svid | Refusals | Detach | Declined)
    | (Connect | Connected)
    | (ServiceRequest | SecretResponse | IntermediateResponse)
)
KNOWN: TypeAdapter[AnyMessage] = TypeAdapter(Annotated[AnyMessage, Field(discriminator="kind")])
M = TypeVar("M", bound=ProxyMessage)

CREDENTIALS_CHALLENGE = "credentials"
"""A fixed challenge is safe: the proof counts only on a connection authenticated by its key."""


def expect(kind: type[M], message: ProxyMessage) -> M:
    if isinstance(message, kind):
        return message
    if isinstance(message, Declined):
        raise ConnectionError(f"the peer declined: {message.detail!r}")
    raise ConnectionError(f"the peer did not send {kind.__name__}")
