"""Mask a body of messages that each start with their length, as gRPC, gRPC-Web and Connect send."""

from coordinator.proxy.errors import ProxyError
from coordinator.proxy.masking.masker import Masker

PREFIX_BYTES = 5

_COMPRESSED = 0x01


def has_messages(content_type: bytes) -> bool:
    return content_type.lower().startswith((b"application/grpc", b"application/connect+"))


class MessageMasker:
    """Let a message end, as its sender may be waiting for an answer to it."""

    def __init__(self, masker: Masker) -> None:
        self._masker, self._prefix, self._left = masker, b"", 0
        self.was_compressed = False
        """Whether any message so far was, and so could not be searched."""

    def feed(self, data: bytes, *, final: bool = False) -> bytes:
        at = 0
        while at < len(data):
            if self._left:
                taken = min(self._left, len(data) - at)
                self._left, at = self._left - taken, at + taken
            else:
                more = data[at : at + PREFIX_BYTES - len(self._prefix)]
                self._prefix, at = self._prefix + more, at + len(more)
                if len(self._prefix) < PREFIX_BYTES:
                    break
                self.was_compressed |= bool(self._prefix[0] & _COMPRESSED)
                self._left, self._prefix = int.from_bytes(self._prefix[1:]), b""
        masked = self._masker.feed(data, final=final)
        return masked if self._left else masked + self._masker.release()


def compressed_message() -> ProxyError:
    return ProxyError("response_withheld", "a message is compressed, so it cannot be masked")
