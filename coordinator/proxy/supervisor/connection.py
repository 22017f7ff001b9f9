"""Serve one connection from an agent, from its first byte to its end."""

import asyncio
import ssl
from contextlib import ExitStack, suppress
from functools import partial

from h2.errors import ErrorCodes

from coordinator import Fenced
from coordinator.proxy.errors import ProxyError
from coordinator.proxy.http.http1 import Http1
from coordinator.proxy.http.http2 import PREFACE, Http2, Http2Stream
from coordinator.proxy.http.messages import Exchange, Malformed, NotProcessed, Request
from coordinator.proxy.policy.hosts import Destination
from coordinator.proxy.policy.routes import Allowed, Route
from coordinator.proxy.supervisor.context import SandboxContext
from coordinator.proxy.supervisor.decision_log import Attempt
from coordinator.proxy.supervisor.exchange import ProxiedRequest, refuse
from coordinator.proxy.supervisor.guarded import GuardedStream
from coordinator.proxy.supervisor.keep_alive import KeepAlive, Unused
from coordinator.proxy.supervisor.relays import Relay, Side
from coordinator.proxy.supervisor.revisions import Revised, handled_differently
from coordinator.proxy.supervisor.settings import CONNECTION_BYTES
from coordinator.proxy.supervisor.uploads import malformed
from coordinator.proxy.supervisor.upstreams import Dialled, Origin
from coordinator.proxy.wire.channel import ChannelStream
from coordinator.proxy.wire.messages import Opened
from coordinator.proxy.wire.streams import ConnectionTasks, Stream
from coordinator.proxy.wire.tls import TlsStream
from coordinator.tasks import background

TLS_HANDSHAKE = b"\x16"
REQUESTS_PER_HANDSHAKE = 9
"""What intercepting a connection costs, beyond the one request that opening it does."""
UPLOAD_WINDOW = 128 * 1024


