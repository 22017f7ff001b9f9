"""Multiplex byte streams over the one connection between a runtime and its supervisor.

A frame is a kind in 1 byte, a stream's number in 4 and a value in 4. Only `DATA` has a payload, and
its value is the payload's length. The runtime numbers its streams from 1, and the supervisor its
own from 2**31. Each direction of each stream has its own window, so one that stalls holds up no
other, and the receiver's buffer is bounded. A supervisor sends `CREDIT` before it acts on a stream.
"""

import asyncio
import struct
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress

from coordinator.proxy.wire.streams import BufferedStream, Signal, Stream

PROTOCOL = "coordinator-channel/2"
"""Its name in ALPN. Release 0.1.0 names none, and speaks HTTP/2."""
MAX_STREAMS = 4096
FIRST_WINDOW = 16 * 1024
MAX_WINDOW = 1024 * 1024
FRAMES_PER_TURN = 128

OPEN, DATA, END, RESET, CREDIT, PING, PONG = range(7)
_HEADER = struct.Struct("!BII")
_NUMBERS_EACH = 2**31

Pace = Callable[[], Awaitable[None]]


class ChannelStream(BufferedStream):
    def __init__(self, channel: "Channel", number: int) -> None:
        super().__init__()
        self._channel, self.number = channel, number
        self._window = self._peer_credit = self._credit = FIRST_WINDOW
        self._unsent: deque[bytes | memoryview] = deque()
        self._all_sent: asyncio.Event | None = None
        self._ending = self._ended = self._reset = False
        self.was_accepted = False
        self._on_closed = Signal()
        self.on_reset: Callable[[], object] | None = None

    @property
    def is_closed(self) -> bool:
        """Whether nothing more can arrive or be sent. What has arrived may still be unread."""
        return self._reset or (self._ended and self.inbox.ended)

    @property
    def is_blocked(self) -> bool:
        return bool(self._unsent) or self._channel.transport.is_blocked

    async def wait_closed(self) -> None:
        while not self.is_closed:
            await self._on_closed.wait()

    def accept(self) -> None:
        """Tell the peer that this stream can no longer be given to another supervisor."""
        self._channel.put(CREDIT, self.number)

    def widen(self, window: int) -> None:
        """Let the peer send this many bytes ahead of the reader."""
        self._window = window
        self._grant(window - self._peer_credit - len(self.inbox.data))

    def take(self) -> bytes:
        data = self.inbox.take()
        if 2 * self._peer_credit <= self._window:
            self._grant(self._window - self._peer_credit)
        return data

    def write(self, data: bytes) -> None:
        if self._reset or self._ending:
            raise ConnectionResetError("the stream is closed")
        if len(data) <= self._credit and not self._unsent:
            self._credit -= len(data)
            self._channel.put(DATA, self.number, len(data), data)
        else:
            self._unsent.append(memoryview(data))
            self._send_some()

    async def drain(self) -> None:
        while self._unsent:
            self._all_sent = self._all_sent or asyncio.Event()
            await self._all_sent.wait()
            if self._reset:
                raise ConnectionResetError("the stream is closed")
        await self._channel.transport.drain()

    def write_eof(self) -> None:
        self._ending = True
        self._send_some()

    def close(self) -> None:
        if not self.is_closed:
            self._channel.put(RESET, self.number)
        self.on_reset = None
        self.was_reset()

    def arrived(self, data: bytes) -> None:
        self._peer_credit -= len(data)
        if self._peer_credit < 0 or self.inbox.ended:
            raise ConnectionError("the peer sent more than a stream's window")
        self.inbox.put(data)

    def credited(self, size: int) -> None:
        self._credit, self.was_accepted = self._credit + size, True
        if self._credit > MAX_WINDOW:
            raise ConnectionError("the peer's window is too large")
        self._send_some()

    def peer_ended(self) -> None:
        self.inbox.end()
        self._forget_if_closed()

    def was_reset(self) -> None:
        self._reset = True
        self._unsent.clear()
        self.inbox.end(ConnectionResetError("the stream is closed"))
        self._send_some()
        if self.on_reset is not None:
            asyncio.get_running_loop().call_soon(self.on_reset)

    def _grant(self, size: int) -> None:
        if size > 0 and not self.inbox.ended:
            self._peer_credit += size
            self._channel.put(CREDIT, self.number, size)

    def _send_some(self) -> None:
        while self._unsent and self._credit:
            data = self._unsent.popleft()
            if len(data) > self._credit:
                self._unsent.appendleft(data[self._credit :])
                data = data[: self._credit]
            self._credit -= len(data)
            self._channel.put(DATA, self.number, len(data), data)
        if self._unsent:
            return
        if self._all_sent is not None:
            self._all_sent.set()
            self._all_sent = None
        if self._ending and not (self._ended or self._reset):
            self._ended = True
            self._channel.put(END, self.number)
        self._forget_if_closed()

    def _forget_if_closed(self) -> None:
        if self.is_closed:
            self._channel.streams.pop(self.number, None)
            self._on_closed.wake()


