"""Mask the frames that a WebSocket server sends (RFC 6455, section 5.2)."""

from coordinator.proxy.errors import ProxyError
from coordinator.proxy.masking.masker import Masker

FRAMES_PER_CALL = 64

_FINAL, _RESERVED, _CONTROL, _OPCODE = 0x80, 0x70, 0x08, 0x0F
_MASKED, _MAX_SHORT_LENGTH = 0x80, 125
_LENGTH_BYTES = {126: 2, 127: 8}


class FrameMasker:
    """Mask each message as one stream, so that a secret split across fragments is found.

    What has arrived of a message is passed on as a fragment of its own, so nothing is buffered.
    """

    def __init__(self, masker: Masker) -> None:
        self._masker, self._unread = masker, bytearray()
        self._left: int | None = None
        """The bytes of the current data frame that are still to come. None between frames."""
        self._opcode, self._final = 0, False

    def add(self, data: bytes) -> None:
        self._unread += data

    def take(self) -> bytes | None:
        """Return the next few masked frames, or None if more data is needed first."""
        frames: list[bytes] = []
        while len(frames) < FRAMES_PER_CALL and (frame := self._next()) is not None:
            frames.append(frame)
        return b"".join(frames) if frames else None

    def _next(self) -> bytes | None:
        if self._left is None:
            if (header := self._header()) is None:
                return None
            first, size, length = header
            if first & _CONTROL:
                if len(self._unread) < size + length:
                    return None
                return frame_of(first, self._masker.mask(self._consume(size + length)[size:]))
            self._consume(size)
            self._opcode |= first & _OPCODE
            self._left, self._final = length, bool(first & _FINAL)
        if self._left and not self._unread:
            return None
        data = self._consume(self._left)
        self._left = self._left - len(data) or None
        final = self._final and self._left is None
        payload, opcode, self._opcode = self._masker.feed(data, final=final), self._opcode, 0
        return frame_of(opcode | (_FINAL if final else 0), payload)

    def _header(self) -> tuple[int, int, int] | None:
        """Return the first byte, the header's size and the payload's, once all have arrived."""
        if len(self._unread) < 2:
            return None
        first, length = self._unread[:2]
        if first & _RESERVED or length & _MASKED or (first & _CONTROL and length in _LENGTH_BYTES):
            why = "a WebSocket frame is compressed or malformed, so it cannot be masked"
            raise ProxyError("response_withheld", why)
        size = 2 + _LENGTH_BYTES.get(length, 0)
        if len(self._unread) < size:
            return None
        return first, size, int.from_bytes(self._unread[2:size]) if size > 2 else length

    def _consume(self, most: int) -> bytes:
        data = bytes(self._unread[:most])
        del self._unread[: len(data)]
        return data


def frame_of(first: int, payload: bytes) -> bytes:
    if (length := len(payload)) <= _MAX_SHORT_LENGTH:
        return bytes((first, length)) + payload
    code = 126 if length < 1 << 16 else 127
    return bytes((first, code)) + length.to_bytes(_LENGTH_BYTES[code]) + payload
