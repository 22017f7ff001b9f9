"""HTTP/2, as a client or a server, with h2. Each stream is one exchange."""

import asyncio
import re
import time
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from h2 import events
from h2.config import H2Configuration
from h2.errors import ErrorCodes
from h2.exceptions import H2Error
from h2.settings import SettingCodes, Settings

from coordinator.proxy.http.h2_connection import BoundedConnection
from coordinator.proxy.http.messages import (
    MAX_HEAD_BYTES,
    MAX_HEADERS,
    TARGET,
    TOKEN,
    VALUE,
    Exchange,
    Headers,
    Malformed,
    NotProcessed,
    Request,
    Response,
)
from coordinator.proxy.wire.streams import Inbox, Signal, Stream

PREFACE = b"PRI * HTTP/2.0"
MAX_STREAMS = 100
STREAM_WINDOW = 128 * 1024
CONNECTION_WINDOW = 2**30
"""So large that only the streams' own windows ever fill."""
MAX_INTERIM_HEADS = 16
FRAMES_PER_TURN = 16
SMALL_FRAME_BYTES = 1024
SMALL_FRAMES_PER_REQUEST = 32
HEADER_BYTES_PER_REQUEST = 8192
ENCODED_BYTES_PER_REQUEST = 512
"""Each of these costs about as much time as a request does."""
LAST_STREAM = 2**30

_PREFACE_BYTES, _FRAME_HEADER_BYTES = 24, 9
_HEADERS, _PUSH_PROMISE, _CONTINUATION = 1, 5, 9
_IS_TOKEN, _IS_TARGET, _IS_VALUE = (re.compile(each).fullmatch for each in (TOKEN, TARGET, VALUE))


class Http2Stream(Exchange):
    def __init__(self, connection: "Http2", number: int = 0) -> None:
        """A client's stream gets its number when it sends its head."""
        self._connection, self._h2, self.number = connection, connection.h2, number
        self.inbox, self.writable = Inbox(), Signal()
        self.heads: deque[Response] = deque()
        self.arrived_trailers: Headers = []
        self.on_reset: Callable[[], object] | None = None
        self._head: Request | Response | None = None
        self._failure: OSError | None = None
        self._all_sent = self.ignores_body = False

    def take(self) -> bytes:
        if (data := self.inbox.take()) and not self.inbox.ended:
            self._connection.consumed(self.number, len(data))
        elif data:
            self._connection.consumed(0, len(data))
        if self.inbox.ended and self.inbox.failure is None:
            self.trailers = self.arrived_trailers
        return data

    async def wait(self) -> None:
        await self.inbox.wait()

    async def response(self) -> Response:
        while not self.heads:
            if self.inbox.ended:
                raise self.inbox.failure or Malformed("it ends too early")
            await self.inbox.changed.wait()
        return self.heads.popleft()

    def ignore_the_rest(self) -> None:
        self._connection.consumed(0, len(self.inbox.data))
        self.inbox.data, self.ignores_body = b"", True

    def widen(self, size: int) -> None:
        """Let the peer send this many more bytes ahead of the reader."""
        with suppress(H2Error, KeyError):  # the stream has ended
            self._h2.increment_flow_control_window(size, self.number)
        self._connection.flush_soon()

    def start(self, head: Request | Response) -> None:
        self._head = head

    async def send(self, data: bytes = b"", trailers: Headers | None = None) -> None:
        await self._until_it_may_send()
        h2, ends = self._h2, trailers == []
        try:
            if self._head is not None:
                self._send_head(self._head, ends and not data)
                ends = ends and bool(data)
            at = 0
            while at < len(data):
                room = min(h2.local_flow_control_window(self.number), h2.max_outbound_frame_size)
                if room > 0:
                    piece, at = data[at : at + room], at + room
                    h2.send_data(self.number, piece, end_stream=ends and at >= len(data))
                    continue
                self._connection.flush()
                await self.writable.wait()
                await self._until_it_may_send()
            if trailers:
                h2.send_headers(self.number, trailers, end_stream=True)
            elif ends and not data:
                h2.end_stream(self.number)
        except H2Error:
            raise ConnectionResetError("the stream is closed") from None
        self._all_sent = trailers is not None
        self._connection.flush()
        await self._connection.stream.drain()

    def close(self, code: ErrorCodes | None = None) -> None:
        """Reset the stream, unless it has ended in both directions."""
        self._connection.open_streams.discard(self)
        if self._connection.streams.pop(self.number, None) is None:
            return
        if code is None:
            answered = self._all_sent and not self._h2.config.client_side
            code = ErrorCodes.NO_ERROR if answered else ErrorCodes.CANCEL
        if not (self._all_sent and self.inbox.ended):
            with suppress(H2Error):
                self._h2.reset_stream(self.number, code)
        self._connection.consumed(0, len(self.inbox.data))
        self._connection.flush()
        self._connection.stream_closed()

    def failed(self, failure: OSError) -> None:
        self._failure = failure
        self.inbox.end(failure)
        self.writable.wake()
        if self.on_reset is not None:
            asyncio.get_running_loop().call_soon(self.on_reset)

    async def _until_it_may_send(self) -> None:
        """A frame that has been made cannot be recalled, since other streams' frames follow it."""
        if self._connection.may_send is not None:
            await self._connection.may_send()
        if self._failure is not None:
            raise self._failure

    def _send_head(self, head: Request | Response, ends: bool) -> None:
        self._head, fields = None, head.headers
        if isinstance(head, Request):
            if not self._connection.takes_streams:
                raise NotProcessed
            self.number = self._h2.get_next_available_stream_id()
            self._connection.streams[self.number] = self
            first = [(b":method", head.method), (b":scheme", self._connection.scheme)]
            first += (b":authority", head.named[b"host"]), (b":path", head.target)
            fields = [field for field in fields if field[0].lower() != b"host"]
        else:
            first = [(b":status", b"%d" % head.status)]
        self.has_begun = isinstance(head, Request) or head.status >= 200
        self._h2.send_headers(self.number, first + fields, end_stream=ends)