class Channel:
    def __init__(self, transport: Stream, *, is_supervisor: bool, received: bytes = b"") -> None:
        self._is_supervisor, self._received = is_supervisor, received
        self.transport, self._loop = transport, asyncio.get_running_loop()
        self.streams: dict[int, ChannelStream] = {}
        self.last_read_at = self._loop.time()
        self.pings_unanswered = 0
        """How many were sent while it waited for the peer, from which it has read nothing since."""
        self._unsent: list[bytes | memoryview] = []
        self._partial_header, self._last_number = b"", 0
        self._payload_left, self._payload_for = 0, 0
        self._closed = self._waiting_for_peer = False

    def open(self) -> ChannelStream:
        first = _NUMBERS_EACH if self._is_supervisor else 0
        number = first + (self._last_number + 1) % _NUMBERS_EACH
        while number in self.streams:
            number = first + (number + 1) % _NUMBERS_EACH
        self._last_number = number
        self.put(OPEN, number)
        return self._add(number)

    def ping(self) -> None:
        self.pings_unanswered += self._waiting_for_peer
        self.put(PING, 0)

    def put(self, kind: int, number: int, value: int = 0, data: bytes | memoryview = b"") -> None:
        """Queue a frame. All that one pass of the event loop queues is written together."""
        if not self._unsent:
            self._loop.call_soon(self.flush)
        self._unsent += _HEADER.pack(kind, number, value), data

    def flush(self) -> None:
        data, self._unsent = b"".join(self._unsent), []
        with suppress(OSError):  # `run` reports it
            self.transport.write(data)

    async def run(
        self, on_stream: Callable[[ChannelStream], Awaitable[None]], pace: Pace | None = None
    ) -> None:
        """Read until an `OSError` is raised.

        The supervisor reads nothing while a callback waits, or while the runtime does not read. The
        runtime always reads, so the two cannot wait for each other.
        """
        try:
            while True:
                self._waiting_for_peer = True
                if self._is_supervisor:
                    await self.transport.drain()
                data, self._received = self._received or await self.transport.receive(), b""
                if not data:
                    raise ConnectionResetError("it hung up")
                self._waiting_for_peer, self.pings_unanswered = False, 0
                self.last_read_at = self._loop.time()
                data, at = self._partial_header + data, 0
                while at >= 0:
                    at, opened = self._read(data, at)
                    for stream in opened:
                        await on_stream(stream)
                    if pace is not None and len(data) > _HEADER.size:  # a pong is no tenant's work
                        await pace()
        finally:
            self._closed = True
            for stream in list(self.streams.values()):
                stream.was_reset()

    def _read(self, data: bytes, at: int) -> tuple[int, list[ChannelStream]]:
        """Read some frames. Return where to go on, or -1 at the end, and the new streams."""
        opened: list[ChannelStream] = []
        for _ in range(FRAMES_PER_TURN):
            if self._payload_left:
                payload = data[at : at + self._payload_left]
                at, self._payload_left = at + len(payload), self._payload_left - len(payload)
                if payload and (stream := self.streams.get(self._payload_for)):
                    stream.arrived(payload)
            if len(data) - at < _HEADER.size:
                self._partial_header = data[at:]
                return -1, opened
            kind, number, value = _HEADER.unpack_from(data, at)
            at += _HEADER.size
            if kind == DATA:
                self._payload_left, self._payload_for = value, number
            elif kind == OPEN:
                is_own = (number >= _NUMBERS_EACH) == self._is_supervisor
                if is_own or number in self.streams or len(self.streams) >= MAX_STREAMS:
                    raise ConnectionError("the peer opened a stream that it may not")
                opened.append(self._add(number))
            else:
                self._control(kind, self.streams.get(number), value)
        return at, opened

    def _control(self, kind: int, stream: ChannelStream | None, value: int) -> None:
        if kind > PONG:
            raise ConnectionError("the peer sent a frame of an unknown kind")
        if kind == PING and not self.transport.is_blocked:  # otherwise data answers it
            self.put(PONG, 0)
        elif stream is None:
            return
        elif kind == CREDIT:
            stream.credited(value)
        elif kind == END:
            stream.peer_ended()
        elif kind == RESET:
            stream.was_reset()

    def _add(self, number: int) -> ChannelStream:
        stream = self.streams[number] = ChannelStream(self, number)
        if self._closed:
            stream.was_reset()
        return stream
