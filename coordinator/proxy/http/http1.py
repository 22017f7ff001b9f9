"""Read and write HTTP/1.1, as a client or a server.

The grammar is strict, and every message is written anew from its parts, so two parsers cannot
disagree about where one ends. h11 takes longer over a head than the proxy does over a request, and
llhttp refuses methods that it does not list, and skips the body of an offer to upgrade.
"""

import re

from coordinator.proxy.http.messages import (
    MAX_HEAD_BYTES,
    MAX_HEADERS,
    TARGET,
    TOKEN,
    VALUE,
    Exchange,
    Headers,
    Malformed,
    Request,
    Response,
    without,
)
from coordinator.proxy.wire.streams import Stream

MAX_CHUNK_LINE_BYTES = 4096

_HEAD_END = re.compile(rb"\n\r?\n")
_REQUEST_LINE = re.compile(rb"(?:\r\n)?(%b) (%b) HTTP/1\.([01])\r?\n" % (TOKEN, TARGET))
_STATUS_LINE = re.compile(rb"HTTP/1\.([01]) ([1-9][0-9][0-9])(?: (%b))?\r?\n" % VALUE)
_FIELD = re.compile(rb"^(%b):[ \t]*+([^\0\r\n]*(?<![ \t])|)[ \t]*+\r?\n" % TOKEN, re.MULTILINE)
_CHUNK_LINE = re.compile(rb"([0-9A-Fa-f]{1,16})[ \t]*+(?:;%b)?\r\n" % VALUE)

# What is expected next, whenever no byte of a length or a chunk is outstanding.
_NOTHING, _CHUNK, _CHUNK_END, _TRAILERS, _ALL_UNTIL_CLOSED = range(5)