MaySend = Callable[[], Awaitable[None]]
"""Waits for as long as no stream may send."""
OnRequest = Callable[[Http2Stream, Request], Awaitable[None]]
Pace = Callable[[float], Awaitable[None]]
"""Is given the work done, as a number of requests, and waits until more is allowed."""


class Http2:
    def __init__(
        self, stream: Stream, *, client: bool, tls: bool = True, may_send: MaySend | None = None
    ) -> None:
        self.may_send = may_send
        self.stream, self.scheme = stream, b"https" if tls else b"http"
        # The proxy has checked every field that it sends.
        config = H2Configuration(client, header_encoding=None, validate_outbound_headers=False)
        self.h2 = BoundedConnection(config)
        limits = {
            SettingCodes.MAX_CONCURRENT_STREAMS: MAX_STREAMS,
            SettingCodes.MAX_HEADER_LIST_SIZE: MAX_HEAD_BYTES,
            SettingCodes.INITIAL_WINDOW_SIZE: STREAM_WINDOW,
            SettingCodes.ENABLE_PUSH: 0,
        }
        self.h2.local_settings = Settings(client, limits)
        self.h2.initiate_connection()
        self.h2.increment_flow_control_window(CONNECTION_WINDOW)
        self.streams: dict[int, Http2Stream] = {}
        self.open_streams: set[Http2Stream] = set()
        """A client's streams, with those that have no number yet."""
        self.idle_since = time.monotonic()
        self._going_away = self._flushing = False
        self._consumed = self._block_bytes = 0
        self._frame_left = 0 if client else _PREFACE_BYTES

    @property
    def takes_streams(self) -> bool:
        return not self._going_away and self.h2.highest_outbound_stream_id < LAST_STREAM

    @property
    def has_room(self) -> bool:
        most = min(self.h2.remote_settings.max_concurrent_streams, MAX_STREAMS)
        return self.takes_streams and len(self.open_streams) < most

    def open(self) -> Http2Stream:
        self.open_streams.add(stream := Http2Stream(self))
        return stream

    def close(self) -> None:
        self.stream.close()

    def go_away(self, last_stream: int) -> None:
        """Tell the client that no later stream was processed, so that it may send those again."""
        with suppress(H2Error):
            self.h2.close_connection(last_stream_id=last_stream)
        self.flush()

    def stream_closed(self) -> None:
        self.idle_since = time.monotonic()

    def consumed(self, number: int, size: int) -> None:
        """Let the peer send as much again: on the connection, and on any stream that is named."""
        self._consumed += size
        with suppress(H2Error, KeyError):  # the stream or the connection has ended
            if self._consumed > CONNECTION_WINDOW // 4:
                self.h2.increment_flow_control_window(self._consumed)
                self._consumed = 0
            if number and size:
                self.h2.increment_flow_control_window(size, number)
        self.flush_soon()

    def flush(self) -> None:
        self._flushing = False
        if data := self.h2.data_to_send():
            with suppress(OSError):  # `run` reports it
                self.stream.write(data)

    def flush_soon(self) -> None:
        if not self._flushing:
            self._flushing = True
            asyncio.get_running_loop().call_soon(self.flush)

    async def run(self, pace: Pace, on_request: OnRequest | None = None, data: bytes = b"") -> None:
        """Read until the peer closes. `data` has been received already."""
        try:
            self.flush()
            while True:
                at = 0
                while (turn := self._next_turn(data, at))[0] > at:
                    await pace(turn[1] + await self._read(data[at : turn[0]], on_request))
                    at = turn[0]
                self.flush()
                await self.stream.drain()
                if not (more := await self.stream.receive()):
                    return
                data = data[at:] + more
        except (H2Error, ValueError, Malformed):
            self.flush()
            raise Malformed("it is not HTTP/2 within the limits") from None
        finally:
            self._going_away = True
            for stream in self.streams.values():
                stream.failed(ConnectionResetError("it hung up"))

    def _next_turn(self, data: bytes, at: int) -> tuple[int, float]:
        """Return where the next few frames end, and their cost. One block of headers ends a turn.

        A few bytes of headers can unpack to many, so the number of bytes does not bound the work.
        """
        cost, is_last = 0.0, False
        for _ in range(FRAMES_PER_TURN):
            skipped = min(self._frame_left, len(data) - at)
            at, self._frame_left = at + skipped, self._frame_left - skipped
            if is_last or self._frame_left or len(data) - at < _FRAME_HEADER_BYTES:
                break
            size, kind = int.from_bytes(data[at : at + 3]), data[at + 3]
            if is_last := kind in (_HEADERS, _PUSH_PROMISE, _CONTINUATION):
                self._block_bytes = size + (self._block_bytes if kind == _CONTINUATION else 0)
                cost += size // ENCODED_BYTES_PER_REQUEST
            # h2 would gather all of either before it looked at the size.
            if size > self.h2.max_inbound_frame_size or self._block_bytes > MAX_HEAD_BYTES:
                raise ValueError
            self._frame_left = _FRAME_HEADER_BYTES + size
            cost += (size < SMALL_FRAME_BYTES) / SMALL_FRAMES_PER_REQUEST
        return at, cost

    async def _read(self, data: bytes, on_request: OnRequest | None) -> float:
        """Return the cost of the headers among these frames."""
        size, opened = 0, list[tuple[Http2Stream, Request]]()
        for event in self.h2.receive_data(data):
            size += sum(len(name) + len(value) for name, value in getattr(event, "headers", ()))
            opened += filter(None, [self._handle(event)])
        for stream, request in opened:
            if on_request is not None:
                await on_request(stream, request)
        return size // HEADER_BYTES_PER_REQUEST

    def _handle(self, event: events.Event) -> tuple[Http2Stream, Request] | None:
        stream = self.streams.get(getattr(event, "stream_id", 0))
        if isinstance(event, events.DataReceived):
            stream = None if stream is None or stream.ignores_body else stream
            kept = event.data if stream else b""
            if stream and kept:
                stream.inbox.put(kept)
            if padding := event.flow_controlled_length - len(kept):
                self.consumed(event.stream_id if stream else 0, padding)
        elif isinstance(event, events.RequestReceived):
            request = _request(event.headers, has_body=event.stream_ended is None)
            stream = self.streams[event.stream_id] = Http2Stream(self, event.stream_id)
            return stream, request
        elif isinstance(event, events.WindowUpdated | events.RemoteSettingsChanged):
            for each in [stream] if stream else self.streams.values():
                each.writable.wake()
        elif isinstance(event, events.ConnectionTerminated):
            self._going_away = True
            for number, each in self.streams.items():
                if self.h2.config.client_side and number > (event.last_stream_id or 0):
                    each.failed(NotProcessed())
        elif stream is not None:
            _handle_on(stream, event)
        return None


