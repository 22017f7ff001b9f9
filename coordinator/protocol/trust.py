"""Verify a cell's messages with nothing but root public keys."""

from typing import TypeVar

from coordinator.errors import InvalidInput
from coordinator.protocol.cell_keys import CellKeys
from coordinator.protocol.codec import decode, peek
from coordinator.protocol.directives import Notice
from coordinator.protocol.encryption import Cipher, Encrypted
from coordinator.protocol.frames import Frame, Purpose
from coordinator.protocol.replies import Replies

B = TypeVar("B", Notice, Replies)


class TrustStore(CellKeys):
    level: int | None = None
    """The format level of the last message that it opened."""

    def open(
        self, model: type[B], purpose: Purpose, data: bytes, cipher: Cipher | None = None
    ) -> B:
        """Verify a message and return its body. An encrypted one needs its recipient's `cipher`."""
        frame = decode(Frame, data)
        frame.require(purpose, self.cell)
        # Anyone can sign a frame, and a body may be large, so it is read only if a cell key did.
        key, serial = self._cell_key(peek(frame.body, "certificate"))
        if key != frame.signer:
            raise InvalidInput("the certificate is for another key")
        frame.require_readable()
        if peek(frame.body, "cipher") is None:
            body = frame.read(model)
        elif cipher is None:
            raise InvalidInput("it is encrypted")
        else:
            body = decode(model, cipher.decrypt(frame.key, frame.read(Encrypted)))
        self.level = frame.v
        self._floor = max(self._floor, min(body.floor, serial))
        return body
