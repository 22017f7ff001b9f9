"""Multiplex byte streams over one connection with HTTP/2. The runtime opens the streams.

Each stream has its own window, so one that stalls holds up no other, and what it can make the
receiver buffer is bounded.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

import anyio
from anyio.abc import ByteStream
from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.errors import ErrorCodes
from h2.exceptions import H2Error
from h2.settings import SettingCodes

from coordinator.tasks import background

MAX_STREAMS = 4096
STREAM_WINDOW = 65_535
MAX_UNSENT_ACK_BYTES = 1024 * 1024
"""Limits what is queued for a peer that sends and does not read."""

_OPEN = [(":method", "POST"), (":authority", "sandbox"), (":scheme", "https"), (":path", "/v1")]


class Stream(ByteStream):
    def __init__(self, channel: "Channel", number: int) -> None:
        self._channel, self._h2, self.number = channel, channel.h2, number
        self._unread = bytearray()
        self._peer_ended = self._ended = self._reset = False
        self._readable, self.writable = asyncio.Event(), asyncio.Event()
        self.closed = asyncio.Event()
        """Nothing more can arrive or be sent, though what has arrived may still be unread."""
        self.on_reset: Callable[[], object] | None = None

    async def receive(self, max_bytes: int = 65536) -> bytes:
        while not self._unread:
            if self._peer_ended or self._reset:
                raise anyio.EndOfStream if self._peer_ended else anyio.BrokenResourceError
            self._readable.clear()
            await self._readable.wait()
        data = bytes(self._unread[:max_bytes])
        del self._unread[:max_bytes]
        self._channel.consumed(self.number, len(data))
        return data

    async def send(self, item: bytes) -> None:
        rest = memoryview(item)
        while rest:
            if self._ended or self._reset:
                raise anyio.BrokenResourceError
            try:
                while rest and (room := self._h2.local_flow_control_window(self.number)) > 0:
                    size = min(room, self._h2.max_outbound_frame_size)
                    self._h2.send_data(self.number, bytes(rest[:size]))
                    rest = rest[size:]
            except H2Error:
                raise anyio.BrokenResourceError from None
            self.writable.clear()
            await self._channel.flushed()
            if rest:
                await self.writable.wait()

    async def send_eof(self) -> None:
        if not (self._ended or self._reset):
            self._ended = True
            with suppress(H2Error):
                self._h2.end_stream(self.number)
            self._channel.flush_soon()
            self._wake()

    async def aclose(self) -> None:
        if not self.closed.is_set():
            with suppress(H2Error):
                self._h2.reset_stream(self.number, ErrorCodes.CANCEL)
            self._channel.flush_soon()
        self._channel.consumed(self.number, len(self._unread))
        self._unread.clear()
        self.on_reset = None
        self.was_reset()

    def arrived(self, data: bytes) -> None:
        self._unread += data
        self._readable.set()

    def peer_ended(self) -> None:
        self._peer_ended = True
        self._wake()

    def was_reset(self) -> None:
        self._reset = True
        self._wake()
        if self.on_reset is not None:
            asyncio.get_running_loop().call_soon(self.on_reset)

    def _wake(self) -> None:
        self._readable.set()
        self.writable.set()
        if self._reset or (self._ended and self._peer_ended):
            self._channel.streams.pop(self.number, None)
            self.closed.set()


class Channel:
    def __init__(self, transport: ByteStream, *, opens: bool) -> None:
        self._transport = transport
        self.h2 = H2Connection(H2Configuration(client_side=opens, header_encoding=None))
        self.h2.MAX_CLOSED_STREAMS = MAX_STREAMS
        self.h2.local_settings[SettingCodes.MAX_CONCURRENT_STREAMS] = MAX_STREAMS
        self.h2.local_settings[SettingCodes.ENABLE_PUSH] = 0
        self.h2.local_settings.acknowledge()
        self.h2.initiate_connection()
        # So large that only the streams' own windows ever fill.
        self.h2.increment_flow_control_window(4 * MAX_STREAMS * STREAM_WINDOW)
        self.streams: dict[int, Stream] = {}
        self.last_read_at = asyncio.get_running_loop().time()
        self._unsent, self._ack_bytes = bytearray(), 0
        self._to_send, self._sent = asyncio.Event(), asyncio.Event()
        self._closed = False
        self.pings_unanswered = 0
        """How many were sent while it waited to read, and has read nothing since."""
        self._waiting_to_read = False

    def open(self) -> Stream:
        try:
            number = self.h2.get_next_available_stream_id()
            self.h2.send_headers(number, _OPEN)
        except H2Error:
            raise anyio.BrokenResourceError from None
        return self._add(number)

    def ping(self) -> None:
        self.pings_unanswered += self._waiting_to_read
        with suppress(H2Error):
            self.h2.ping(bytes(8))
        self.flush_soon()

    def consumed(self, number: int, size: int) -> None:
        if size and not self._closed:
            self.h2.acknowledge_received_data(size, number)
            self._collect()

    def flush_soon(self) -> None:
        self._to_send.set()

    async def flushed(self) -> None:
        if self._closed:
            raise anyio.BrokenResourceError
        self._to_send.set()
        await self._sent.wait()

    async def run(
        self,
        on_stream: Callable[[Stream], Awaitable[None]] | None = None,
        before_reading: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        """Run until one of `STREAM_ERRORS` is raised. Nothing is read while a callback waits."""
        try:
            self.flush_soon()
            async with background(self._write()):
                while data := await self._receive():
                    if before_reading is not None:
                        await before_reading()
                    self.last_read_at = asyncio.get_running_loop().time()
                    for stream in self._read(data):
                        if on_stream is not None:
                            await on_stream(stream)
        except H2Error as error:
            raise ConnectionError(f"the peer broke HTTP/2 ({type(error).__name__})") from None
        finally:
            self._closed = True
            self._sent.set()
            for stream in list(self.streams.values()):
                stream.was_reset()

    async def _receive(self) -> bytes:
        self._waiting_to_read = True
        data = await self._transport.receive()
        self._waiting_to_read, self.pings_unanswered = False, 0
        return data

    def _read(self, data: bytes) -> list[Stream]:
        """Process received bytes, and return the streams that the peer has opened."""
        opened = []
        self._collect()
        for event in self.h2.receive_data(data):
            stream = self.streams.get(getattr(event, "stream_id", 0))
            if isinstance(event, events.DataReceived):
                kept = event.data if stream else b""
                self.consumed(event.stream_id, event.flow_controlled_length - len(kept))
                if stream:
                    stream.arrived(kept)
            elif isinstance(event, events.RequestReceived):
                opened.append(self._add(event.stream_id))
                with suppress(H2Error):  # a reset may have come in the same read
                    self.h2.send_headers(event.stream_id, [(":status", "200")])
            elif isinstance(event, events.WindowUpdated | events.RemoteSettingsChanged):
                for each in [stream] if stream else self.streams.values():
                    each.writable.set()
            elif isinstance(event, events.StreamEnded) and stream:
                stream.peer_ended()
            elif isinstance(event, events.StreamReset) and stream:
                stream.was_reset()
            elif isinstance(event, events.ConnectionTerminated):
                raise anyio.EndOfStream
        self._ack_bytes += self._collect()
        if self._ack_bytes > MAX_UNSENT_ACK_BYTES:
            raise ConnectionError("the peer does not read")
        return opened

    def _add(self, number: int) -> Stream:
        stream = self.streams[number] = Stream(self, number)
        if self._closed:
            stream.was_reset()
        return stream

    def _collect(self) -> int:
        if data := self.h2.data_to_send():
            self._unsent += data
            self._to_send.set()
        return len(data)

    async def _write(self) -> None:
        while await self._to_send.wait():
            self._collect()
            self._to_send.clear()
            data, self._unsent, self._ack_bytes = bytes(self._unsent), bytearray(), 0
            sent, self._sent = self._sent, asyncio.Event()
            try:
                if data:
                    await self._transport.send(data)
            finally:
                sent.set()
