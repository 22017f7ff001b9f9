"""The schema of a policy file, and which of its fields this proxy cannot enforce."""

from collections.abc import Collection, Iterator
from fnmatch import fnmatchcase
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, ValidationInfo, field_validator, model_validator

from coordinator.documents import matching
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
from coordinator.proxy.policy.matchers import (
    RULE_LISTS,
    TOOL_CALL,
    Allow,
    CallMatcher,
    Matcher,
    McpMatcher,
    OperationType,
    has_wildcard,
)

MAX_WILDCARDS = 20_000
MAX_NAME_CHARS = 256
MAX_MIDDLEWARES = 10
MAX_HOST_PATTERNS = 32
INSPECTED_BYTES = 64 * 1024
MAX_INSPECTED_BYTES = 1024 * 1024
RUNTIME_SECTIONS = ("filesystem_policy", "landlock", "process")
REDACTOR = "openshell/regex"
MCP_VERSIONS = ("2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25", "2026-07-28")

FieldPath = tuple[str, ...]
PathPattern = Annotated[Pattern, AfterValidator(patterns.check_path)]
Cidr = Annotated[str, AfterValidator(lambda text: str(as_network(text, strict=False)))]
Name = Annotated[str, Field(max_length=MAX_NAME_CHARS)]
AwsName = Annotated[str, matching(r"[a-z0-9.-]{1,64}", "a name such as s3 or us-east-1")]
BodyBytes = Annotated[int, Field(ge=1, le=MAX_INSPECTED_BYTES)]
HostPatterns = Annotated[Items[HostPattern], Field(max_length=MAX_HOST_PATTERNS)]

_WITH_BODIES = ("rest", "graphql", "mcp", "json-rpc")
_WITH_GRAPHQL = ("graphql", "websocket")
_PROTOCOLS_OF: dict[str, Collection[str]] = {
    "access": ("rest", *_WITH_GRAPHQL),
    **dict.fromkeys(("rules", "deny_rules", "path"), RULE_LISTS),
    "request_body_credential_rewrite": _WITH_BODIES,
    "websocket_credential_rewrite": ("rest", "websocket"),
    "credential_signing": _WITH_BODIES,
    "graphql_persisted_queries": _WITH_GRAPHQL,
}
"""The protocols with which each field has an effect."""


class CredentialBinding(FileModel):
    provider: Name


class PersistedQuery(FileModel):
    operation_type: OperationType
    operation_name: Name | None = None
    fields: Annotated[Items[Name], Field(min_length=1)]


class JsonRpcOptions(FileModel):
    max_body_bytes: BodyBytes = INSPECTED_BYTES


class McpOptions(JsonRpcOptions):
    versions: Annotated[
        Items[Annotated[str, matching("|".join(MCP_VERSIONS), " or ".join(MCP_VERSIONS))]],
        Field(min_length=1),
    ] = MCP_VERSIONS
    strict_tool_names: bool = True
    allow_all_known_mcp_methods: bool = False


