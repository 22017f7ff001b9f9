"""The proxy's messages, at version 1. A reader ignores a field that it does not know.

A runtime and its replica share one channel. Its first stream carries the handshake:
`Challenge`, `Attach`, `Attached` and `ActivateFence`. Later the runtime may send `Svid` and
`Refusals`, and the replica `Binaries` and `Detach`. A runtime that confines its agent starts each
other stream with `Opened`, `Lookup` or `Starting`. A connection to the credential
service, which holds the secrets and the root CA, carries one request at a time. A connection into
a sandbox starts with `Connect` on each of its two hops, and carries its own bytes after
`Connected`.
"""

from typing import Annotated, Any, Literal, TypeVar, dataclass_transform

import msgspec
from msgspec import Meta

from coordinator.proxy.errors import Code

MAX_TOKEN_CHARS = 16 * 1024
MAX_PROGRAM_NAMES = 64
DEFAULT_SECRET_HEADERS = ("Authorization", "X-Api-Key", "Api-Key")
AWS_KEY = "AWS credentials"
"""The name of what an `aws` provider lends. No placeholder can spell it."""

Text = Annotated[str, Meta(max_length=MAX_TOKEN_CHARS)]
Sha256 = Annotated[str, Meta(pattern=r"\A[0-9a-f]{64}\Z")]


class _KeywordsOnly(msgspec.StructMeta):
    def __new__(cls, name: str, bases: Any, namespace: dict[str, Any], **options: Any) -> Any:
        return super().__new__(cls, name, bases, namespace, kw_only=True, **options)


@dataclass_transform(kw_only_default=True, frozen_default=True)
class ProxyMessage(msgspec.Struct, metaclass=_KeywordsOnly, frozen=True, tag_field="kind"):
    """Its fields are checked when it is received."""

    v: Literal[1] = 1

    def __repr__(self) -> str:
        """Hide every field, because some messages hold secrets."""
        return f"{type(self).__name__}()"


class Confinement(msgspec.Struct, frozen=True):
    """The sections of a policy that a runtime enforces. They are fixed once its agent starts."""

    read_only: tuple[str, ...] | None = None
    """None if the policy has no `filesystem_policy`."""
    read_write: tuple[str, ...] = ()
    include_workdir: bool = True
    compatibility: Literal["best_effort", "hard_requirement"] | None = None
    user: str | int | None = None
    group: str | int | None = None


class Program(msgspec.Struct, frozen=True):
    """What the kernel says of the process that opened a connection."""

    path: Text | None = None
    sha256: Sha256 | None = None
    names: Annotated[tuple[Text, ...], Meta(max_length=MAX_PROGRAM_NAMES)] = ()
    """The paths under which a policy may list it or one of its ancestors."""
    doubt: Text | None = None
    """Why it has no names."""
    hashes: Annotated[tuple[Sha256, ...], Meta(max_length=MAX_PROGRAM_NAMES)] = ()
    """The hash of the file at each of `names`."""


class OwnerProof(msgspec.Struct, frozen=True):
    workspace: Text
    sandbox: Text
    epoch: int
    proof: Text


class Challenge(ProxyMessage, tag="challenge"):
    challenge: Annotated[str, Meta(pattern=r"\A[0-9a-f]{32,64}\Z")]
    """Only hex, so that a runtime cannot send `CREDENTIALS_CHALLENGE` and fetch secrets with the
    proof that it gets back."""
    ping_s: Annotated[float, Meta(ge=0.1, le=3600)]


class Attach(ProxyMessage, tag="attach"):
    grant: Text
    proof: Text


class Terminate(ProxyMessage, tag="terminate"):
    """Sent in place of `Attach`, by any replica, with the cell's word that the run has ended."""

    termination: Text


class Enrol(ProxyMessage, tag="enrol"):
    """Sent in place of `Attach`, by a controller that has yet to learn the runtime's key."""


class PodToken(ProxyMessage, tag="pod_token"):
    token: Text


class Attached(ProxyMessage, tag="attached"):
    receipt: Text
    svid: Text | None = None
    confines: bool = False
    """The runtime runs the agent itself, and starts each of its streams with a message."""
    confinement: Confinement | None = None
    """What the agent was started under, once it has been."""
    wants_roots: bool = False
    """The owner is to send an `Environment` once it is active, and again now and then."""


class ActivateFence(ProxyMessage, tag="activate"):
    activation: Text


class Svid(ProxyMessage, tag="svid"):
    """The sandbox's renewed SPIFFE identity token (a JWT-SVID), for token exchanges."""

    svid: Text | None


