"""The policy file, and what in it this proxy cannot enforce."""

from collections.abc import Iterator
from ipaddress import ip_network
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from coordinator.documents import matching
from coordinator.proxy.shapes import HostPattern, Pattern, Port, Shape, Version

MAX_LISTED = 1024
RUNTIME_SECTIONS = ("filesystem_policy", "landlock", "process")

Where = tuple[str, ...]
_OF_OTHER_PROTOCOLS = ("rules", "deny_rules")
_UNSUPPORTED = (
    *("credential_binding", "request_body_credential_rewrite", "websocket_credential_rewrite"),
    *("allow_uninspected_credentials", "credential_signing", "signing_service", "signing_region"),
    *(
        "persisted_queries",
        "graphql_persisted_queries",
        "graphql_max_body_bytes",
        "mcp",
        "json_rpc",
    ),
)


def _from_the_root(pattern: str) -> str:
    if not pattern.startswith("/") and pattern != "**":
        raise ValueError("must start with /")
    return pattern


PathPattern = Annotated[Pattern, AfterValidator(_from_the_root)]
Cidr = Annotated[str, AfterValidator(lambda text: str(ip_network(text, strict=False)))]


class AnyOf(Shape):
    any: Annotated[tuple[Pattern, ...], Field(min_length=1, max_length=MAX_LISTED)]


class Matcher(Shape):
    method: Annotated[str, matching(r"\*|[A-Za-z][A-Za-z_-]{0,31}", "one HTTP method, or *")]
    path: PathPattern
    query: dict[
        str, Annotated[AnyOf, BeforeValidator(lambda v: {"any": [v]} if isinstance(v, str) else v)]
    ] = Field(default_factory=dict)


class Allow(Shape):
    allow: Matcher


class Endpoint(Shape):
    host: HostPattern | None = None
    port: Port | None = None
    ports: tuple[Port, ...] = ()
    protocol: Literal["tcp", "rest", "websocket", "graphql", "mcp", "json-rpc", "sql"] | None = None
    tls: Literal["skip", "terminate", "passthrough"] | None = None
    enforcement: Literal["audit", "enforce"] = "audit"
    access: Literal["read-only", "read-write", "full"] | None = None
    rules: tuple[Allow, ...] = ()
    deny_rules: tuple[Matcher, ...] = ()
    path: Pattern = ""
    allowed_ips: tuple[Cidr, ...] = ()
    allow_encoded_slash: bool = False
    unsupported: tuple[str, ...] = ()
    """The names of OpenShell's other fields that were given. It is not a field of the file."""

    @model_validator(mode="before")
    @classmethod
    def _set_aside_what_is_unsupported(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        if "unsupported" in given:
            raise ValueError("unsupported: unknown key")
        foreign = given.get("protocol") not in (None, "tcp", "rest")
        dropped = (*_UNSUPPORTED, *(_OF_OTHER_PROTOCOLS if foreign else ()))
        used = [name for name in _UNSUPPORTED if given.get(name) not in (None, "false")]
        return {**{k: v for k, v in given.items() if k not in dropped}, "unsupported": used}

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if self.host is None and not self.allowed_ips:
            raise ValueError("host: is required")
        if (self.port is None) == (not self.ports):
            raise ValueError("port: give either port or ports")
        if self.protocol == "rest" and (self.access is None) == (not self.rules):
            raise ValueError("access: a rest endpoint needs either access or rules")
        if self.path and not self.path.startswith(("/", "*")):
            raise ValueError("path: must start with /")
        return self

    def unenforceable(self) -> Iterator[tuple[str, str]]:
        for name in self.unsupported:
            yield name, "is not supported"
        if self.host is None:
            yield "host", "is needed here, to constrain the certificates"
        if self.protocol not in (None, "tcp", "rest"):
            yield "protocol", f"{self.protocol} is not inspected; only rest is"
        elif self.protocol != "rest":
            for name in ("access", "rules", "deny_rules", "path"):
                if getattr(self, name):
                    yield name, "would have no effect without `protocol: rest`"
        elif self.tls == "skip":
            yield "tls", "requests cannot be inspected when TLS is skipped"


class Entry(Shape):
    name: str | None = None
    endpoints: Annotated[tuple[Endpoint, ...], Field(max_length=MAX_LISTED)] = ()
    binaries: tuple[Any, ...] = ()


class PolicyFile(Shape):
    version: Version
    network_policies: dict[str, Entry] = Field(default_factory=dict)
    network_middlewares: dict[str, Any] = Field(default_factory=dict)
    filesystem_policy: Any = None
    landlock: Any = None
    process: Any = None

    def endpoints(self) -> Iterator[tuple[Where, Endpoint]]:
        for key, entry in self.network_policies.items():
            for number, endpoint in enumerate(entry.endpoints):
                yield ("network_policies", key, "endpoints", str(number)), endpoint

    def unenforceable(self, ignore_binaries: bool) -> Iterator[tuple[Where, str]]:
        for key in self.network_middlewares:
            yield ("network_middlewares", key), "middleware is not run"
        for key, entry in self.network_policies.items():
            if entry.binaries and not ignore_binaries:
                why = "the proxy cannot tell which program connects; --ignore-binaries allows all"
                yield ("network_policies", key, "binaries"), why
        for where, endpoint in self.endpoints():
            for name, why in endpoint.unenforceable():
                yield (*where, name), why