class Endpoint(FileModel):
    host: HostPattern | None = None
    port: Port | None = None
    ports: Items[Port] = ()
    protocol: Literal["tcp", "rest", "websocket", "graphql", "mcp", "json-rpc", "sql"] | None = None
    tls: Literal["skip", "terminate", "passthrough"] | None = None
    enforcement: Literal["audit", "enforce"] = "enforce"
    access: Literal["read-only", "read-write", "full"] | None = None
    # These two hold the matchers of the endpoint's own protocol.
    rules: Items[Allow[Matcher]] = ()
    deny_rules: Items[Matcher] = ()
    path: PathPattern = ""
    allowed_ips: Items[Cidr] = ()
    allow_encoded_slash: bool = False
    credential_binding: CredentialBinding | None = None
    request_body_credential_rewrite: bool = False
    websocket_credential_rewrite: bool = False
    allow_uninspected_credentials: bool = False
    """It has no effect: a provider's own endpoints say where its secret may go."""
    credential_signing: Literal["sigv4", "sigv4:body", "sigv4:no_body"] | None = None
    signing_service: AwsName | None = None
    signing_region: AwsName | None = None
    persisted_queries: Literal["deny", "allow_registered"] = "deny"
    graphql_persisted_queries: Entries[Name, PersistedQuery] = Field(default_factory=dict)
    graphql_max_body_bytes: BodyBytes = INSPECTED_BYTES
    mcp: McpOptions = McpOptions()
    json_rpc: JsonRpcOptions = JsonRpcOptions()

    @field_validator("rules", "deny_rules", mode="plain")
    @classmethod
    def _read_rules(cls, given: Any, info: ValidationInfo) -> Any:
        protocol = info.data.get("protocol", "sql")  # it is absent if it was refused
        if protocol == "sql":
            return ()
        lists = RULE_LISTS.get(protocol, RULE_LISTS["rest"])
        return lists[info.field_name or ""].validate_python(given)

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.host is None and not self.allowed_ips:
            raise ValueError("host: is required")
        if (self.port is None) == (not self.ports):
            raise ValueError("port: give either port or ports")
        if self.protocol in _PROTOCOLS_OF["access"]:
            if (self.access is None) == (not self.rules):
                raise ValueError(f"access: a {self.protocol} endpoint needs either access or rules")
        elif self.protocol in RULE_LISTS and not (self.rules or self.allows_known_mcp_methods):
            raise ValueError(f"rules: {self.protocol} has no presets, so the endpoint needs rules")
        if self.path and not self.path.startswith(("/", "*")):
            raise ValueError("path: must start with /")
        if self.credential_signing and not self.signing_service:
            raise ValueError("signing_service: is needed for credential_signing")
        if self.credential_signing and self.request_body_credential_rewrite:
            raise ValueError("credential_signing: cannot be given with a rewrite of the body")
        self._check_that_rules_can_match()
        self._check_tools()
        return self

    def _check_that_rules_can_match(self) -> None:
        scope = patterns.literal_prefix(self.path)
        for field, _, rule in self.matchers():
            if not isinstance(rule, Matcher):
                continue
            own = patterns.literal_prefix(rule.path) if scope else ""
            if not (own.startswith(scope) or scope.startswith(own)):
                raise ValueError(f"{field}: {rule.path} is outside the endpoint's path")
            if field == "rules" and "%2f" in rule.path.lower() and not self.allow_encoded_slash:
                raise ValueError(f"{field}: {rule.path} has %2F, which needs allow_encoded_slash")

    def _check_tools(self) -> None:
        rules = [(f, rule) for f, _, rule in self.matchers() if isinstance(rule, McpMatcher)]
        tools = [tool for _, rule in rules for tool in rule.tools]
        if not self.mcp.strict_tool_names and any(map(has_wildcard, tools)):
            raise ValueError("mcp: a tool's name may have a wildcard only with strict_tool_names")
        allows = [rule for field, rule in rules if field == "rules"]
        if any(rule.tools for rule in allows) and any(
            fnmatchcase(TOOL_CALL, rule.method) for rule in allows if rule.method and not rule.tools
        ):
            raise ValueError("rules: one allows every tool, so naming tools would restrict nothing")

    @property
    def allows_known_mcp_methods(self) -> bool:
        return self.protocol == "mcp" and self.mcp.allow_all_known_mcp_methods

    def matchers(self) -> Iterator[tuple[str, int, Matcher | CallMatcher]]:
        yield from (("rules", n, rule.allow) for n, rule in enumerate(self.rules))
        yield from (("deny_rules", n, rule) for n, rule in enumerate(self.deny_rules))

    def pattern_texts(self) -> Iterator[str]:
        yield from (self.host or "", self.path)
        for *_, rule in self.matchers():
            yield from rule.pattern_texts()

    def unenforceable(self) -> Iterator[tuple[str, str]]:
        if self.protocol == "sql":
            yield "protocol", "sql is not inspected"
            return
        for name, protocols in _PROTOCOLS_OF.items():
            if getattr(self, name) and self.protocol not in protocols:
                yield name, f"would have no effect without `protocol: {' or '.join(protocols)}`"
        if self.protocol in RULE_LISTS and self.tls == "skip":
            yield "tls", "requests cannot be inspected when TLS is skipped"


class NetworkPolicy(FileModel):
    name: str | None = None
    endpoints: Items[Endpoint] = ()
    binaries: tuple[Any, ...] | None = None
    """None allows every program. `ConfinedSections` reads the items."""

    @model_validator(mode="wrap")
    @classmethod
    def _take_a_blank_list_as_empty(cls, given: Any, validate: Any) -> Any:
        is_blank = isinstance(given, dict) and given.get("binaries", ()) is None
        return validate(given | {"binaries": ()} if is_blank else given)


class HostSelector(FileModel):
    include: Annotated[HostPatterns, Field(min_length=1)]
    exclude: HostPatterns = ()


class Middleware(FileModel):
    middleware: Name
    endpoints: HostSelector
    name: str | None = None
    order: Annotated[int, Field(ge=-(2**31), lt=2**31)] = 0
    config: dict[str, Any] = Field(default_factory=dict)
    on_error: Literal["fail_closed", "fail_open"] = "fail_closed"

    @model_validator(mode="after")
    def _check_built_in(self) -> Self:
        if self.middleware == REDACTOR and self.config not in ({}, {"mode": "redact"}):
            raise ValueError(f"config: {REDACTOR} takes only `mode: redact`")
        return self


class PolicyFile(FileModel):
    version: Version
    network_policies: Entries[Name, NetworkPolicy] = Field(default_factory=dict)
    network_middlewares: Entries[Name, Middleware] = Field(default_factory=dict)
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

    @model_validator(mode="after")
    def _check_middlewares(self) -> Self:
        orders = [each.order for each in self.network_middlewares.values()]
        if len(orders) > MAX_MIDDLEWARES:
            raise ValueError(f"network_middlewares: there may be at most {MAX_MIDDLEWARES}")
        if len(set(orders)) < len(orders):
            raise ValueError("network_middlewares: each needs an `order` of its own")
        return self

    def endpoints(self) -> Iterator[tuple[FieldPath, Endpoint]]:
        for key, entry in self.network_policies.items():
            for number, endpoint in enumerate(entry.endpoints):
                yield ("network_policies", key, "endpoints", str(number)), endpoint

    def unenforceable_by_a_sidecar(self) -> Iterator[tuple[FieldPath, str]]:
        why = "a sidecar cannot tell which program connects; use `coordinator run` (--confined)"
        for key, entry in self.network_policies.items():
            if entry.binaries:
                yield ("network_policies", key, "binaries"), f"{why}, or --ignore-binaries"

    def unenforceable(self, registered: Collection[str]) -> Iterator[tuple[FieldPath, str]]:
        for key, each in self.network_middlewares.items():
            if each.middleware not in (REDACTOR, *registered):
                why = f"{each.middleware} is not registered in the supervisor's `middlewares`"
                yield ("network_middlewares", key), why
        for where, endpoint in self.endpoints():
            for name, why in endpoint.unenforceable():
                yield (*where, name), why