class Refusals(ProxyMessage, tag="refusals"):
    """How many connections the runtime has answered with a 503, between two Unix times."""

    count: Annotated[int, Meta(ge=1, lt=2**31)]
    first_ms: Annotated[int, Meta(ge=0, lt=2**53)]
    last_ms: Annotated[int, Meta(ge=0, lt=2**53)]


class Binaries(ProxyMessage, tag="binaries"):
    """The exact paths that the policy lists. Only the runtime can resolve their symbolic links."""

    paths: tuple[str, ...]


class Opened(ProxyMessage, tag="opened"):
    """The agent's own bytes follow it."""

    program: Program
    pid: Annotated[int, Meta(ge=0, lt=2**31)]


class Lookup(ProxyMessage, tag="lookup"):
    """Ask whether the policy may allow a host. `Connected` says yes. Nothing is resolved."""

    host: Annotated[str, Meta(max_length=253)]
    is_guess: bool = False
    """It ends in a search domain, so a resolver may have made it up."""


class Starting(ProxyMessage, tag="starting"):
    """Ask the owner for an `Environment`."""


class EnvironmentRequest(ProxyMessage, tag="want_environment"):
    owner: OwnerProof


class Environment(ProxyMessage, tag="environment"):
    """What an agent starts with. The owner adds `confinement`."""

    roots: str
    keys: tuple[str, ...]
    """The names of the secrets for which it gets placeholders."""
    confinement: Confinement | None = None


class Connect(ProxyMessage, tag="connect"):
    workspace: Text
    sandbox: Text
    epoch: int
    service: Literal["port", "forward", "ssh"] = "port"
    """`port` is an exposed one, and `forward` may also be any on which the agent listens."""
    port: Annotated[int, Meta(ge=1, le=65_535)] = 22
    command: tuple[str, ...] = ()
    """If it is given, the SSH server runs this and nothing else."""
    name: Annotated[str, Meta(max_length=64)] = ""
    """The caller's random name for the connection."""
    received: Annotated[int, Meta(ge=0)] | None = None
    """To go on with a connection that lost its owner: how many bytes the caller has from it."""


class Connected(ProxyMessage, tag="connected"):
    delivered: Annotated[int, Meta(ge=0)] = 0
    """How many of the caller's bytes the port has been given already."""


class Detach(ProxyMessage, tag="farewell"):
    """The replica has stopped, and has done nothing with the streams that it did not accept."""

    cause: Text | None


class Declined(ProxyMessage, tag="declined"):
    code: Code = "credential_unavailable"
    detail: Text


class SecretRequest(ProxyMessage, tag="want_secret"):
    owner: OwnerProof
    key: Text
    """The secret's name, as in its placeholder."""
    destination: Text
    tls: bool
    path: Text
    svid: Text | None = None
    provider: Text | None = None
    """The only provider that may answer, if the policy names one."""


class SecretResponse(ProxyMessage, tag="released"):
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
    labels: dict[str, str] = msgspec.field(default_factory=dict)
    """The sandbox's labels on which the loan depends."""


class CallerRequest(ProxyMessage, tag="check_caller"):
    """Ask whether the holder of a key may connect into the sandbox. `Connected` says yes."""

    owner: OwnerProof
    key: Text


class IntermediateRequest(ProxyMessage, tag="want_intermediate"):
    """Ask for an intermediate CA certificate, with which to intercept the sandbox's TLS."""

    owner: OwnerProof
    key: Text
    """A public key in PEM."""
    host: Text | None = None
    """The host that it is needed for. Without one, it must cover all of the policy's hosts."""


class IntermediateResponse(ProxyMessage, tag="certified"):
    certificate: str


ServiceRequest = SecretRequest | IntermediateRequest | CallerRequest | EnvironmentRequest
AnyMessage = (
    (Challenge | Attach | Attached | ActivateFence | Svid | Refusals | Detach | Declined)
    | (Enrol | PodToken | Terminate)
    | (Binaries | Opened | Lookup | Starting | Environment | Connect | Connected)
    | (ServiceRequest | SecretResponse | IntermediateResponse)
)
KNOWN: msgspec.json.Decoder[AnyMessage] = msgspec.json.Decoder(AnyMessage)
M = TypeVar("M", bound=ProxyMessage)

CREDENTIALS_CHALLENGE = "credentials"
"""A fixed challenge is safe: the proof counts only on a connection authenticated by its key."""


def expect(kind: type[M], message: ProxyMessage) -> M:
    if isinstance(message, kind):
        return message
    if isinstance(message, Declined):
        raise ConnectionError(f"the peer declined: {message.detail!r}")
    raise ConnectionError(f"the peer did not send {kind.__name__}")
