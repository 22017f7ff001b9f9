"""Parse and authorize one request, and build the one that goes upstream.

The upstream gets the method, target, headers and trailers that the agent sent, with placeholders
filled in and without the headers that are for one hop. What cannot be passed on is refused.
"""

from typing import NamedTuple

import h11

from coordinator.proxy.errors import ProxyError
from coordinator.proxy.masking.responses import ResponseMasker
from coordinator.proxy.policy.hosts import Destination
from coordinator.proxy.policy.rules import Allowed, Route
from coordinator.proxy.policy.targets import DEFAULT_PORTS, Target, split_url
from coordinator.proxy.supervisor.context import SandboxContext
from coordinator.proxy.supervisor.decision_log import Attempt
from coordinator.proxy.supervisor.http_peer import (
    MAX_HEADERS,
    WEBSOCKET,
    end_to_end,
    tokens,
    values,
)
from coordinator.proxy.supervisor.placeholders import PREFIX, Placeholders
from coordinator.proxy.wire.messages import SecretResponse

_OVERRIDES = {b"x-http-method-override", b"x-http-method", b"x-method-override"}
_OVERRIDES |= {b"x-original-url", b"x-rewrite-url"}
_NEVER_TRAILERS = _OVERRIDES | {b"host", b"content-length", b"transfer-encoding"}
_DECLINABLE_UPGRADES = frozenset((b"h2c", b"tls/1.0", b"tls/1.1", b"tls/1.2", b"tls/1.3"))
"""Clients offer these beside an ordinary request, and go on over HTTP/1.1 without them."""


class ParsedRequest(NamedTuple):
    request: h11.Request
    destination: Destination
    tls: bool
    target: Target

    @property
    def attempt(self) -> Attempt:
        return Attempt(self.destination, self.request.method.decode(), self.target.path, self.tls)


def parse(request: h11.Request, tunnel: Destination | None, tls: bool) -> ParsedRequest:
    """Work out a request's destination. The URL, the Host header and the tunnel must agree."""
    text, named = request.target.decode("latin-1"), [tunnel] if tunnel else []
    try:
        if request.method.upper() == b"CONNECT" or len(request.headers) > MAX_HEADERS:
            raise ValueError(f"a CONNECT cannot come here, nor over {MAX_HEADERS} headers")
        if values(request, b"content-length") and values(request, b"transfer-encoding"):
            raise ValueError("it has both Content-Length and Transfer-Encoding")
        if not (tunnel and text.startswith("/")):
            scheme, destination, text = split_url(text)
            named.append(destination)
            if tunnel and tls != (scheme == "https"):
                raise ValueError("the URL's scheme is not the tunnel's")
            tls = scheme == "https"
        port = DEFAULT_PORTS["https" if tls else "http"]
        hosts = values(request, b"host")
        named += [Destination.parse(host.decode("latin-1"), port) for host in hosts]
        target = Target(text)
    except ValueError as error:
        raise ProxyError("malformed_request", str(error)) from None
    if other := next((each for each in named if each != named[0]), None):
        why = f"it is sent to {named[0]}, but names {other}"
        raise ProxyError("request_authority_mismatch", why)
    return ParsedRequest(request, named[0], tls, target)


async def authorize(context: SandboxContext, route: Route, parsed: ParsedRequest) -> Allowed:
    """Return the rule that allows the request, or raise `ProxyError`."""
    request = parsed.request
    if route.inspected and (names := _field_names(request) & _OVERRIDES):
        why = f"the {min(names).decode()} header could override the method or the path"
        raise ProxyError("policy_denied", why, route.rule)
    if upgrades := tokens(request, b"upgrade") - _DECLINABLE_UPGRADES:
        if upgrades != {b"websocket"}:
            why = "only a WebSocket upgrade is passed on; others need `protocol: tcp`"
            raise ProxyError("policy_denied", why, route.rule)
        if route.inspected:
            why = "a rest endpoint cannot inspect WebSocket messages, so it refuses the upgrade"
            raise ProxyError("policy_denied", why, route.rule)
    async with context.throttle.deciding():
        return route.decide(request.method.decode(), parsed.target)


async def rewrite(
    context: SandboxContext, parsed: ParsedRequest
) -> tuple[h11.Request, ResponseMasker]:
    """Return the request for the upstream, and the masker for its response."""
    request, target, host = parsed.request, parsed.target, parsed.destination.host

    async def fetch(key: str) -> SecretResponse:
        if request.method.upper() == b"TRACE":
            raise ProxyError("credential_endpoint_mismatch", "a TRACE would send the secret back")
        return await context.credentials.secret(key, parsed.destination, parsed.tls, target)

    placeholders = Placeholders(fetch, context.sent_secrets, host)
    filled = (await placeholders.in_target(target.text)).encode("latin-1")
    headers = [(name, await placeholders.in_header(name, v)) for name, v in end_to_end(request)]
    if not values(request, b"host"):
        headers.insert(0, (b"Host", str(parsed.destination).encode()))
    if b"websocket" in tokens(request, b"upgrade"):
        headers += WEBSOCKET
    elif b"trailers" in tokens(request, b"te"):
        headers += [(b"Connection", b"TE"), (b"TE", b"trailers")]
    masker = ResponseMasker(context.sent_secrets, host, request.method)
    headers = masker.request(headers)
    try:
        return h11.Request(method=request.method, target=filled, headers=headers), masker
    except h11.LocalProtocolError:  # whose message would quote the secret
        raise ProxyError("credential_unavailable", "a secret cannot be put in a header") from None


def check_trailers(end: h11.EndOfMessage) -> None:
    """Raise `ProxyError` for trailers that could change what the request was authorized as."""
    if len(end.headers) > MAX_HEADERS:
        raise ProxyError("malformed_request", f"a request has at most {MAX_HEADERS} trailers")
    if names := _field_names(end) & _NEVER_TRAILERS:
        raise ProxyError("malformed_request", f"{min(names).decode()} cannot be a trailer")
    if any(PREFIX.encode() in value for _, value in end.headers):
        raise ProxyError("credential_endpoint_mismatch", "a placeholder may not stand in a trailer")


def _field_names(message: h11.Request | h11.EndOfMessage) -> set[bytes]:
    """Return the names as CGI-style servers read them, for which `_` and `-` are the same."""
    return {name.replace(b"_", b"-") for name, _ in message.headers}