class Http1(Exchange):
    """A connection, which carries one exchange after another."""

    def __init__(self, stream: Stream, received: bytes = b"") -> None:
        self.stream, self.unread = stream, received
        self.is_version_1_0 = self._closing = self._peer_closed = False
        self._method = self._head = b""
        self._expected, self._to_read = _NOTHING, 0
        self._chunking = self._all_sent = self._is_final = False
        self._to_write: int | None = None

    @property
    def is_reusable(self) -> bool:
        return self._all_sent and self.trailers is not None and not self._closing

    async def request(self) -> Request | None:
        """Return the next request's head, or None if the client closes first."""
        self.has_begun, self._method = False, b""
        if (text := await self._read_head()) is None:
            return None
        if (line := _REQUEST_LINE.match(text)) is None:
            raise Malformed("its first line is not an HTTP/1.1 request")
        self._method = line[1]
        head = Request(line[1], line[2], _fields(text, line.end()), has_body=False)
        self._expect_body(head, line[3], _NOTHING)
        head.has_body = self.trailers is None
        return head

    async def response(self) -> Response:
        if (text := await self._read_head()) is None:
            raise ConnectionResetError("it hung up")
        if (line := _STATUS_LINE.match(text)) is None:
            raise Malformed("its first line is not an HTTP/1.1 response")
        head = Response(int(line[2]), _fields(text, line.end()), line[3] or b"")
        if b"," in head.named.get(b"content-length", b""):  # a server may repeat one value
            lengths = [(b"Content-Length", each) for each in head.tokens(b"content-length")]
            headers = without(head.headers, b"content-length") + lengths
            head = Response(head.status, headers, head.reason)
        self._expect_body(head, line[1], _ALL_UNTIL_CLOSED)
        if not head.has_body(self._method):
            self._expected, self._to_read, self.trailers = _NOTHING, 0, []
        return head

    def take(self) -> bytes:
        if self.trailers is not None:
            return b""
        if self._expected == _ALL_UNTIL_CLOSED:
            data, self.unread, self._closing = self.unread, b"", True
            self.trailers = [] if self._peer_closed else None
            return data
        unread, at, pieces = self.unread, 0, []
        while self.trailers is None:
            if self._to_read:
                pieces.append(piece := unread[at : at + self._to_read])
                at, self._to_read = at + len(piece), self._to_read - len(piece)
                if self._to_read:
                    break
            if (after := self._read_framing(unread, at)) is None:
                break
            at = after
        self.unread = unread[at:]
        return b"".join(pieces)

    async def wait(self) -> None:
        if self._peer_closed:
            raise Malformed("it ends too early")
        data = await self.stream.receive()
        self.unread, self._peer_closed = self.unread + data, not data

    def start(self, head: Request | Response) -> None:
        if isinstance(head, Request):
            self._method, self.trailers, has_body = head.method, None, head.has_body
            line = b"%b %b HTTP/1.1" % (head.method, head.target)
        elif head.status < 200 and self.is_version_1_0:
            return
        else:
            line, has_body = (
                b"HTTP/1.1 %d %b" % (head.status, head.reason),
                head.has_body(self._method),
            )
        self._to_write, self._all_sent = head.length() if has_body else 0, False
        self._chunking = self._to_write is None and not self.is_version_1_0
        lines = [line, *map(b": ".join, head.headers)]
        if self._chunking:
            lines.append(b"Transfer-Encoding: chunked")
        self._is_final = isinstance(head, Request) or head.status >= 200 or head.status == 101
        if self._closing and self._is_final and b"connection" not in head.named:
            lines.append(b"Connection: close")
        self._head = b"\r\n".join(lines) + b"\r\n\r\n"

    async def send(self, data: bytes = b"", trailers: Headers | None = None) -> None:
        if self._to_write is not None:
            self._to_write -= len(data)
            if self._to_write < 0 or (self._to_write and trailers is not None):
                raise Malformed("its body's size is not its Content-Length")
        parts = [self._head, data]
        if self._chunking and data:
            parts[1:] = b"%x\r\n" % len(data), data, b"\r\n"
        if self._chunking and trailers is not None:
            parts += b"0\r\n", *(b"%b: %b\r\n" % trailer for trailer in trailers), b"\r\n"
        self.has_begun = self.has_begun or (self._is_final and bool(self._head))
        self._head = b""
        self.stream.write(b"".join(parts))
        self._all_sent = trailers is not None
        await self.stream.drain()

    def close_after_response(self) -> None:
        self._closing = True

    def ignore_the_rest(self) -> None:
        self._closing, self.unread = True, b""

    async def _read_head(self) -> bytes | None:
        searched = 0
        while (end := _HEAD_END.search(self.unread, searched, MAX_HEAD_BYTES)) is None:
            if len(self.unread) >= MAX_HEAD_BYTES:
                raise Malformed(f"its head is over {MAX_HEAD_BYTES} bytes")
            if self._peer_closed and not self.unread.strip():
                return None
            searched = max(len(self.unread) - 2, 0)
            await self.wait()
        text, self.unread = self.unread[: end.start() + 1], self.unread[end.end() :]
        return text

    def _expect_body(self, head: Request | Response, minor: bytes, unframed: int) -> None:
        if b"connection" in head.named:
            head.drop_connection_options()
        named, length = head.named, head.length()
        self.is_version_1_0 = minor == b"0"
        if self.is_version_1_0 or b"close" in named.get(b"connection", b"").lower():
            self._closing = True
        self._expected, self._to_read = unframed if length is None else _NOTHING, length or 0
        if (coding := named.get(b"transfer-encoding")) is not None:
            if length is not None:
                raise Malformed("it has both Content-Length and Transfer-Encoding")
            if coding.lower() != b"chunked" or self.is_version_1_0:
                raise Malformed("its Transfer-Encoding is not HTTP/1.1's chunked")
            self._expected = _CHUNK
        self.trailers = None if self._to_read or self._expected != _NOTHING else []

    def _read_framing(self, unread: bytes, at: int) -> int | None:
        """Read what follows a run of the body's bytes. Return where that ends, if it is whole."""
        if self._expected == _NOTHING:
            self.trailers = []
            return at
        if self._expected == _CHUNK_END:
            if not b"\r\n".startswith(found := unread[at : at + 2]):
                raise Malformed("a chunk is longer than its size")
            self._expected = _CHUNK if len(found) == 2 else _CHUNK_END
            return at + 2 if len(found) == 2 else None
        if self._expected == _CHUNK:
            if line := _CHUNK_LINE.match(unread, at, at + MAX_CHUNK_LINE_BYTES):
                self._to_read = int(line[1], 16)
                self._expected = _CHUNK_END if self._to_read else _TRAILERS
                # Trailers are searched for from the line's own break, as there may be none.
                return line.end() - (not self._to_read)
            if unread.find(b"\n", at) >= 0 or len(unread) - at >= MAX_CHUNK_LINE_BYTES:
                raise Malformed("a chunk's size is malformed")
            return None
        if end := _HEAD_END.search(unread, at, at + MAX_HEAD_BYTES):
            self.trailers = _fields(unread[at : end.start() + 1], 1)
            return end.end()
        if len(unread) - at >= MAX_HEAD_BYTES:
            raise Malformed(f"its trailers are over {MAX_HEAD_BYTES} bytes")
        return None


def _fields(text: bytes, start: int) -> Headers:
    if (count := text.count(b"\n", start)) > MAX_HEADERS:
        raise Malformed(f"it has over {MAX_HEADERS} headers or trailers")
    fields: Headers = _FIELD.findall(text, start)
    if len(fields) != count:
        raise Malformed("a header is malformed")
    return fields
