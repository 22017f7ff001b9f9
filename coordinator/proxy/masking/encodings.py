"""Decompress a response's body in bounded pieces, so that it can be searched."""

import zlib
from collections.abc import Iterator

from coordinator.proxy.refusals import Refusal

READABLE = frozenset((b"gzip", b"x-gzip", b"deflate"))
PIECE_BYTES = 64 * 1024
MAX_MEMBERS_PER_READ = 256

_GZIP_MAGIC = 0x1F


def readable_only(accepted: bytes) -> bytes:
    """Cut an Accept-Encoding value down to what `Decompressor` reads."""
    offers = [offer.strip() for offer in accepted.split(b",")]
    known = READABLE | {b"identity"}
    kept = [offer for offer in offers if offer.partition(b";")[0].strip().lower() in known]
    return accepted if kept == offers else b", ".join(kept) or b"identity"


class Decompressor:
    """Read gzip, zlib, or the bare deflate data that some servers send in place of zlib."""

    def __init__(self) -> None:
        self._member: zlib._Decompress | None = None

    def feed(self, data: bytes) -> Iterator[bytes]:
        """Yield pieces one at a time, so that memory does not depend on the ratio."""
        members = 0
        while data:
            if self._member is None or self._member.eof:
                if (members := members + 1) > MAX_MEMBERS_PER_READ:
                    raise _unreadable("has too many members")
                self._member = zlib.decompressobj(_window_bits(data[0]))
            member, full = self._member, True
            while full and not member.eof:
                try:
                    piece = member.decompress(data, PIECE_BYTES)
                except zlib.error:
                    raise _unreadable("is damaged") from None
                yield piece
                data, full = member.unconsumed_tail, len(piece) == PIECE_BYTES
            data = member.unused_data

    def finish(self) -> None:
        if self._member is not None and not self._member.eof:
            raise _unreadable("is cut short")


def _window_bits(first: int) -> int:
    if first == _GZIP_MAGIC:
        return zlib.MAX_WBITS + 16
    return zlib.MAX_WBITS if first & 0x0F == zlib.DEFLATED else -zlib.MAX_WBITS


def _unreadable(how: str) -> Refusal:
    return Refusal("response_withheld", f"the compressed body {how}, so it cannot be masked")
