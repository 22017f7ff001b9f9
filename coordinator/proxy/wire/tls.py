"""TLS over any stream."""

import asyncio
import ssl
from collections.abc import Awaitable
from contextlib import suppress
from pathlib import Path

from coordinator.proxy.wire.streams import Stream

HANDSHAKE_S = 10.0
RECORD_BYTES = 16 * 1024


class TlsStream(Stream):
    """An end with no close_notify counts as an end. HTTP detects a message that is cut short."""

    def __init__(self, stream: Stream, context: ssl.SSLContext, server: str | None) -> None:
        self._stream, self._ended = stream, False
        self.got_close_notify = False
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server is None, server)

    @classmethod
    async def start(
        cls, stream: Stream, context: ssl.SSLContext, server: str | None, received: bytes = b""
    ) -> "TlsStream":
        """Shake hands as a client of the named `server`, or as the server if that is None."""
        self = cls(stream, context, server)
        async with asyncio.timeout(HANDSHAKE_S):
            while not self._shake_hands(received):
                if not (received := await stream.receive()):
                    raise ConnectionResetError("it hung up")
        return self

    @property
    def protocol(self) -> str | None:
        """What ALPN chose."""
        return self._tls.selected_alpn_protocol()

    @property
    def peer_certificate(self) -> bytes:
        """In DER. The handshake has shown that the peer holds its key."""
        return self._tls.getpeercert(binary_form=True) or b""

    @property
    def is_quiet(self) -> bool:
        return self._stream.is_quiet and not (self._ended or self._incoming.pending)

    @property
    def is_blocked(self) -> bool:
        return self._stream.is_blocked

    async def receive(self) -> bytes:
        while not self._ended:
            if self._incoming.pending and (data := self._decrypt()):
                return data
            if not self._ended:
                self._ended = not self._incoming.write(await self._stream.receive())
        return b""

    def write(self, data: bytes) -> None:
        if data:
            self._tls.write(data)
            self._stream.write(self._outgoing.read())

    def drain(self) -> Awaitable[None]:
        return self._stream.drain()

    def write_eof(self) -> None:
        # Hidden from OpenSSL, which would take unread data for a breach of the shutdown.
        unread = self._incoming.read()
        with suppress(ssl.SSLError):  # it does not wait for the peer's close_notify
            self._tls.unwrap()
        self._incoming.write(unread)
        self._flush()
        self._stream.write_eof()

    def close(self) -> None:
        self._stream.close()

    def _shake_hands(self, received: bytes) -> bool:
        self._incoming.write(received)
        try:
            self._tls.do_handshake()
        except ssl.SSLWantReadError:
            return False
        finally:
            self._flush()
        return True

    def _decrypt(self) -> bytes:
        records = []
        try:
            while self._incoming.pending and not self._ended:
                records.append(record := self._tls.read(RECORD_BYTES))
                self._ended = self.got_close_notify = not record
        except ssl.SSLWantReadError:
            pass
        except ssl.SSLZeroReturnError:
            self._ended = self.got_close_notify = True
        return b"".join(records)

    def _flush(self) -> None:
        if self._outgoing.pending:
            with suppress(ConnectionError):  # the next read reports it
                self._stream.write(self._outgoing.read())


def verifying_context(roots: Path | None = None) -> ssl.SSLContext:
    """Return a client context that checks the chain and the name, against `roots` or the system's.

    Python 3.13 also demands strict RFC 5280 certificates, which many private authorities do not
    issue. That check is turned off, so that every version connects to the same servers.
    """
    context = ssl.create_default_context(cafile=roots)
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return context