class AgentConnection:
    def __init__(
        self,
        context: SandboxContext,
        stream: Stream,
        opened: Opened | None = None,
        received: bytes = b"",
    ) -> None:
        self._context, self._raw, self._opened = context, stream, opened
        guards = context.gate, context.throttle
        self._socket = GuardedStream(stream, *guards, "bytes_received", received)
        self._stream: Stream = self._socket
        """The innermost stream, which is TLS once a tunnel has been intercepted."""
        self._agent = Http1(self._socket)
        self._attempt = Attempt(context.session, None, opened)
        self._tunnel: Origin | None = None
        self._dialled: Dialled | None = None
        self._route: Route | None = None
        self._may_be_opaque = self._is_opaque = False
        self._keep_alive, self._exits = KeepAlive(context, self._socket), ExitStack()

    async def serve(self) -> None:
        with self._keep_alive.open(), self._socket:
            await self._serve()

    async def _serve(self) -> None:
        throttle = self._context.throttle
        try:
            with suppress(Unused), throttle.room() as room, self._exits:
                await room.take(CONNECTION_BYTES, connections=1)
                await throttle.wait_to_start()
                if isinstance(self._raw, ChannelStream):
                    self._raw.widen(UPLOAD_WINDOW)
                async with background(self._keep_alive.run()):
                    await self._serve_http1()
        except ProxyError as error:
            await refuse(self._context, self._agent, self._attempt, error)
        finally:
            self._context.log.ended(self._attempt)
            if self._dialled is not None:
                self._dialled.stream.close()
        self._stream.write_eof()
        await self._stream.drain()

    async def _serve_http1(self) -> None:
        while request := await self._next_request():
            if request.method == b"CONNECT" and self._tunnel is None:
                if not await self._open_tunnel(request):
                    return
                continue
            with self._keep_alive.in_use():
                if self._context.session.move:
                    self._agent.close_after_response()
                await self._context.throttle.spend("requests")
                await self._forward(self._agent, request)
            if not self._agent.is_reusable:
                return

    async def _next_request(self) -> Request | None:
        try:
            return await self._agent.request()
        except Malformed as error:
            raise malformed(error) from None

    async def _forward(self, agent: Exchange, request: Request) -> None:
        """The first request of a tunnel may use the connection that was dialled for the tunnel."""
        spare, self._dialled = self._dialled, None
        await ProxiedRequest(self._context, agent, spare).serve(request, self._tunnel, self._opened)

    async def _serve_http2(self, received: bytes) -> None:
        context, tasks, last_started = self._context, ConnectionTasks(), 0
        connection = Http2(self._stream, client=False, may_send=context.gate.wait)
        self._keep_alive.go_away = lambda: connection.go_away(last_started)

        async def serve(request: Request, stream: Http2Stream) -> None:
            nonlocal last_started
            await context.wait_to_start()
            if self._keep_alive.has_ended:
                return
            last_started = max(last_started, stream.number)
            try:
                with suppress(Fenced), self._keep_alive.in_use():
                    await self._forward(stream, request)
            except NotProcessed:
                stream.close(ErrorCodes.REFUSED_STREAM)

        async def on_request(stream: Http2Stream, request: Request) -> None:
            # Nothing is read during this wait, so streams that are reset at once cannot pile up.
            await context.throttle.spend("requests")
            stream.on_reset = tasks.start(partial(serve, request), stream).cancel

        try:
            await connection.run(context.pace, on_request, received)
        except Malformed as error:
            await context.deny(self._attempt, malformed(error))
        finally:
            await tasks.finish()

    async def _open_tunnel(self, request: Request) -> bool:
        """Handle a CONNECT. Return True if HTTP/1.1 follows; otherwise serve it to its end."""
        context = self._context
        try:
            destination = Destination.parse(request.target.decode())
            if request.has_body:
                raise ValueError
        except ValueError:
            why = "a CONNECT names host:port, and has no body"
            raise ProxyError("malformed_request", why) from None
        self._attempt.destination = destination
        route = self._route = await context.route(destination, self._attempt.program)
        self._exits.enter_context(context.open_work.rechecked(self._recheck_tunnel, self._attempt))
        if route.relayed:
            _require_no_middleware(route)
        self._may_be_opaque, host = not route.inspected, destination.host
        with self._keep_alive.in_use(is_request=False):
            await context.allow(self._attempt, Allowed(route.rule))
            # An uninspected server may speak first. Others are dialled once a request is allowed.
            server = None if route.inspected else await context.dial(route)
            self._dialled = None if server is None else Dialled(route, server)
            server_tls = (
                None if route.relayed else await context.credentials.server_tls_context(host)
            )
        await self._socket.send(b"HTTP/1.1 200 OK\r\n\r\n")
        self._agent.has_begun, self._tunnel = True, Origin(destination, tls=False)
        first, greeting = self._agent.unread, b""
        if server_tls is not None and not first:
            first, greeting = await _first_bytes(self._socket, server)
        if server_tls is not None and first.startswith(TLS_HANDSHAKE) and not greeting:
            self._stream = await self._intercept(server_tls, first)
            self._tunnel, first = Origin(destination, tls=True), await self._stream.receive()
        if server and not (server_tls and not greeting and _may_be_http(first)):
            self._is_opaque = True
            _require_no_middleware(self._route)
            with self._keep_alive.in_use():
                server = await context.upstreams.connect(route, self._tunnel.tls, False, server)
                sides = Side(self._stream, first), Side(server, greeting)
                await Relay(*sides, self._attempt, context.throttle).run()
            return False
        self._may_be_opaque = False
        context.log.ended(self._attempt)
        self._attempt = Attempt(context.session, destination, self._opened)
        if first.startswith(PREFACE):
            await self._serve_http2(first)
            return False
        self._agent = Http1(self._stream, first)
        return True

    async def _intercept(self, server_tls: ssl.SSLContext, received: bytes) -> TlsStream:
        await self._context.throttle.spend("requests", REQUESTS_PER_HANDSHAKE)
        try:
            return await TlsStream.start(self._socket, server_tls, None, received)
        except ssl.SSLError as error:
            if error.reason == "CALLBACK_FAILED":
                why = "the SNI names another host"
                raise ProxyError("request_authority_mismatch", why) from None
            why = f"the agent's TLS failed: {error.reason}"
            raise ProxyError("malformed_request", why) from None

    def _recheck_tunnel(self, revised: Revised) -> None:
        """Each request in a tunnel that carries HTTP is judged by itself."""
        if (old := self._route) is not None:
            new = self._route = revised.route(old)
            if new.relayed != old.relayed or (self._may_be_opaque and new.inspected):
                raise handled_differently()
            if self._is_opaque or new.relayed:
                _require_no_middleware(new)


def _require_no_middleware(route: Route) -> None:
    for name, middleware in route.middlewares:
        if middleware.on_error == "fail_closed":
            why = f"{name} failed: it cannot see into a tunnel that is not HTTP"
            raise ProxyError("middleware_failed", why, f"network_middlewares.{name}")


async def _first_bytes(client: Stream, server: Stream | None) -> tuple[bytes, bytes]:
    """Wait until either side sends, and return what each has sent."""
    if server is None:
        return await client.receive(), b""
    reads = [asyncio.create_task(stream.receive()) for stream in (client, server)]
    try:
        await asyncio.wait(reads, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for each in reads:
            each.cancel()
        await asyncio.gather(*reads, return_exceptions=True)
    first, greeting = (b"" if each.cancelled() else each.result() for each in reads)
    return first, greeting


def _may_be_http(first: bytes) -> bool:
    """Treat any text as HTTP, since a server may accept a request that does not look like one."""
    return first[:1].isspace() or b" " <= first[:1] < b"\x7f"
