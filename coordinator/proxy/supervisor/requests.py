"""Judging one request, and writing the one that goes upstream."""

import time
from typing import NamedTuple

import h11

from coordinator.proxy.policy.hosts import Destination
from coordinator.proxy.policy.rules import Allowed, Route
from coordinator.proxy.policy.targets import DEFAULT_PORTS, Target, split_url
from coordinator.proxy.refusals import Refusal
from coordinator.proxy.supervisor import placeholders
from coordinator.proxy.supervisor.context import Context
from coordinator.proxy.supervisor.decisions import Attempt
from coordinator.proxy.supervisor.exchange import WEBSOCKET
from coordinator.proxy.supervisor.peers import MAX_HEADERS, end_to_end, values

JUDGING_S_PER_REQUEST = 0.002
"""A policy that takes longer than this to judge by uses up its sandbox's requests faster."""
_OVERRIDES = (b"x-http-method-override", b"x-http-method", b"x-method-override")


class Asked(NamedTuple):
    request: h11.Request
    destination: Destination
    tls: bool
    target: Target

    @property
    def attempt(self) -> Attempt:
        return Attempt(self.destination, self.request.method.decode(), self.target.path, self.tls)


def understand(request: h11.Request, tunnel: Destination | None, tls: bool) -> Asked:
    """Outside a tunnel the URL says where it goes. The URL, Host and tunnel must all agree."""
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
        named += [
            Destination.parse(host.decode("latin-1"), port) for host in values(request, b"host")
        ]
        target = Target.parse(text)
    except ValueError as error:
        raise Refusal("malformed_request", _without_the_input(error)) from None
    if other := next((each for each in named if each != named[0]), None):
        raise Refusal("request_authority_mismatch", f"it is sent to {named[0]}, but names {other}")
    return Asked(request, named[0], tls, target)


async def judge(context: Context, route: Route, asked: Asked) -> Allowed:
    if route.inspected and any(values(asked.request, name) for name in _OVERRIDES):
        raise Refusal("policy_denied", "a header may not override the method", route.rule)
    began = time.process_time()
    try:
        return route.decide(asked.request.method.decode(), asked.target)
    finally:
        await context.share.spend(
            "requests", max((time.process_time() - began) / JUDGING_S_PER_REQUEST, 1)
        )


async def rewrite(context: Context, route: Route, asked: Asked) -> h11.Request:
    request, target = asked.request, asked.target

    async def fetch(key: str) -> str:
        if request.method.upper() == b"TRACE":
            raise Refusal("credential_endpoint_mismatch", "a TRACE would send the secret back")
        return await context.vault.secret(key, asked.destination, asked.tls, target)

    headers = [
        (name, await placeholders.in_header(value, fetch)) for name, value in end_to_end(request)
    ]
    if not values(request, b"host"):
        headers.insert(0, (b"Host", str(asked.destination).encode()))
    # After any other upgrade, or on an inspected endpoint, requests would pass unseen.
    if not route.inspected and [v.lower() for v in values(request, b"upgrade")] == [b"websocket"]:
        headers += WEBSOCKET
    text = target.path if target.query is None else f"{target.path}?{target.query}"
    filled = (await placeholders.in_target(text, fetch)).encode("latin-1")
    try:
        return h11.Request(method=request.method, target=filled, headers=headers)
    except h11.LocalProtocolError:  # whose message would quote the secret
        raise Refusal("credential_unavailable", "a secret cannot be put in a header") from None


def _without_the_input(error: ValueError) -> str:
    """`urllib` quotes what it could not parse, which may be the agent's own password."""
    return "the URL or Host is malformed" if "'" in str(error).replace("'s", "") else str(error)
