"""`credentials.yaml`: which sandbox may have which secret, and where it may be sent."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Literal, Self
from urllib.parse import quote

from pydantic import AfterValidator, Field, model_validator

from coordinator.documents import matching
from coordinator.proxy.errors import ProxyError
from coordinator.proxy.file_models import (
    Entries,
    FileModel,
    HostPattern,
    Items,
    Pattern,
    Port,
    ServiceUrl,
    Version,
    read_file,
)
from coordinator.proxy.policy.globs import StepBudget
from coordinator.proxy.policy.hosts import Destination, host_glob
from coordinator.proxy.policy.patterns import check_path, scope_of
from coordinator.proxy.policy.targets import Target
from coordinator.proxy.wire.messages import AWS_KEY, DEFAULT_SECRET_HEADERS

MAX_VALUES = 100_000
MAX_CHARS = 2 * 1024 * 1024
MAX_HEADERS = 32


def fill(template: str, workspace: str, sandbox: str) -> str:
    """Substitute the ids, escaped so that each is one path segment and no two collide."""

    def escaped(name: str) -> str:
        return quote(name, safe="") if name.strip(".") else "%2E" * len(name)

    with_workspace = template.replace("{workspace}", escaped(workspace))
    return with_workspace.replace("{sandbox}", escaped(sandbox))


def _check_id_template(template: str) -> str:
    if not template.startswith("spiffe://") or not {"{workspace}", "{sandbox}"} <= {
        *template.split("/")
    }:
        raise ValueError("must be a SPIFFE id with {workspace} and {sandbox} as whole segments")
    return template


class ProviderEndpoint(FileModel):
    """A destination to which a provider's secret may be sent."""

    host: HostPattern
    port: Port = 443
    path: Annotated[
        Pattern, matching(r"(/.*)?", "a path that starts with /"), AfterValidator(check_path)
    ] = ""
    plaintext: bool = False

    def covers(self, destination: Destination, tls: bool, target: Target) -> bool:
        budget = StepBudget()
        return (
            (tls or self.plaintext)
            and destination.port == self.port
            and host_glob(self.host).matches(destination.host, budget)
            and scope_of(self.path).contains(target, budget)
        )


class PlaceholderIn(FileModel):
    """The parts of a request in which a provider's placeholder is allowed."""

    headers: Annotated[
        Items[Annotated[str, matching(r"[A-Za-z0-9_.-]{1,128}", "one header's name")]],
        Field(max_length=MAX_HEADERS),
    ] = DEFAULT_SECRET_HEADERS
    path: bool = False
    query: bool = False
    body: bool = False
    """Request bodies and WebSocket messages, on endpoints whose policy has them rewritten."""


class OAuthClient(FileModel):
    """How the service identifies itself to the token endpoint, by RFC 6749, section 2.3.1."""

    id: str
    secret_file: str | None = None
    method: Literal["client_secret_basic", "client_secret_post"] = "client_secret_basic"


class TokenExchange(FileModel):
    url: ServiceUrl
    audience: str | None = None
    scope: str | None = None
    subject_issuer: str | None = None
    client: OAuthClient | None = None
    roots: str | None = None


class Provider(FileModel):
    workspace: str
    sandboxes: Annotated[Items[Pattern], Field(min_length=1)] = ()
    labels: Entries[Pattern, Pattern] = Field(default_factory=dict)
    key: Annotated[str, matching(r"[A-Za-z_][A-Za-z0-9_]{0,127}", "a name such as API_TOKEN")] = (
        AWS_KEY
    )
    endpoints: Annotated[Items[ProviderEndpoint], Field(min_length=1)]
    placeholder_in: PlaceholderIn = PlaceholderIn()
    file: str | None = None
    exchange: TokenExchange | None = None
    aws: str | None = None
    """A file of AWS credentials. They sign requests, and have no placeholder."""

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if [self.file, self.exchange, self.aws].count(None) != 2:
            raise ValueError("file: give one of file, exchange and aws")
        if (self.key == AWS_KEY) != (self.aws is not None):
            raise ValueError("key: is needed with file or exchange, and has no use with aws")
        if not (self.sandboxes or self.labels):
            raise ValueError("sandboxes: give this, or labels, or both")
        return self

    def serves(self, workspace: str, sandbox: str, labels: Mapping[str, str]) -> bool:
        named = any(fnmatchcase(sandbox, pattern) for pattern in self.sandboxes or ["*"])
        labelled = self.labels.items() <= labels.items()
        return workspace == self.workspace and named and labelled


class Spiffe(FileModel):
    trust_bundle: str
    id: Annotated[str, AfterValidator(_check_id_template)]
    audience: str


class Providers(FileModel):
    version: Version
    life_seconds: Annotated[float, Field(ge=1, le=3600)] = 60
    spiffe: Spiffe | None = None
    providers: Entries[str, Provider] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _can_check_svids(self) -> Self:
        if self.spiffe is None and any(each.exchange for each in self.providers.values()):
            raise ValueError("spiffe: is needed for a token exchange")
        return self

    @classmethod
    def read(cls, path: Path) -> "Providers":
        return read_file(path, cls, "the providers", most_values=MAX_VALUES, most_chars=MAX_CHARS)

    def choose(
        self,
        workspace: str,
        sandbox: str,
        key: str,
        destination: Destination,
        tls: bool,
        target: Target,
        labels: Mapping[str, str] | None = None,
        only: str | None = None,
    ) -> tuple[str, ProviderEndpoint]:
        """Return the name and endpoint of the one provider that matches, or raise `ProxyError`."""
        candidates = {
            name: provider
            for name, provider in self.providers.items()
            if provider.key == key and provider.serves(workspace, sandbox, labels or {})
            if only in (None, name)
        }
        if not candidates:
            which = "provider" if only is None else f"provider named {only}"
            raise ProxyError("credential_unavailable", f"this sandbox has no {which} of {key}")
        bound = {
            name: binding
            for name, provider in candidates.items()
            for binding in provider.endpoints
            if binding.covers(destination, tls, target)
        }
        if not bound:
            how = "" if tls else " without TLS"
            why = f"{key} is not bound to {destination}{target.path}{how}"
            raise ProxyError("credential_endpoint_mismatch", why)
        if len(bound) > 1:
            why = f"several providers give {key} for this request"
            raise ProxyError("credential_unavailable", why)
        return bound.popitem()
