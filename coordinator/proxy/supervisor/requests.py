"""Work out where a request is going, and refuse what could not be passed on as it was judged."""

from collections.abc import Iterable

from coordinator.proxy.errors import ProxyError
from coordinator.proxy.http.messages import Headers, Request
from coordinator.proxy.policy.hosts import Destination
from coordinator.proxy.policy.routes import Route
from coordinator.proxy.policy.targets import Target, split_url
from coordinator.proxy.supervisor.placeholders import PREFIX
from coordinator.proxy.supervisor.upstreams import Origin

_OVERRIDES = {b"x-http-method-override", b"x-http-method", b"x-method-override"}
_OVERRIDES |= {b"x-original-url", b"x-rewrite-url"}
_NEVER_TRAILERS = _OVERRIDES | {b"host", b"content-length", b"transfer-encoding"}
_DECLINABLE_UPGRADES = frozenset((b"h2c", b"tls/1.0", b"tls/1.1", b"tls/1.2", b"tls/1.3"))
"""Clients offer these beside an ordinary request, and go on over HTTP/1.1 without them."""


def parse(request: Request, tunnel: Origin | None) -> tuple[Origin, Target]:
    """The URL, the Host header and the tunnel must agree."""
    text, origin = request.target.decode(), tunnel
    try:
        if request.method.upper() == b"CONNECT":
            raise ValueError("a CONNECT cannot come here")
        if origin is None or not text.startswith("/"):
            scheme, destination, text = split_url(text)
            origin = Origin(destination, scheme == "https")
            if tunnel is not None and tunnel.tls != origin.tls:
                raise ValueError("the URL's scheme is not the tunnel's")
            _require_same((tunnel or origin).destination, destination)
        if (host := request.named.get(b"host")) is not None and host != origin.authority:
            _require_same(
                origin.destination, Destination.parse(host.decode("latin-1"), origin.usual_port)
            )
    except ValueError as error:
        raise ProxyError("malformed_request", str(error)) from None
    return origin, Target(text)


def _require_same(destination: Destination, named: Destination) -> None:
    if named != destination:
        why = f"it is sent to {destination}, but names {named}"
        raise ProxyError("request_authority_mismatch", why)


def check_head(request: Request, route: Route) -> bool:
    """Raise `ProxyError` for a head that may not pass. Return whether it asks for a WebSocket."""
    if route.inspected and (names := _OVERRIDES.intersection(_as_cgi_reads(request.named))):
        why = f"the {min(names).decode()} header could override the method or the path"
        raise ProxyError("policy_denied", why, route.rule)
    if b"upgrade" not in request.named:
        return False
    upgrades = request.tokens(b"upgrade") - _DECLINABLE_UPGRADES
    if upgrades - {b"websocket"}:
        why = "only a WebSocket upgrade is passed on; others need `protocol: tcp`"
        raise ProxyError("policy_denied", why, route.rule)
    if upgrades and (request.method != b"GET" or request.has_body):
        raise ProxyError("malformed_request", "a WebSocket upgrade is a GET with no body")
    return bool(upgrades)


def check_trailers(trailers: Headers, can_be_sent: bool) -> None:
    """Raise `ProxyError` for trailers that could change what the request was authorized as."""
    if names := _NEVER_TRAILERS.intersection(_as_cgi_reads(n.lower() for n, _ in trailers)):
        raise ProxyError("malformed_request", f"{min(names).decode()} cannot be a trailer")
    if any(PREFIX.encode() in value for _, value in trailers):
        raise ProxyError("credential_endpoint_mismatch", "a placeholder may not stand in a trailer")
    if not can_be_sent:
        why = "the upstream speaks HTTP/1.1, in which trailers cannot follow a Content-Length"
        raise ProxyError("malformed_request", why)


def _as_cgi_reads(names: Iterable[bytes]) -> list[bytes]:
    """To CGI-style servers, `_` and `-` are the same."""
    return b" ".join(names).replace(b"_", b"-").split()
