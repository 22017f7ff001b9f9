"""Read and write HTTP/1.1 on one side of a proxied connection, with h11."""

from contextlib import suppress
from typing import Any

import h11
from anyio import EndOfStream
from anyio.abc import ByteStream
from anyio.streams.buffered import BufferedByteStream

MAX_HEAD_BYTES = 64 * 1024
MAX_HEADERS = 256

Headers = list[tuple[bytes, bytes]]
Head = h11.Request | h11.Response | h11.InformationalResponse

WEBSOCKET = [(b"Connection", b"Upgrade"), (b"Upgrade", b"websocket")]

_HOP_BY_HOP = {b"connection", b"keep-alive", b"te", b"upgrade"}
_HOP_BY_HOP |= {b"proxy-connection", b"proxy-authenticate", b"proxy-authorization"}
_NEVER_DROPPED = frozenset((b"host", b"content-length", b"transfer-encoding"))


class HttpPeer:
    def __init__(self, stream: ByteStream, role: Any) -> None:
        self.stream, self.http = stream, h11.Connection(role, MAX_HEAD_BYTES)

    async def next(self) -> Any:
        while (event := self.http.next_event()) is h11.NEED_DATA:
            await self.read()
        return event

    async def read(self) -> bool:
        """Feed the parser the next bytes. Return False at the end of the stream."""
        data = b""
        with suppress(EndOfStream):
            data = await self.stream.receive()
        self.http.receive_data(data)
        return bool(data)

    async def send(self, *events: h11.Event) -> None:
        if data := b"".join(self.http.send(event) or b"" for event in events):
            await self.stream.send(data)

    def reuse(self) -> bool:
        """Prepare for the next request, and return whether the connection can carry one."""
        if done := self.http.our_state is h11.DONE and self.http.their_state is h11.DONE:
            self.http.start_next_cycle()
        return done

    def rest(self) -> BufferedByteStream:
        """Return the raw stream, starting just after the last message."""
        stream = BufferedByteStream(self.stream)
        stream.feed_data(self.http.trailing_data[0])
        return stream


def values(message: Head, name: bytes) -> list[bytes]:
    return [value for key, value in message.headers if key == name]


def tokens(message: Head, name: bytes) -> set[bytes]:
    """Return the items of a comma-separated header, in lower case."""
    return {item.strip().lower() for v in values(message, name) for item in v.split(b",")} - {b""}


def end_to_end(message: Head) -> Headers:
    dropped = (_HOP_BY_HOP | tokens(message, b"connection")) - _NEVER_DROPPED
    return [header for header in message.headers.raw_items() if header[0].lower() not in dropped]
