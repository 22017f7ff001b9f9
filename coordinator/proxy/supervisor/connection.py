"""One connection of an agent's, from its first request to its end.

It has at most one upstream connection, which is its own and is closed with it.
"""

import asyncio
import ssl
import time
from contextlib import suppress

import h11
from anyio.abc import ByteStream
from anyio.streams.buffered import BufferedByteStream
from anyio.streams.tls import TLSStream

from coordinator.proxy.policy.hosts import Destination
from coordinator.proxy.policy.rules import Allowed, Route
from coordinator.proxy.refusals import Refusal
from coordinator.proxy.supervisor import requests
from coordinator.proxy.supervisor.context import Context, Governed
from coordinator.proxy.supervisor.decisions import Attempt
from coordinator.proxy.supervisor.exchange import exchange
from coordinator.proxy.supervisor.peers import Peer
from coordinator.proxy.wire.streams import GONE, splice
from coordinator.proxy.wire.tls import HANDSHAKE_S
from coordinator.tasks import background

TLS_HANDSHAKE = 0x16
REQUESTS_PER_HANDSHAKE = 9
"""What intercepting a connection costs, beyond the one request that opening it does."""
GOODBYE_S = 0.05


class Connection:
    def __init__(self, context: Context, stream: ByteStream) -> None:
        self._context, self._socket = context, Governed(context, stream)
        self._agent = Peer(self._socket, h11.SERVER)
        self._attempt = Attempt()
        self._tunnel: Destination | None = None
        self._tls = False
        self._dialled: BufferedByteStream | None = None
        self._upstream: tuple[Destination, bool, Peer] | None = None

    async def serve(self) -> None:
        try:
            with self._context.share.connection():
                await self._context.share.first_turn()
                async with background(self._close_when_idle()):
                    await self._converse()
        except Refusal as refusal:
            await self._refuse(refusal)
        except h11.RemoteProtocolError:  # whose message would quote the request
            await self._refuse(Refusal("malformed_request", "it is not HTTP/1.1 within the limits"))
        finally:
            await self._hang_up()
        if isinstance(self._agent.stream, TLSStream):
            with suppress(*GONE):
                async with asyncio.timeout(GOODBYE_S):
                    await self._agent.stream.unwrap()
        await self._socket.send_eof()

    async def _converse(self) -> None:
        while isinstance(request := await self._next_request(), h11.Request):
            if request.method == b"CONNECT" and self._tunnel is None:
                if not await self._open_tunnel(request):
                    return
                continue
            await self._forward(request)
            if not (self._agent.reuse() and self._upstream and self._upstream[2].reuse()):
                return

    async def _next_request(self) -> object:
        async def end_with_the_upstream(upstream: Peer) -> None:
            """So the agent does not send its next request down a connection that has closed."""
            if not upstream.http.trailing_data[0]:
                await upstream.stream.receive()
            raise ConnectionError("the upstream spoke out of turn")

        self._attempt = Attempt(self._tunnel)
        if self._upstream is None:
            return await self._agent.next()
        async with background(end_with_the_upstream(self._upstream[2])):
            return await self._agent.next()

    async def _forward(self, request: h11.Request) -> None:
        context = self._context
        await context.share.spend("requests")
        asked = requests.understand(request, self._tunnel, self._tls)
        self._attempt = asked.attempt
        route = await context.route(asked.destination)
        verdict = await requests.judge(context, route, asked)
        await context.addresses(route)
        outgoing, masker = await requests.rewrite(context, asked)
        await context.note(self._attempt, verdict)
        if self._upstream is None or self._upstream[:2] != (asked.destination, asked.tls):
            if self._upstream is not None:
                await self._hang_up()
            stream = await self._reach(route, asked.tls)
            self._upstream = asked.destination, asked.tls, Peer(stream, h11.CLIENT)
        await exchange(self._agent, self._upstream[2], outgoing, masker)

    async def _open_tunnel(self, request: h11.Request) -> bool:
        """Returns whether requests follow. Otherwise it has relayed the bytes to their end."""
        context = self._context
        try:
            destination = Destination.parse(request.target.decode("latin-1"))
            if not isinstance(await self._agent.next(), h11.EndOfMessage):
                raise ValueError
        except ValueError:
            raise Refusal(
                "malformed_request", "a CONNECT names host:port, and has no body"
            ) from None
        self._attempt = Attempt(destination)
        route = await context.route(destination)
        await context.addresses(route)
        await context.note(self._attempt, Allowed(route.rule))
        # Only where it may speak first is the upstream dialled before a request has been allowed.
        server = None if route.inspected else await self._dial(route)
        server_tls = None if route.relayed else await context.vault.server_context(destination.host)
        await self._agent.send(h11.Response(status_code=200, headers=[], reason=b"OK"))
        client, self._tunnel = self._agent.rest(), destination
        inner: ByteStream = self._socket
        first = None if server_tls is None else await _first_byte(client, server)
        if server_tls is not None and first == TLS_HANDSHAKE:
            inner = await self._intercept(client, server_tls)
            client, self._tls = BufferedByteStream(inner), True
            first = await _first_byte(client, None)
        if route.inspected or (first is not None and _may_be_http(first)):
            self._agent = Peer(inner, h11.SERVER)
            self._agent.http.receive_data(client.buffer)
            return True
        await splice(client, await self._reach(route, self._tls))
        return False

    async def _intercept(self, client: ByteStream, server_tls: ssl.SSLContext) -> TLSStream:
        await self._context.share.spend("requests", REQUESTS_PER_HANDSHAKE)
        try:
            async with asyncio.timeout(HANDSHAKE_S):
                return await TLSStream.wrap(
                    client, server_side=True, ssl_context=server_tls, standard_compatible=False
                )
        except ssl.SSLError as error:
            if error.reason == "CALLBACK_FAILED":
                raise Refusal("request_authority_mismatch", "the SNI names another host") from None
            raise Refusal("malformed_request", f"the agent's TLS failed: {error.reason}") from None

    async def _dial(self, route: Route) -> BufferedByteStream:
        if self._dialled is None:
            context = self._context
            addresses = await context.addresses(route)
            context.check()
            socket = await context.dialer.dial(route, addresses)
            self._dialled = BufferedByteStream(Governed(context, socket))
        return self._dialled

    async def _reach(self, route: Route, tls: bool) -> ByteStream:
        socket, (host, _) = await self._dial(route), route.destination
        if not tls:
            return socket
        try:
            async with asyncio.timeout(HANDSHAKE_S):
                verifying = self._context.dialer.tls
                return await TLSStream.wrap(
                    socket, hostname=host, ssl_context=verifying, standard_compatible=False
                )
        except GONE as error:
            why = getattr(error, "verify_message", None) or "the handshake failed"
            raise Refusal("upstream_failed", f"no TLS with {route.destination}: {why}") from None

    async def _hang_up(self) -> None:
        dialled, self._dialled, self._upstream = self._dialled, None, None
        if dialled is not None:
            await dialled.aclose()

    async def _refuse(self, refusal: Refusal) -> None:
        """The agent is answered only if a response can still begin."""
        begun = self._agent.http.our_state not in (h11.IDLE, h11.SEND_RESPONSE)
        if refusal.code != "upstream_failed":  # that is no decision, and the allow is on record
            await self._context.note(self._attempt, refusal)
        if begun:
            raise ConnectionError(refusal.detail)
        await self._agent.stream.send(refusal.response())

    async def _close_when_idle(self) -> None:
        left_s = self._context.idle_s
        while left_s > 0:
            await asyncio.sleep(left_s)
            left_s = self._socket.used_at + self._context.idle_s - time.monotonic()
        raise TimeoutError


async def _first_byte(client: BufferedByteStream, server: BufferedByteStream | None) -> int | None:
    """The client's, which is left unread. None if the server speaks first."""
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
    """Any text at all, since a server may accept a request that looks like none."""
    return first < 0x7F and (first >= 0x20 or chr(first).isspace())