def _handle_on(stream: Http2Stream, event: events.Event) -> None:
    if isinstance(event, events.ResponseReceived | events.InformationalResponseReceived):
        pseudo, headers = _split(event.headers)
        if not 100 <= (status := int(pseudo[b":status"])) <= 999 or status == 101:
            raise ValueError
        if len(stream.heads) > MAX_INTERIM_HEADS:
            raise ValueError
        stream.heads.append(Response(status, headers))
        stream.inbox.changed.wake()
    elif isinstance(event, events.TrailersReceived):
        stream.arrived_trailers = _split(event.headers)[1]
    elif isinstance(event, events.StreamEnded):
        stream.inbox.end()
    elif isinstance(event, events.StreamReset):
        refused = event.error_code == ErrorCodes.REFUSED_STREAM and not stream.inbox.ended
        stream.failed(NotProcessed() if refused else ConnectionResetError("the stream was reset"))


def _request(fields: Any, has_body: bool) -> Request:
    pseudo, headers = _split(fields)
    method, target = pseudo.get(b":method", b""), pseudo.get(b":path", b"*")
    if not (_IS_TOKEN(method) and _IS_TARGET(target)):
        raise ValueError
    if b":authority" in pseudo and all(name != b"host" for name, _ in headers):
        headers.insert(0, (b"host", pseudo[b":authority"]))
    request = Request(method, target, headers, has_body)
    if request.length() and not has_body:  # h2 compares the two only once data arrives
        raise ValueError
    return request


def _split(fields: Any) -> tuple[dict[bytes, bytes], Headers]:
    """Raise `ValueError` for a field that HTTP/1.1, which may carry it on, would read otherwise."""
    pseudo, headers = {}, []
    for name, value in fields:
        if name.startswith(b":"):
            pseudo[name] = value
        elif _IS_TOKEN(name):
            headers.append((name, value))
        else:
            raise ValueError
        if len(headers) > MAX_HEADERS or not _IS_VALUE(value):
            raise ValueError
    return pseudo, headers
