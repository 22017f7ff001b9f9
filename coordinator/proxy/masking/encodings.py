"""Decompress a response's body in bounded pieces, so that it can be searched."""

import zlib
from functools import lru_cache

from coordinator.proxy.errors import ProxyError

READABLE = frozenset((b"gzip", b"x-gzip", b"deflate"))
PIECE_BYTES = 64 * 1024
MAX_MEMBERS_PER_READ = 256
OFFERS_KEPT = 16

_GZIP_MAGIC = 0x1F


@lru_cache(OFFERS_KEPT)
def readable_only(accepted: bytes) -> bytes:
    """Remove from an Accept-Encoding value whatever `Decompressor` cannot read."""
    offers = [offer.strip() for offer in accepted.split(b",")]
    known = READABLE | {b"identity"}
    kept = [offer for offer in offers if offer.partition(b";")[0].strip().lower() in known]
    return accepted if kept == offers else b", ".join(kept) or b"identity"


class Decompressor:
    """Read gzip, zlib, or the bare deflate data that some servers send in place of zlib."""

    def __init__(self) -> None:
        self._member: zlib._Decompress | None = None
        self._unread, self._members, self._has_more = b"", 0, False

    def add(self, data: bytes) -> None:
        if data:
            self._unread, self._members = self._unread + data, 0

    @property
    def has_more(self) -> bool:
        return bool(self._unread) or self._has_more

    def take(self) -> bytes | None:
        """Return the next piece, or None. Pieces are bounded, whatever the compression ratio."""
        if not self.has_more:
            return None
        if (member := self._member) is None or member.eof:
            self._members += 1
            if self._members > MAX_MEMBERS_PER_READ:
                raise _unreadable("has too many members")
            member = self._member = zlib.decompressobj(_window_bits(self._unread[0]))
        try:
            piece = member.decompress(self._unread, PIECE_BYTES)
        except zlib.error:
            raise _unreadable("is damaged") from None
        self._unread = member.unused_data if member.eof else member.unconsumed_tail
        self._has_more = len(piece) == PIECE_BYTES and not member.eof
        return piece

    def finish(self) -> None:
        if self._member is not None and not self._member.eof:
            raise _unreadable("is cut short")


def _window_bits(first: int) -> int:
    if first == _GZIP_MAGIC:
        return zlib.MAX_WBITS + 16
    return zlib.MAX_WBITS if first & 0x0F == zlib.DEFLATED else -zlib.MAX_WBITS


def _unreadable(how: str) -> ProxyError:
    return ProxyError("response_withheld", f"the compressed body {how}, so it cannot be masked")
