"""Keep one sandbox's upstream connections for its later requests. No other sandbox uses them."""

import asyncio
import re
import time
from collections.abc import Awaitable, Callable
from typing import NamedTuple
from weakref import WeakValueDictionary

from cachetools import LRUCache

from coordinator.proxy.errors import ProxyError
from coordinator.proxy.http.http1 import Http1
from coordinator.proxy.http.http2 import Http2, Http2Stream, MaySend, Pace
from coordinator.proxy.http.messages import Response
from coordinator.proxy.policy.hosts import Destination
from coordinator.proxy.policy.routes import Route
from coordinator.proxy.policy.targets import DEFAULT_PORTS
from coordinator.proxy.supervisor.dialer import Dialer
from coordinator.proxy.wire.streams import ConnectionTasks, Stream
from coordinator.proxy.wire.tls import TlsStream

KEPT_S = 30.0
MAX_IDLE = 64
MAX_IDLE_HTTP2 = 16

Dial = Callable[[Route], Awaitable[Stream]]
Upstream = Http1 | Http2Stream

_SERVERS_TIMEOUT = re.compile(rb"timeout=([0-9]{1,6})")


class Origin(NamedTuple):
    destination: Destination
    tls: bool

    @property
    def usual_port(self) -> int:
        return DEFAULT_PORTS["https" if self.tls else "http"]

    @property
    def authority(self) -> bytes:
        """As a Host header gives it."""
        return str(self.destination).removesuffix(f":{self.usual_port}").encode()


class Dialled(NamedTuple):
    """A connection, and the route that it was dialled by."""

    route: Route
    stream: Stream


class Upstreams:
    """A name's addresses can change, and with them its endpoints. So a connection is used again
    only for requests that the same endpoints have judged."""

    def __init__(self, dialer: Dialer, dial: Dial, pace: Pace, may_send: MaySend) -> None:
        self._dialer, self._dial, self._pace, self._may_send = dialer, dial, pace, may_send
        self._idle: list[tuple[object, Http1, float]] = []
        """The most recently used is last. Each has its key, and the time until which it is kept."""
        self._shared: dict[Http2, object] = {}
        """Each with its key, or None if it takes no more requests."""
        self._readers, self._closed = ConnectionTasks(), False
        self._without_http2 = LRUCache[Origin, bool](MAX_IDLE)
        self._dialling = WeakValueDictionary[Origin, asyncio.Lock]()

    async def open(self, route: Route, tls: bool, http2: bool, spare: Dialled | None) -> Upstream:
        """Return an exchange, in HTTP/2 only if the agent speaks that and the upstream does too.

        `spare` is used or closed. Give each exchange back with `release`.
        """
        socket, key = None, _key(route, tls)
        if spare is not None and spare.stream.is_quiet and _key(spare.route, tls) == key:
            socket = spare.stream
        elif spare is not None:
            spare.stream.close()
        if http2 and (origin := Origin(route.destination, tls)) not in self._without_http2:
            async with self._dialling.setdefault(origin, asyncio.Lock()):
                if origin not in self._without_http2:
                    return await self._open_shared(route, tls, socket)
        now = time.monotonic()
        for place in range(len(self._idle) - 1, -1, -1) if socket is None else ():
            if self._idle[place][0] == key:
                _, connection, until = self._idle.pop(place)
                if now < until and connection.stream.is_quiet:
                    return connection
                connection.stream.close()
        return Http1(await self.connect(route, tls, False, socket))

    def release(self, route: Route, tls: bool, upstream: Upstream, answer: Response | None) -> None:
        if isinstance(upstream, Http2Stream):
            upstream.close()
        elif answer is None or self._closed or upstream.unread or not upstream.is_reusable:
            upstream.stream.close()
        else:
            # A request that crosses the server's close is lost, and may not be sent again.
            told = _SERVERS_TIMEOUT.search(answer.named.get(b"keep-alive", b""))
            kept_s = min(KEPT_S, int(told[1]) - 1) if told else KEPT_S
            self._idle.append((_key(route, tls), upstream, time.monotonic() + kept_s))
            if len(self._idle) > MAX_IDLE:
                self._idle.pop(0)[1].stream.close()

    async def connect(self, route: Route, tls: bool, http2: bool, socket: Stream | None) -> Stream:
        """Return a new connection, which is the caller's to close."""
        socket = socket or await self._dial(route)
        if not tls:
            return socket
        try:
            return await TlsStream.start(socket, self._dialer.tls[http2], route.destination.host)
        except BaseException as error:
            socket.close()
            if not isinstance(error, OSError):
                raise
            why = getattr(error, "verify_message", None) or "the handshake failed"
            raise ProxyError("upstream_failed", f"no TLS with {route.destination}: {why}") from None

    def close_idle(self) -> None:
        now, idle, self._idle = time.monotonic(), self._idle, []
        for key, connection, until in idle:
            if now < until and connection.stream.is_quiet:
                self._idle.append((key, connection, until))
            else:
                connection.stream.close()
        unused = [each for each in reversed(self._shared) if not each.open_streams]
        for number, shared in enumerate(unused):
            expired = number >= MAX_IDLE_HTTP2 or now > shared.idle_since + KEPT_S
            if expired or not shared.takes_streams or self._shared[shared] is None:
                del self._shared[shared]
                shared.close()

    def retire(self) -> None:
        """Use no present connection for a later request. Those that are in use go on."""
        self._shared = dict.fromkeys(self._shared)
        self._without_http2.clear()
        while self._idle:
            self._idle.pop()[1].stream.close()
        self.close_idle()

    def close(self) -> None:
        """Close every connection, or have it closed when its request gives it back."""
        self._closed = True
        self._readers.cancel()
        while self._idle:
            self._idle.pop()[1].stream.close()

    async def _open_shared(self, route: Route, tls: bool, socket: Stream | None) -> Upstream:
        for connection, key in self._shared.items():
            if key == _key(route, tls) and connection.has_room:
                if socket is not None:
                    socket.close()
                return connection.open()
        stream = await self.connect(route, tls, True, socket)
        # With no TLS there is no ALPN. The agent began in HTTP/2, so it knows that it is spoken.
        if isinstance(stream, TlsStream) and stream.protocol != "h2":
            self._without_http2[Origin(route.destination, tls)] = True
            return Http1(stream)
        self.close_idle()
        connection = Http2(stream, client=True, tls=tls, may_send=self._may_send)
        self._shared[connection] = _key(route, tls)
        self._readers.start(lambda each: each.run(self._pace), connection)
        if self._closed:
            self._readers.cancel()
        return connection.open()


def _key(route: Route, tls: bool) -> object:
    return route.destination, tls, route.endpoints
