"""The heads of requests and responses, and what carries one exchange of them."""

from abc import ABC, abstractmethod

MAX_HEAD_BYTES = 64 * 1024
MAX_HEADERS = 256

TOKEN = rb"[-!#$%&'*+.^_`|~0-9A-Za-z]++"
TARGET = rb"[\x21-\x7e]++"
VALUE = rb"[^\0\r\n]*+"

Headers = list[tuple[bytes, bytes]]

WEBSOCKET = [(b"Connection", b"Upgrade"), (b"Upgrade", b"websocket")]

_HOP_BY_HOP = frozenset((b"connection", b"keep-alive", b"te", b"transfer-encoding", b"upgrade"))
_HOP_BY_HOP |= {b"proxy-connection", b"proxy-authenticate", b"proxy-authorization"}
_NEVER_DROPPED = frozenset((b"host", b"content-length"))


class Malformed(ConnectionError):
    """The peer broke HTTP. The text never quotes what it sent."""


class NotProcessed(ConnectionError):
    """An HTTP/2 server has promised that it did nothing with the request."""


class Head:
    __slots__ = ("headers", "named")

    def __init__(self, headers: Headers) -> None:
        self.headers = headers
        self.named = {name.lower(): value for name, value in headers}
        """By lower-case name. The values of a repeated header are joined with commas."""
        if len(self.named) < len(headers):
            values: dict[bytes, list[bytes]] = {}
            for name, value in headers:
                values.setdefault(name.lower(), []).append(value)
            self.named = {name: b", ".join(each) for name, each in values.items()}

    def tokens(self, name: bytes) -> set[bytes]:
        """Return the items of a comma-separated header, in lower case."""
        if (value := self.named.get(name)) is None:
            return set()
        return {item.strip() for item in value.lower().split(b",")} - {b""}

    def length(self) -> int | None:
        """Return the Content-Length, or raise `Malformed`."""
        if (value := self.named.get(b"content-length")) is None:
            return None
        if not (value.isdigit() and len(value) < 20):
            raise Malformed("its Content-Length is not one number")
        return int(value)

    def drop_connection_options(self) -> None:
        """Remove the headers that `Connection` names, before any rule can rely on one."""
        if named := self.tokens(b"connection") - _HOP_BY_HOP - _NEVER_DROPPED - {b"close"}:
            Head.__init__(self, without(self.headers, *named))

    def end_to_end(self) -> Headers:
        if _HOP_BY_HOP.isdisjoint(self.named):
            return self.headers.copy()
        return [header for header in self.headers if header[0].lower() not in _HOP_BY_HOP]


class Request(Head):
    __slots__ = ("has_body", "method", "target")

    def __init__(self, method: bytes, target: bytes, headers: Headers, has_body: bool) -> None:
        super().__init__(headers)
        self.method, self.target, self.has_body = method, target, has_body


class Response(Head):
    __slots__ = ("reason", "status")

    def __init__(self, status: int, headers: Headers, reason: bytes = b"") -> None:
        super().__init__(headers)
        self.status, self.reason = status, reason

    def has_body(self, method: bytes) -> bool:
        return self.status >= 200 and self.status not in (204, 304) and method != b"HEAD"


class Exchange(ABC):
    """One side of a request and its response. It receives one message, and sends the other."""

    trailers: Headers | None = None
    """Those of the incoming message, once all of it has been taken."""
    has_begun = False
    """Whether the head of the outgoing message has been sent."""

    @abstractmethod
    def take(self) -> bytes:
        """Return the bytes of the incoming body that have arrived."""

    @abstractmethod
    async def wait(self) -> None:
        """Wait for more of the incoming message."""

    @abstractmethod
    def ignore_the_rest(self) -> None:
        """Take nothing more of the incoming message. In HTTP/1.1 that ends the connection."""

    @abstractmethod
    async def response(self) -> Response:
        """Return the next head that the server sends, which may be an interim one."""

    @abstractmethod
    def start(self, head: Request | Response) -> None:
        """Set the head that the next `send` begins with."""

    @abstractmethod
    async def send(self, data: bytes = b"", trailers: Headers | None = None) -> None:
        """Send part of a body. Any `trailers`, even an empty list, end the message."""


def without(headers: Headers, *names: bytes) -> Headers:
    dropped = set(names)
    return [(name, value) for name, value in headers if name.lower() not in dropped]
