"""Serve one connection from an agent, from its first request to its end.

It has at most one upstream connection, which is never shared and is closed with it.
"""

import asyncio
import ssl
import time
from contextlib import suppress

import h11
from anyio.abc import ByteStream
from anyio.streams.buffered import BufferedByteStream
from anyio.streams.tls import TLSStream

from coordinator.proxy.errors import ProxyError
from coordinator.proxy.policy.hosts import Destination
from coordinator.proxy.policy.rules import Allowed, Route
from coordinator.proxy.supervisor import requests
from coordinator.proxy.supervisor.context import GuardedStream, SandboxContext
from coordinator.proxy.supervisor.decision_log import Attempt
from coordinator.proxy.supervisor.forwarding import forward
from coordinator.proxy.supervisor.http_peer import HttpPeer
from coordinator.proxy.wire.streams import STREAM_ERRORS, splice
from coordinator.proxy.wire.tls import handshake
from coordinator.tasks import background

TLS_HANDSHAKE = 0x16
REQUESTS_PER_HANDSHAKE = 9
"""What intercepting a connection costs, beyond the one request that opening it does."""
TLS_SHUTDOWN_S = 0.05


class AgentConnection:
    def __init__(self, context: SandboxContext, stream: ByteStream) -> None:
        self._context, self._socket = context, GuardedStream(context, stream)
        self._agent = HttpPeer(self._socket, h11.SERVER)
        self._attempt = Attempt()
        self._tunnel: Destination | None = None
        self._tls = False
        self._dialled: BufferedByteStream | None = None
        self._upstream: tuple[Destination, bool, HttpPeer] | None = None

    async def serve(self) -> None:
        try:
            with self._context.throttle.connection():
                await self._context.throttle.wait_to_start()
                async with background(self._close_when_idle()):
                    await self._serve_requests()
        except ProxyError as error:
            await self._refuse(error)
        except h11.RemoteProtocolError:  # whose message would quote the request
            why = "it is not HTTP/1.1 within the limits"
            await self._refuse(ProxyError("malformed_request", why))
        finally:
            await self._close_upstream()
        if isinstance(self._agent.stream, TLSStream):
            with suppress(*STREAM_ERRORS):
                async with asyncio.timeout(TLS_SHUTDOWN_S):
                    await self._agent.stream.unwrap()
        await self._socket.send_eof()

    async def _serve_requests(self) -> None:
        while isinstance(request := await self._next_request(), h11.Request):
            if request.method == b"CONNECT" and self._tunnel is None:
                if not await self._open_tunnel(request):
                    return
                continue
            await self._forward(request)
            if not (self._agent.reuse() and self._upstream and self._upstream[2].reuse()):
                return

    async def _next_request(self) -> object:
        async def watch_upstream(upstream: HttpPeer) -> None:
            """Raise if the idle upstream closes, so that the agent sends nothing more to it."""
            if not upstream.http.trailing_data[0]:
                await upstream.stream.receive()
            raise ConnectionError("the upstream sent data between responses")

        self._attempt = Attempt(self._tunnel)
        if self._upstream is None:
            return await self._agent.next()
        async with background(watch_upstream(self._upstream[2])):
            return await self._agent.next()

    async def _forward(self, request: h11.Request) -> None:
        context = self._context
        await context.throttle.spend("requests")
        parsed = requests.parse(request, self._tunnel, self._tls)
        self._attempt = parsed.attempt
        route = await context.route(parsed.destination)
        decision = await requests.authorize(context, route, parsed)
        await context.addresses(route)
        outgoing, masker = await requests.rewrite(context, parsed)
        await context.log_decision(self._attempt, decision)
        if self._upstream is None or self._upstream[:2] != (parsed.destination, parsed.tls):
            if self._upstream is not None:
                await self._close_upstream()
            stream = await self._connect_upstream(route, parsed.tls)
            self._upstream = parsed.destination, parsed.tls, HttpPeer(stream, h11.CLIENT)
        await forward(self._agent, self._upstream[2], outgoing, masker)

    async def _open_tunnel(self, request: h11.Request) -> bool:
        """Handle a CONNECT. Return True if HTTP follows; otherwise relay the bytes to the end."""
        context = self._context
        try:
            destination = Destination.parse(request.target.decode("latin-1"))
            if not isinstance(await self._agent.next(), h11.EndOfMessage):
                raise ValueError
        except ValueError:
            why = "a CONNECT names host:port, and has no body"
            raise ProxyError("malformed_request", why) from None
        self._attempt = Attempt(destination)
        route = await context.route(destination)
        await context.addresses(route)
        await context.log_decision(self._attempt, Allowed(route.rule))
        # An uninspected server may speak first. Others are dialled once a request is allowed.
        server = None if route.inspected else await self._dial(route)
        host = destination.host
        server_tls = None if route.relayed else await context.credentials.server_tls_context(host)
        await self._agent.send(h11.Response(status_code=200, headers=[], reason=b"OK"))
        client, self._tunnel = self._agent.rest(), destination
        inner: ByteStream = self._socket
        first = None if server_tls is None else await _first_byte(client, server)
        if server_tls is not None and first == TLS_HANDSHAKE:
            inner = await self._intercept(client, server_tls)
            client, self._tls = BufferedByteStream(inner), True
            first = await _first_byte(client, None)
        if route.inspected or (first is not None and _may_be_http(first)):
            self._agent = HttpPeer(inner, h11.SERVER)
            self._agent.http.receive_data(client.buffer)
            return True
        await splice(client, await self._connect_upstream(route, self._tls))
        return False

    async def _intercept(self, client: ByteStream, server_tls: ssl.SSLContext) -> TLSStream:
        await self._context.throttle.spend("requests", REQUESTS_PER_HANDSHAKE)
        try:
            return await handshake(client, server_tls, None)
        except ssl.SSLError as error:
            if error.reason == "CALLBACK_FAILED":
                why = "the SNI names another host"
                raise ProxyError("request_authority_mismatch", why) from None
            why = f"the agent's TLS failed: {error.reason}"
            raise ProxyError("malformed_request", why) from None

    async def _dial(self, route: Route) -> BufferedByteStream:
        if self._dialled is None:
            context = self._context
            addresses = await context.addresses(route)
            context.check()
            socket = await context.dialer.dial(route, addresses)
            self._dialled = BufferedByteStream(GuardedStream(context, socket))
        return self._dialled

    async def _connect_upstream(self, route: Route, tls: bool) -> ByteStream:
        socket, (host, _) = await self._dial(route), route.destination
        if not tls:
            return socket
        try:
            return await handshake(socket, self._context.dialer.tls, host)
        except STREAM_ERRORS as error:
            why = getattr(error, "verify_message", None) or "the handshake failed"
            raise ProxyError("upstream_failed", f"no TLS with {route.destination}: {why}") from None

    async def _close_upstream(self) -> None:
        dialled, self._dialled, self._upstream = self._dialled, None, None
        if dialled is not None:
            await dialled.aclose()

    async def _refuse(self, error: ProxyError) -> None:
        """Log the error, and send it to the agent unless a response has already begun."""
        begun = self._agent.http.our_state not in (h11.IDLE, h11.SEND_RESPONSE)
        if error.code != "upstream_failed":  # not a decision, and the allow is already logged
            await self._context.log_decision(self._attempt, error)
        if begun:
            raise ConnectionError(error.detail)
        await self._agent.stream.send(error.response())

    async def _close_when_idle(self) -> None:
        left_s = self._context.idle_s
        while left_s > 0:
            await asyncio.sleep(left_s)
            left_s = self._socket.used_at + self._context.idle_s - time.monotonic()
        raise TimeoutError


async def _first_byte(client: BufferedByteStream, server: BufferedByteStream | None) -> int | None:
    """Peek at the client's first byte. Return None if the server sends first."""
    if client.buffer:
        return client.buffer[0]

    async def peek(stream: BufferedByteStream) -> None:
        stream.feed_data(await stream.receive())

    peeks = [asyncio.create_task(peek(stream)) for stream in (client, server) if stream is not None]
    try:
        done, _ = await asyncio.wait(peeks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for each in peeks:
            each.cancel()
        await asyncio.gather(*peeks, return_exceptions=True)
    for each in done:
        each.result()
    return client.buffer[0] if client.buffer and not (server and server.buffer) else None


def _may_be_http(first: int) -> bool:
    """Treat any text as HTTP, since a server may accept a request that does not look like one."""
    return first < 0x7F and (first >= 0x20 or chr(first).isspace())
