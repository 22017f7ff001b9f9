"""Find the calls in a JSON-RPC request, and in an MCP request of any revision."""

import base64
import re
from typing import Any

from coordinator.proxy.errors import ProxyError
from coordinator.proxy.policy.calls import (
    Call,
    Content,
    as_name,
    as_text,
    batch_of,
    media_type,
    members,
    read_json,
    unreadable,
)
from coordinator.proxy.policy.matchers import TOOL_CALL
from coordinator.proxy.policy.schema import Endpoint
from coordinator.proxy.policy.targets import Target

HANDSHAKES = ("initialize", "server/discover")
"""From revision 2026-07-28, the second takes the place of the first."""
MCP_METHODS = (
    *(*HANDSHAKES, "ping", "tools/list", TOOL_CALL, "prompts/list", "prompts/get"),
    *("resources/list", "resources/templates/list", "resources/read", "resources/subscribe"),
    *("resources/unsubscribe", "subscriptions/listen", "completion/complete", "logging/setLevel"),
    *("tasks/get", "tasks/result", "tasks/list", "tasks/cancel", "tasks/update"),
    *("notifications/initialized", "notifications/cancelled", "notifications/progress"),
    *("notifications/roots/list_changed", "notifications/tasks/status"),
)
"""What a client may send, in any revision."""

_STRICT_TOOL_NAME = re.compile(r"[A-Za-z0-9_.-]{1,128}")
_USUAL_PATH = re.compile(r"(?:/api)?(?:/v[0-9]+)?/(?:mcp|sse)/?|/")
_MEMBERS = ("jsonrpc", "id", "method", "params", "result", "error")
_VERSION_WITH_NO_HEADER = "2025-03-26"
_VERSION_KEY = "io.modelcontextprotocol/protocolVersion"


def json_rpc_calls(spec: Endpoint, method: str, target: Target, content: Content) -> list[Call]:
    messages = _messages(method, target, content)
    return [Call(as_name(message.get("method"), "method")) for message in messages]


def mcp_calls(spec: Endpoint, method: str, target: Target, content: Content) -> list[Call]:
    """A GET listens to the server and a DELETE ends a session, so neither makes a call."""
    if method in ("GET", "DELETE") and not content.body:
        # With no call to judge, only the path shows that it is meant for the MCP server.
        if target.path != spec.path and not _USUAL_PATH.fullmatch(target.path):
            raise unreadable(
                f"a {method} must be for the endpoint's exact path, or for /, /mcp or /sse"
            )
        return []
    calls = []
    for message in _messages(method, target, content):
        if "method" in message:
            calls.append(_mcp_call(spec, message, content))
        elif "result" not in message and "error" not in message:  # those answer the server
            raise unreadable("a message is neither a call nor an answer")
        elif b"mcp-method" in content.headers:
            raise unreadable("its Mcp-Method header differs from its body")
    return calls


def _messages(method: str, target: Target, content: Content) -> list[dict[str, Any]]:
    if method != "POST" or media_type(content) not in (
        b"application/json",
        b"application/json-rpc",
    ):
        raise unreadable("it must be a POST of application/json")
    if "method" in target.parameters or "params" in target.parameters:
        raise unreadable("some servers would take its call from its query")
    batch = batch_of(read_json(as_text(content.body)))
    messages = [members(message, *_MEMBERS) for message in batch]
    if not all(message.keys() <= {*_MEMBERS} for message in batch):
        raise unreadable("a message has a member that JSON-RPC does not define")
    return messages


def _mcp_call(spec: Endpoint, message: dict[str, Any], content: Content) -> Call:
    """The newest revision repeats the method and the tool in headers, which servers route by."""
    kind, headers, tool = as_name(message["method"], "method"), content.headers, None
    params = members(message.get("params", {}), "name", "_meta")
    if headers.get(b"mcp-method", kind.encode()) != kind.encode():
        raise unreadable("its Mcp-Method header differs from its body")
    if kind.strip().lower() == TOOL_CALL:
        tool = as_name(params.get("name"), "tool")
        if spec.mcp.strict_tool_names and not _STRICT_TOOL_NAME.fullmatch(tool):
            raise unreadable("its tool's name is not 1 to 128 letters, digits, dots, - or _")
        spellings = tool.encode(), b"=?base64?%b?=" % base64.b64encode(tool.encode())
        if headers.get(b"mcp-name", spellings[0]) not in spellings:
            raise unreadable("its Mcp-Name header differs from its body")
    if kind not in HANDSHAKES:  # in which the two sides choose a revision
        in_header = headers.get(b"mcp-protocol-version", b"").decode("latin-1") or None
        in_body = members(params.get("_meta", {}), _VERSION_KEY).get(_VERSION_KEY)
        named = [each for each in (in_header, in_body) if each is not None]
        if any(each not in spec.mcp.versions for each in named or [_VERSION_WITH_NO_HEADER]):
            why = f"the endpoint allows only MCP {', '.join(spec.mcp.versions)}"
            raise ProxyError("policy_denied", why)
    return Call(kind, tool)
