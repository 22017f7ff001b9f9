"""Find the operations in a GraphQL request, or in a message of GraphQL over WebSocket."""

from hashlib import sha256
from typing import Any
from urllib.parse import parse_qsl

from graphql import GraphQLError, parse
from graphql.language import ast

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
from coordinator.proxy.policy.schema import Endpoint
from coordinator.proxy.policy.targets import Target, fold_name

MAX_DOCUMENT_CHARS = 64 * 1024
MAX_TOKENS = 8000
"""Both are for all the documents of one request."""

_SAVED_QUERY_KEYS = ("id", "documentId", "doc_id", "queryId")
_KEYS = ("query", "operationName", "extensions", *_SAVED_QUERY_KEYS)
_OPERATION_MESSAGES = ("subscribe", "start")
_CONTROL_MESSAGES = ("connection_init", "connection_terminate", "ping", "pong", "complete", "stop")


def graphql_calls(spec: Endpoint, method: str, target: Target, content: Content) -> list[Call]:
    in_query = [key for key in _KEYS if fold_name(key) in target.parameters]
    if method == "GET" and not content.body:
        return _calls(spec, [_from_the_query(target, in_query)])
    if method != "POST" or in_query:
        raise unreadable("it must be a GET with no body, or a POST with nothing of it in the URL")
    if (kind := media_type(content)) == b"application/graphql":
        return _calls(spec, [{"query": as_text(content.body)}])
    if kind != b"application/json":
        raise unreadable("its body must be application/json or application/graphql")
    return _calls(spec, batch_of(read_json(as_text(content.body))))


def message_calls(spec: Endpoint, text: str) -> list[Call]:
    """Read a message of `graphql-transport-ws` or of the older `graphql-ws`."""
    message = members(read_json(text), "type", "payload")
    if message.get("type") in _CONTROL_MESSAGES:
        return []
    if message.get("type") not in _OPERATION_MESSAGES:
        raise unreadable("it is not a message of GraphQL over WebSocket")
    return _calls(spec, [message.get("payload")])


def _from_the_query(target: Target, keys: list[str]) -> dict[str, Any]:
    given: dict[str, Any] = dict(parse_qsl(target.text.partition("?")[2], keep_blank_values=True))
    if any(len(target.parameters[fold_name(key)]) > 1 or key not in given for key in keys):
        raise unreadable("servers could read its parameters in several ways")
    request = {key: given[key] for key in keys}
    return request | (
        {"extensions": read_json(given["extensions"])} if "extensions" in keys else {}
    )


def _calls(spec: Endpoint, batch: list[Any]) -> list[Call]:
    calls, chars_left, tokens_left = [], MAX_DOCUMENT_CHARS, MAX_TOKENS
    for request in (members(each, *_KEYS) for each in batch):
        text, saved = request.get("query"), _saved_queries(request)
        if text is not None:
            if not isinstance(text, str) or (chars_left := chars_left - len(text)) < 0:
                raise unreadable(f"its documents must be text of {MAX_DOCUMENT_CHARS} characters")
            document = _parsed(text, tokens_left)
            tokens_left -= document.token_count
            calls.append(_operation(document, request.get("operationName")))
            # A server may run what it has saved under that name, in place of the text.
            saved.discard(sha256(text.encode(errors="replace")).hexdigest())
        elif not saved:
            raise unreadable("it has no query")
        calls += [_registered(spec, name) for name in sorted(saved)]
    return calls


def _saved_queries(request: dict[str, Any]) -> set[str]:
    extension = members(request.get("extensions", {}), "persistedQuery").get("persistedQuery", {})
    names = [*members(extension, "sha256Hash", "id").values()]
    names += [request[key] for key in _SAVED_QUERY_KEYS if key in request]
    return {as_name(name, "persisted query's id") for name in names}


def _registered(spec: Endpoint, name: str) -> Call:
    saved = spec.graphql_persisted_queries.get(name)
    if saved is None or spec.persisted_queries == "deny":
        raise unreadable("it names a persisted query that the policy has not registered")
    return Call(saved.operation_type, saved.operation_name, saved.fields)


def _parsed(text: str, most_tokens: int) -> ast.DocumentNode:
    try:
        return parse(text, no_location=True, max_tokens=most_tokens)
    except (GraphQLError, RecursionError):
        raise unreadable(f"it is not GraphQL of at most {MAX_TOKENS} tokens") from None


def _operation(document: ast.DocumentNode, wanted: object) -> Call:
    operations = [d for d in document.definitions if isinstance(d, ast.OperationDefinitionNode)]
    fragments = {
        each.name.value: each.selection_set
        for each in document.definitions
        if isinstance(each, ast.FragmentDefinitionNode)
    }
    if len(operations) + len(fragments) < len(document.definitions):
        raise unreadable("it defines a type, or one fragment twice")
    chosen = [
        each for each in operations if not wanted or (each.name and each.name.value == wanted)
    ]
    if len(chosen) != 1:
        raise unreadable("its operationName does not choose one operation")
    [operation], fields = chosen, dict[str, None]()
    unread, spread = [operation.selection_set], set[str]()
    while unread:
        for selection in unread.pop().selections:
            if isinstance(selection, ast.FieldNode):
                fields[as_name(selection.name.value, "field")] = None
            elif isinstance(selection, ast.InlineFragmentNode):
                unread.append(selection.selection_set)
            elif isinstance(selection, ast.FragmentSpreadNode):
                if (name := selection.name.value) not in fragments:
                    raise unreadable("it spreads a fragment that it does not define")
                unread += [] if name in spread else [fragments[name]]
                spread.add(name)
    name = as_name(operation.name.value, "operation's name") if operation.name else ""
    return Call(operation.operation.value, name or None, tuple(fields))
