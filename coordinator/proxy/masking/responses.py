"""Mask one HTTP response, whatever protocol carried it.

Nothing changes for a host that has never been sent a secret. For one that has, the request asks
only for what can be searched, and a response that cannot be searched is withheld.
"""

from anyio.abc import ByteStream

from coordinator.proxy.errors import ProxyError
from coordinator.proxy.masking import encodings
from coordinator.proxy.masking.masker import Masker, SentSecrets
from coordinator.proxy.masking.ranges import WidenedRange, unmaskable_part
from coordinator.proxy.masking.websocket import FrameMasker

Headers = list[tuple[bytes, bytes]]

PARTIAL_CONTENT = 206
_WITHOUT_A_BODY = (204, 304)
_FRAMING = (b"content-length", b"transfer-encoding")
_LENGTH_AND_DIGESTS = (b"content-length", b"content-md5", b"content-digest")


class ResponseMasker:
    """Call `request`, then `head`, then `body` and `more` for each chunk, and then `end`."""

    def __init__(self, secrets: SentSecrets, host: str, method: bytes) -> None:
        self._secrets, self._host, self._method = secrets, host, method
        self._masker = Masker(secrets, host)
        self._range: WidenedRange | None = None
        self._decompressor: encodings.Decompressor | None = None
        self._searchable = True

    def request(self, headers: Headers) -> Headers:
        """Return the request's headers, changed so that the response can be masked."""
        if not self._secrets.sent_to(self._host):
            return headers
        headers = _without(headers, b"sec-websocket-extensions")
        asked = _joined(headers, b"range")
        if self._method == b"GET" and asked.lower().startswith(b"bytes"):
            margin = max(pattern.max_bytes for pattern in self._secrets.patterns(self._host))
            self._range = WidenedRange(asked, margin)
            changed = [(b"Range", self._range.header), (b"Accept-Encoding", b"identity")]
            return _without(headers, b"range", b"accept-encoding") + changed
        return [
            (name, encodings.readable_only(value) if name.lower() == b"accept-encoding" else value)
            for name, value in headers
        ]

    def head(self, status: int, headers: Headers) -> tuple[int, Headers]:
        """Return the status and headers for the agent, or raise `ProxyError`."""
        asked, self._range = self._range, None
        if self._method == b"HEAD" or status in _WITHOUT_A_BODY:
            return status, self.fields(headers)
        coding = _joined(headers, b"content-encoding").lower()
        encoded, part = coding not in (b"", b"identity"), _joined(headers, b"content-range")
        # A range in other units, such as PostgREST's rows, does not split a value.
        partial = status == PARTIAL_CONTENT and (not part or part.lower().startswith(b"bytes"))
        if not self._secrets.sent_to(self._host):
            self._searchable = not (encoded or partial)
        elif partial:
            if asked is None or encoded:
                raise unmaskable_part()
            self._range, (status, part, length) = asked, asked.narrow(part)
            headers = _without(headers, b"content-range", *_FRAMING, *_LENGTH_AND_DIGESTS)
            headers += [(b"Content-Range", part), (b"Content-Length", b"%d" % length)]
        elif encoded:
            if coding not in encodings.READABLE:
                why = "the response has a Content-Encoding other than gzip or deflate"
                raise ProxyError("response_withheld", f"{why}, so it cannot be masked")
            self._decompressor = encodings.Decompressor()
            headers = _without(headers, b"content-encoding", *_LENGTH_AND_DIGESTS)
        return status, self.fields(headers)

    def text(self, value: bytes) -> bytes:
        """Mask a complete value, such as the reason in a status line."""
        return self._masker.mask(value)

    def fields(self, headers: Headers) -> Headers:
        """Mask the names and values of headers or trailers."""
        if not self._secrets.sent_to(self._host):
            return headers
        # One search serves them all, since neither a field nor a secret holds a line break.
        texts = iter(self.text(b"\n".join(part for pair in headers for part in pair)).split(b"\n"))
        masked = zip(headers, zip(texts, texts, strict=False), strict=False)
        return [given if given[0].lower() in _FRAMING else safe for given, safe in masked]

    def body(self, data: bytes) -> bytes:
        """Mask the next bytes. If they are compressed, return only the first piece of them."""
        if not self._searchable and self._secrets.sent_to(self._host):
            raise _began_too_early()
        if self._decompressor is None:
            return self._trimmed(self._masker.feed(data))
        self._decompressor.add(data)
        return self.more() or b""

    def more(self) -> bytes | None:
        """Return the next piece of what `body` was given, or None if there is no more."""
        piece = self._decompressor.take() if self._decompressor else None
        return None if piece is None else self._trimmed(self._masker.feed(piece))

    def end(self) -> bytes:
        """Return the bytes that were held back, which have turned out not to begin a secret."""
        if self._decompressor is not None:
            self._decompressor.finish()
        return self._trimmed(self._masker.feed(b"", final=True))

    def websocket(self, upstream: ByteStream) -> ByteStream:
        """Wrap the upstream's side of a connection that has switched to WebSocket."""
        frames = FrameMasker(self._masker) if self._secrets.sent_to(self._host) else None
        return _MaskedWebSocket(upstream, frames, self._secrets, self._host)

    def _trimmed(self, data: bytes) -> bytes:
        return self._range.trim(data) if self._range else data


class _MaskedWebSocket(ByteStream):
    def __init__(
        self, stream: ByteStream, frames: FrameMasker | None, secrets: SentSecrets, host: str
    ) -> None:
        self._stream, self._frames, self._secrets, self._host = stream, frames, secrets, host

    async def receive(self, max_bytes: int = 65536) -> bytes:
        if self._frames is None:
            data = await self._stream.receive(max_bytes)
            if self._secrets.sent_to(self._host):
                raise _began_too_early()
            return data
        while (frames := self._frames.take()) is None:
            self._frames.add(await self._stream.receive(max_bytes))
        return frames

    async def send(self, item: bytes) -> None:
        await self._stream.send(item)

    async def send_eof(self) -> None:
        await self._stream.send_eof()

    async def aclose(self) -> None:
        await self._stream.aclose()


def _began_too_early() -> ProxyError:
    why = "the response began before its host was first sent a secret, and cannot be masked"
    return ProxyError("response_withheld", why)


def _joined(headers: Headers, name: bytes) -> bytes:
    return b",".join(value for key, value in headers if key.lower() == name)


def _without(headers: Headers, *names: bytes) -> Headers:
    return [(name, value) for name, value in headers if name.lower() not in names]
