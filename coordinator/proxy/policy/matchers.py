"""The schema of one rule, for each protocol."""

from abc import abstractmethod
from collections.abc import Iterator
from http import HTTPMethod
from typing import Annotated, Any, Generic, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainValidator,
    TypeAdapter,
    model_validator,
)

from coordinator.proxy.file_models import Entries, FileModel, Items, Pattern
from coordinator.proxy.policy import patterns
from coordinator.proxy.policy.globs import check_syntax

MAX_LISTED = 1024
MESSAGE_METHOD = "WEBSOCKET_TEXT"
TOOL_CALL = "tools/call"
METHODS = frozenset(map(str, HTTPMethod)) - {"CONNECT"} | {
    *("ACL", "BASELINE-CONTROL", "BIND", "CHECKIN", "CHECKOUT", "COPY", "LABEL", "LINK", "LOCK"),
    *("MERGE", "MKACTIVITY", "MKCALENDAR", "MKCOL", "MKREDIRECTREF", "MKWORKSPACE", "MOVE"),
    *("ORDERPATCH", "PROPFIND", "PROPPATCH", "QUERY", "REBIND", "REPORT", "SEARCH", "UNBIND"),
    *("UNCHECKOUT", "UNLINK", "UNLOCK", "UPDATE", "UPDATEREDIRECTREF", "VERSION-CONTROL"),
    *("PURGE", "BAN", "LIST"),
}
"""The registered methods that a request can have, and those of Varnish and Vault."""


def _check_absolute(pattern: str) -> str:
    if not pattern.startswith("/") and pattern != "**":
        raise ValueError("must start with /")
    return pattern


def _method(text: str) -> str:
    if text != "*" and text.upper() not in METHODS:
        raise ValueError("must be one HTTP method, such as GET; write '*' for any method")
    return text.upper()


def _websocket_method(text: str) -> str:
    if text.upper() not in ("*", "GET", MESSAGE_METHOD):
        raise ValueError(f"must be GET for the upgrade, {MESSAGE_METHOD} for messages, or '*'")
    return text.upper()


def has_wildcard(text: str) -> bool:
    return any(sign in text for sign in "*?[")


def _json_rpc_method(text: str) -> str:
    if text != "*" and has_wildcard(text):
        raise ValueError("must be one method's exact name, or '*'")
    return text


def _mcp_method(text: str) -> str:
    if has_wildcard(text) and not text.startswith("tools/"):
        raise ValueError("only a method that starts with tools/ may have a wildcard")
    return text


def _check_name(pattern: str) -> str:
    check_syntax(pattern, ".")
    return pattern


NamePattern = Annotated[Pattern, Field(min_length=1), AfterValidator(_check_name)]
OperationType = Annotated[
    Literal["query", "mutation", "subscription"], BeforeValidator(lambda text: str(text).lower())
]


class AnyOf(FileModel):
    any: Annotated[
        Items[Annotated[Pattern, AfterValidator(patterns.check_query_value)]],
        Field(min_length=1, max_length=MAX_LISTED),
    ]


OneOrAny = Annotated[AnyOf, BeforeValidator(lambda v: {"any": [v]} if isinstance(v, str) else v)]


class Matcher(FileModel):
    method: Annotated[str, AfterValidator(_method)]
    path: Annotated[Pattern, AfterValidator(_check_absolute), AfterValidator(patterns.check_path)]
    query: Entries[Annotated[str, AfterValidator(patterns.check_query_name)], OneOrAny] = Field(
        default_factory=dict
    )

    def pattern_texts(self) -> Iterator[str]:
        yield self.path
        yield from (text for values in self.query.values() for text in values.any)


class WebSocketMatcher(Matcher):
    method: Annotated[str, AfterValidator(_websocket_method)]


class CallMatcher(FileModel):
    """A rule about the calls in a body. See `calls.Call`."""

    @abstractmethod
    def call_patterns(self) -> tuple[str, tuple[str, ...], tuple[str, ...]]:
        """Return the patterns for a call's kind, its name and its fields."""

    def pattern_texts(self) -> Iterator[str]:
        kind, names, fields = self.call_patterns()
        yield from (kind, *names, *fields)


class GraphqlMatcher(CallMatcher):
    operation_type: OperationType
    operation_name: NamePattern | None = None
    fields: Annotated[Items[NamePattern], Field(max_length=MAX_LISTED)] = ()

    def call_patterns(self) -> tuple[str, tuple[str, ...], tuple[str, ...]]:
        names = (self.operation_name,) if self.operation_name else ()
        return self.operation_type, names, self.fields


class JsonRpcMatcher(CallMatcher):
    method: Annotated[Pattern, AfterValidator(_json_rpc_method)]

    def call_patterns(self) -> tuple[str, tuple[str, ...], tuple[str, ...]]:
        return self.method, (), ()


class McpParams(FileModel):
    name: OneOrAny


class McpMatcher(CallMatcher):
    method: Annotated[NamePattern, AfterValidator(_mcp_method)] | None = None
    tool: OneOrAny | None = None
    params: McpParams | None = None

    @model_validator(mode="after")
    def _check_tools(self) -> Self:
        if self.tool and self.params:
            raise ValueError("tool: give either tool or params.name")
        if self.tools and self.method not in (None, TOOL_CALL):
            raise ValueError(f"method: a rule that names a tool is for {TOOL_CALL}")
        if not (self.tools or self.method):
            raise ValueError("method: give a method or a tool")
        return self

    @property
    def tools(self) -> tuple[str, ...]:
        named = self.params.name if self.params else self.tool
        return named.any if named else ()

    def call_patterns(self) -> tuple[str, tuple[str, ...], tuple[str, ...]]:
        return self.method or TOOL_CALL, self.tools, ()


M = TypeVar("M")


class Allow(FileModel, Generic[M]):
    allow: M


def _of_a_websocket(given: Any) -> FileModel:
    about_graphql = isinstance(given, dict) and "operation_type" in given
    return (GraphqlMatcher if about_graphql else WebSocketMatcher).model_validate(given)


def _lists_of(matcher: Any) -> dict[str, TypeAdapter[Any]]:
    items: Any = Items
    shapes: dict[str, Any] = {"rules": Allow[matcher], "deny_rules": matcher}
    return {field: TypeAdapter(items[shape]) for field, shape in shapes.items()}


RULE_LISTS = {
    "rest": _lists_of(Matcher),
    "websocket": _lists_of(Annotated[Any, PlainValidator(_of_a_websocket)]),
    "graphql": _lists_of(GraphqlMatcher),
    "json-rpc": _lists_of(JsonRpcMatcher),
    "mcp": _lists_of(McpMatcher),
}
"""For each inspected protocol, how its `rules` and `deny_rules` are read."""
