"""Serve a byte range without letting it cut a secret into pieces that are too short to find.

The upstream is asked for a margin on each side. The body is masked, and the margins are removed.
"""

import re

from coordinator.proxy.errors import ProxyError

_ONE_RANGE = re.compile(rb"bytes=(?:([0-9]{1,19})-([0-9]{1,19})?|-([0-9]{1,19}))", re.IGNORECASE)
_CONTENT_RANGE = re.compile(rb"bytes ([0-9]{1,19})-([0-9]{1,19})/([0-9]{1,19}|\*)", re.IGNORECASE)


class WidenedRange:
    def __init__(self, header: bytes, margin: int) -> None:
        """Raise `ProxyError` unless the Range header asks for exactly one range."""
        match = _ONE_RANGE.fullmatch(header)
        if match is None or (match[2] and int(match[2]) < int(match[1])):
            why = "a host that has been sent a secret can be asked for only one valid byte range"
            raise ProxyError("policy_denied", why)
        self._first, self._last, self._suffix = (int(t) if t else None for t in match.groups())
        self._margin = margin
        self._to_skip = self._to_send = 0

    @property
    def header(self) -> bytes:
        """The Range header for the upstream."""
        if self._suffix is not None:
            return b"bytes=-%d" % (self._suffix + self._margin)
        last = b"" if self._last is None else b"%d" % (self._last + self._margin)
        return b"bytes=%d-%b" % (max(0, (self._first or 0) - self._margin), last)

    def narrow(self, content_range: bytes) -> tuple[int, bytes, int]:
        """Return the agent's status, Content-Range and length, given the upstream's range."""
        if (match := _CONTENT_RANGE.fullmatch(content_range)) is None:
            raise unmaskable_part()
        start, end, total = int(match[1]), int(match[2]), match[3]
        at_the_end = total == b"%d" % (end + 1)
        first = (self._first or 0) if self._suffix is None else max(0, end + 1 - self._suffix)
        if at_the_end and first > end:
            return 416, b"bytes */%b" % total, 0
        last = end if at_the_end else end - self._margin
        last = last if self._last is None else min(last, self._last)
        if start > max(0, first - self._margin) or last < first:
            raise unmaskable_part()
        self._to_skip, self._to_send = first - start, last + 1 - first
        return 206, b"bytes %d-%d/%b" % (first, last, total), self._to_send

    def trim(self, data: bytes) -> bytes:
        """Return the part of the upstream's next bytes that the agent asked for."""
        kept = data[self._to_skip : self._to_skip + self._to_send]
        self._to_skip, self._to_send = max(0, self._to_skip - len(data)), self._to_send - len(kept)
        return kept


def unmaskable_part() -> ProxyError:
    why = "the upstream sent a part of a body that could hold a part of a secret"
    return ProxyError("response_withheld", f"{why}; ask with one Range header, or for all of it")
