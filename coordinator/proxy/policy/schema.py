"""The schema of a policy file, and which of its fields this proxy cannot enforce."""

from collections.abc import Iterator
from http import HTTPMethod
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from coordinator.proxy.file_models import (
    Entries,
    FileModel,
    HostPattern,
    Items,
    Pattern,
    Port,
    Version,
)
from coordinator.proxy.policy import patterns
from coordinator.proxy.policy.hosts import as_network

MAX_LISTED = 1024
MAX_WILDCARDS = 20_000
MAX_NAME_CHARS = 256
RUNTIME_SECTIONS = ("filesystem_policy", "landlock", "process")
METHODS = frozenset(map(str, HTTPMethod)) - {"CONNECT"} | {
    *("ACL", "BASELINE-CONTROL", "BIND", "CHECKIN", "CHECKOUT", "COPY", "LABEL", "LINK", "LOCK"),
    *("MERGE", "MKACTIVITY", "MKCALENDAR", "MKCOL", "MKREDIRECTREF", "MKWORKSPACE", "MOVE"),
    *("ORDERPATCH", "PROPFIND", "PROPPATCH", "QUERY", "REBIND", "REPORT", "SEARCH", "UNBIND"),
    *("UNCHECKOUT", "UNLINK", "UNLOCK", "UPDATE", "UPDATEREDIRECTREF", "VERSION-CONTROL"),
    *("PURGE", "BAN", "LIST"),
}
"""The registered methods that a request can have, and those of Varnish and Vault."""

FieldPath = tuple[str, ...]
_OF_OTHER_PROTOCOLS = ("rules", "deny_rules")
_UNSUPPORTED = (
    *("credential_binding", "request_body_credential_rewrite", "websocket_credential_rewrite"),
    *("allow_uninspected_credentials", "credential_signing", "signing_service", "signing_region"),
    *("persisted_queries", "graphql_persisted_queries", "graphql_max_body_bytes"),
    *("mcp", "json_rpc"),
)


def _check_absolute(pattern: str) -> str:
    if not pattern.startswith("/") and pattern != "**":
        raise ValueError("must start with /")
    return pattern


def _method(text: str) -> str:
    if text != "*" and text.upper() not in METHODS:
        raise ValueError("must be one HTTP method, such as GET; write '*' for any method")
    return text.upper()


PathPattern = Annotated[Pattern, AfterValidator(patterns.check_path)]
Cidr = Annotated[str, AfterValidator(lambda text: str(as_network(text, strict=False)))]


class AnyOf(FileModel):
    any: Annotated[
        Items[Annotated[Pattern, AfterValidator(patterns.check_query_value)]],
        Field(min_length=1, max_length=MAX_LISTED),
    ]


class Matcher(FileModel):
    method: Annotated[str, AfterValidator(_method)]
    path: Annotated[Pattern, AfterValidator(_check_absolute), AfterValidator(patterns.check_path)]
    query: Entries[
        Annotated[str, AfterValidator(patterns.check_query_name)],
        Annotated[AnyOf, BeforeValidator(lambda v: {"any": [v]} if isinstance(v, str) else v)],
    ] = Field(default_factory=dict)


class Allow(FileModel):
    allow: Matcher


class Endpoint(FileModel):
    host: HostPattern | None = None
    port: Port | None = None
    ports: Items[Port] = ()
    protocol: Literal["tcp", "rest", "websocket", "graphql", "mcp", "json-rpc", "sql"] | None = None
    tls: Literal["skip", "terminate", "passthrough"] | None = None
    enforcement: Literal["audit", "enforce"] = "enforce"
    access: Literal["read-only", "read-write", "full"] | None = None
    rules: Items[Allow] = ()
    deny_rules: Items[Matcher] = ()
    path: PathPattern = ""
    allowed_ips: Items[Cidr] = ()
    allow_encoded_slash: bool = False
    unsupported: tuple[str, ...] = ()
    """The names of OpenShell's other fields that were given. It is not a field of the file."""

    @model_validator(mode="before")
    @classmethod
    def _collect_unsupported(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        if "unsupported" in given:
            raise ValueError("unsupported: unknown key")
        foreign = given.get("protocol") not in (None, "tcp", "rest")
        dropped = (*_UNSUPPORTED, *(_OF_OTHER_PROTOCOLS if foreign else ()))
        used = [name for name in _UNSUPPORTED if given.get(name) not in (None, "false")]
        return {**{k: v for k, v in given.items() if k not in dropped}, "unsupported": used}

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.host is None and not self.allowed_ips:
            raise ValueError("host: is required")
        if (self.port is None) == (not self.ports):
            raise ValueError("port: give either port or ports")
        if self.protocol == "rest" and (self.access is None) == (not self.rules):
            raise ValueError("access: a rest endpoint needs either access or rules")
        if self.path and not self.path.startswith(("/", "*")):
            raise ValueError("path: must start with /")
        self._check_that_rules_can_match()
        return self

    def _check_that_rules_can_match(self) -> None:
        scope = patterns.literal_prefix(self.path)
        for field, rule in self.matchers():
            own = patterns.literal_prefix(rule.path) if scope else ""
            if not (own.startswith(scope) or scope.startswith(own)):
                raise ValueError(f"{field}: {rule.path} is outside the endpoint's path")
            if field == "rules" and "%2f" in rule.path.lower() and not self.allow_encoded_slash:
                raise ValueError(f"{field}: {rule.path} has %2F, which needs allow_encoded_slash")

    def matchers(self) -> Iterator[tuple[str, Matcher]]:
        yield from (("rules", rule.allow) for rule in self.rules)
        yield from (("deny_rules", rule) for rule in self.deny_rules)

    def pattern_texts(self) -> Iterator[str]:
        yield from (self.host or "", self.path)
        for _, rule in self.matchers():
            yield rule.path
            yield from (text for values in rule.query.values() for text in values.any)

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


class NetworkPolicy(FileModel):
    name: str | None = None
    endpoints: Items[Endpoint] = ()
    binaries: tuple[Any, ...] = ()


class PolicyFile(FileModel):
    version: Version
    network_policies: Entries[Annotated[str, Field(max_length=MAX_NAME_CHARS)], NetworkPolicy] = (
        Field(default_factory=dict)
    )
    network_middlewares: dict[str, Any] = Field(default_factory=dict)
    filesystem_policy: Any = None
    landlock: Any = None
    process: Any = None

    @model_validator(mode="after")
    def _limit_wildcards(self) -> Self:
        """Bound the compiled policy, in which each wildcard is an object."""
        text = "".join(text for _, each in self.endpoints() for text in each.pattern_texts())
        if sum(map(text.replace("**", "*").count, "*?[")) > MAX_WILDCARDS:
            raise ValueError(f"network_policies: its patterns have over {MAX_WILDCARDS} wildcards")
        return self

    def endpoints(self) -> Iterator[tuple[FieldPath, Endpoint]]:
        for key, entry in self.network_policies.items():
            for number, endpoint in enumerate(entry.endpoints):
                yield ("network_policies", key, "endpoints", str(number)), endpoint

    def unenforceable(self, ignore_binaries: bool) -> Iterator[tuple[FieldPath, str]]:
        for key in self.network_middlewares:
            yield ("network_middlewares", key), "middleware is not run"
        for key, entry in self.network_policies.items():
            if entry.binaries and not ignore_binaries:
                why = "the proxy cannot tell which program connects; --ignore-binaries allows all"
                yield ("network_policies", key, "binaries"), why
        for where, endpoint in self.endpoints():
            for name, why in endpoint.unenforceable():
                yield (*where, name), why
