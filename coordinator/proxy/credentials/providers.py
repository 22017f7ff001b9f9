"""`credentials.yaml`: which sandbox may have which secret, and where it may be sent."""

from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Self
from urllib.parse import quote

from pydantic import AfterValidator, Field, model_validator

from coordinator.documents import matching
from coordinator.proxy.policy.hosts import Destination, as_ip, host_glob
from coordinator.proxy.policy.targets import Target, in_scope, split_url
from coordinator.proxy.refusals import Refusal
from coordinator.proxy.shapes import HostPattern, Pattern, Port, Shape, Version, read_file


def fill(template: str, workspace: str, sandbox: str) -> str:
    """Each id becomes one inert segment, and no two ids become the same."""

    def inert(name: str) -> str:
        return quote(name, safe="") if name.strip(".") else "%2E" * len(name)

    return template.replace("{workspace}", inert(workspace)).replace("{sandbox}", inert(sandbox))


def _private_url(url: str) -> str:
    scheme, (host, _), _ = split_url(url)
    if scheme != "https" and not ((address := as_ip(host)) and address.is_loopback):
        raise ValueError("must be https, unless it is on loopback")
    return url


def _one_id_each(template: str) -> str:
    if not template.startswith("spiffe://") or not {"{workspace}", "{sandbox}"} <= {
        *template.split("/")
    }:
        raise ValueError("must be a SPIFFE id with {workspace} and {sandbox} as whole segments")
    return template


class Binding(Shape):
    host: HostPattern
    port: Port = 443
    path: Annotated[Pattern, matching(r"(/.*)?", "a path that starts with /")] = ""
    plaintext: bool = False

    def covers(self, destination: Destination, tls: bool, target: Target) -> bool:
        there = host_glob(self.host).matches(destination.host.split("."))
        safe = tls or self.plaintext
        return there and safe and destination.port == self.port and in_scope(self.path, target)


class Exchange(Shape):
    url: Annotated[str, AfterValidator(_private_url)]
    audience: str | None = None
    scope: str | None = None
    roots: str | None = None


class Provider(Shape):
    workspace: str
    sandboxes: Annotated[tuple[Pattern, ...], Field(min_length=1)]
    key: Annotated[str, matching(r"[A-Za-z_][A-Za-z0-9_]{0,127}", "a name such as API_TOKEN")]
    endpoints: Annotated[tuple[Binding, ...], Field(min_length=1)]
    file: str | None = None
    exchange: Exchange | None = None

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if (self.file is None) == (self.exchange is None):
            raise ValueError("file: give either file or exchange")
        return self


class Spiffe(Shape):
    trust_bundle: str
    id: Annotated[str, AfterValidator(_one_id_each)]
    audience: str


class Providers(Shape):
    version: Version
    life_seconds: Annotated[float, Field(ge=1, le=3600)] = 60
    spiffe: Spiffe | None = None
    providers: dict[str, Provider] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _can_check_svids(self) -> Self:
        if self.spiffe is None and any(each.exchange for each in self.providers.values()):
            raise ValueError("spiffe: is needed for a token exchange")
        return self

    @classmethod
    def read(cls, path: Path) -> "Providers":
        return read_file(path, cls, "the providers")

    def choose(
        self,
        workspace: str,
        sandbox: str,
        key: str,
        destination: Destination,
        tls: bool,
        target: Target,
    ) -> tuple[str, Binding]:
        """The provider's name, and its binding. Raises `Refusal`."""
        its_own = {
            name: provider
            for name, provider in self.providers.items()
            if (provider.workspace, provider.key) == (workspace, key)
            and any(fnmatchcase(sandbox, pattern) for pattern in provider.sandboxes)
        }
        if not its_own:
            raise Refusal("credential_unavailable", f"this sandbox has no provider of {key}")
        bound = {
            name: binding
            for name, provider in its_own.items()
            for binding in provider.endpoints
            if binding.covers(destination, tls, target)
        }
        if not bound:
            how = "" if tls else " without TLS"
            why = f"{key} is not bound to {destination}{target.path}{how}"
            raise Refusal("credential_endpoint_mismatch", why)
        if len(bound) > 1:
            raise Refusal(
                "credential_unavailable", f"several providers give {key} for this request"
            )
        return bound.popitem()
