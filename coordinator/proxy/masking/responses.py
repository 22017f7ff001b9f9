"""Mask one HTTP response, whatever protocol carried it.

Nothing changes for a host that has never been sent a secret. For one that has, the request asks
only for what can be searched, and a response that cannot be searched is withheld.
"""

from collections.abc import Iterator
from itertools import chain

from coordinator.proxy.errors import ProxyError
from coordinator.proxy.http.messages import Headers, Request, Response, without
from coordinator.proxy.masking import encodings
from coordinator.proxy.masking.masker import Masker, SentSecrets
from coordinator.proxy.masking.messages import MessageMasker, compressed_message, has_messages
from coordinator.proxy.masking.ranges import WidenedRange, unmaskable_part
from coordinator.proxy.masking.websocket import FrameMasker

PARTIAL_CONTENT = 206
PIECE_BYTES = 256 * 1024
MESSAGES_BYTES = 32 * 1024
_LENGTH_AND_DIGESTS = (b"content-length", b"content-md5", b"content-digest")
_MESSAGE_CODINGS = (b"grpc-encoding", b"connect-content-encoding")
_OFFERS = (b"sec-websocket-extensions", b"grpc-accept-encoding", b"connect-accept-encoding")


class ResponseMasker:
    """Call `request`, then `head`, and then `body` for each chunk."""

    def __init__(self, secrets: SentSecrets, host: str, method: bytes) -> None:
        self._secrets, self._host, self._method = secrets, host, method
        self._masker = Masker(secrets, host)
        self._range: WidenedRange | None = None
        self._decompressor: encodings.Decompressor | None = None
        self._messages: MessageMasker | None = None
        self._frames: FrameMasker | None = None
        self._unread: bytes | memoryview = b""
        self._searchable, self._has_compressed_messages = True, False

    def request(self, asked: Request, headers: Headers) -> Headers:
        """Return `headers`, which came from `asked`, changed so that the response can be masked."""
        if not self._secrets.sent_to(self._host):
            return headers
        named = asked.named
        if not named.keys().isdisjoint(_OFFERS):
            headers = without(headers, *_OFFERS)
        if self._method == b"GET" and (part := named.get(b"range", b""))[:5].lower() == b"bytes":
            margin = max(pattern.max_bytes for pattern in self._secrets.patterns(self._host))
            self._range = WidenedRange(part, margin)
            changed = [(b"Range", self._range.header), (b"Accept-Encoding", b"identity")]
            return without(headers, b"range", b"accept-encoding") + changed
        accepted = named.get(b"accept-encoding")
        if accepted is not None and (readable := encodings.readable_only(accepted)) != accepted:
            return [*without(headers, b"accept-encoding"), (b"Accept-Encoding", readable)]
        return headers

    def head(self, response: Response) -> Response:
        """Return the head for the agent, or raise `ProxyError`."""
        status, headers, named = response.status, response.end_to_end(), response.named
        if response.has_body(self._method):
            asked, self._range = self._range, None
            coding = named.get(b"content-encoding", b"").lower()
            encoded, part = coding not in (b"", b"identity"), named.get(b"content-range", b"")
            # A range in other units, such as PostgREST's rows, does not split a value.
            partial = status == PARTIAL_CONTENT and part[:5].lower() in (b"", b"bytes")
            if has_messages(kind := named.get(b"content-type", b"")):
                self._expect_messages(named, readable=not (encoded or b"-text" in kind.lower()))
            if not self._secrets.sent_to(self._host):
                self._searchable = not (encoded or partial)
            elif partial:
                if asked is None or encoded:
                    raise unmaskable_part()
                self._range, self._messages = asked, None
                status, part, length = asked.narrow(part)
                headers = without(headers, b"content-range", *_LENGTH_AND_DIGESTS)
                headers += [(b"Content-Range", part), (b"Content-Length", b"%d" % length)]
            elif encoded:
                if coding not in encodings.READABLE:
                    why = "the response has a Content-Encoding other than gzip or deflate"
                    raise ProxyError("response_withheld", f"{why}, so it cannot be masked")
                self._decompressor = encodings.Decompressor()
                headers = without(headers, b"content-encoding", *_LENGTH_AND_DIGESTS)
        reason = response.reason if status == response.status else b""
        (_, reason), *headers = self.fields([(b"", reason), *headers])
        return Response(status, headers, reason)

    def _expect_messages(self, named: dict[bytes, bytes], readable: bool) -> None:
        """Where the messages' own flags cannot be read, go by the headers."""
        if readable:
            self._messages = MessageMasker(self._masker)
        elif any(named.get(name, b"identity") != b"identity" for name in _MESSAGE_CODINGS):
            self._has_compressed_messages = True

    def fields(self, headers: Headers) -> Headers:
        """Mask the names and values of headers or trailers."""
        if not (headers and self._secrets.sent_to(self._host)):
            return headers
        # One search serves them all, since neither a field nor a secret holds a line break.
        joined = b"\n".join(chain.from_iterable(headers))
        if (masked := self._masker.mask(joined)) == joined:
            return headers
        texts = iter(masked.split(b"\n"))
        pairs = zip(headers, zip(texts, texts, strict=False), strict=False)
        return [given if given[0].lower() == b"content-length" else safe for given, safe in pairs]

    def body(self, data: bytes, is_last: bool) -> tuple[bytes, bool]:
        """Mask the next bytes. Return them, and whether to call again before there are more.

        Each call does a bounded amount of work, however much has arrived or it inflates to.
        """
        if (decompressor := self._decompressor) is not None:
            decompressor.add(data)
            data, has_more = decompressor.take() or b"", decompressor.has_more
            if is_last and not has_more:
                decompressor.finish()
        else:
            most, unread = MESSAGES_BYTES if self._messages else PIECE_BYTES, data or self._unread
            if has_more := len(unread) > most:
                unread = memoryview(unread)
            data, self._unread = bytes(unread[:most]), unread[most:]
        masked = (self._messages or self._masker).feed(data, final=is_last and not has_more)
        if self._secrets.sent_to(self._host):
            if not self._searchable:
                raise _began_too_early()
            if self._has_compressed_messages or (self._messages and self._messages.was_compressed):
                raise compressed_message()
        return self._range.trim(masked) if self._range else masked, has_more

    def switch_to_websocket(self, expects_secrets: bool) -> None:
        if expects_secrets or self._secrets.sent_to(self._host):
            self._frames = FrameMasker(self._masker)

    def websocket(self, data: bytes) -> Iterator[bytes]:
        """Mask the next bytes from a WebSocket server."""
        if self._frames is not None:
            self._frames.add(data)
            yield from iter(self._frames.take, None)
        elif self._secrets.sent_to(self._host):
            raise _began_too_early()
        else:
            yield data


def _began_too_early() -> ProxyError:
    why = "the response began before its host was first sent a secret, and cannot be masked"
    return ProxyError("response_withheld", why)
