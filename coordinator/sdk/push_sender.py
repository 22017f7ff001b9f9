"""Push envelopes to the leader, while that is known to work."""

from coordinator.protocol.codec import Encodable, encode
from coordinator.protocol.frames import Purpose, signed_bytes
from coordinator.protocol.keys import SigningKey
from coordinator.protocol.pushes import Push
from coordinator.transport.connection import Connection
from coordinator.transport.ports import LEADER
from coordinator.transport.push_link import PushLink

PAUSE_S = 2.0


class PushSender:
    def __init__(self, connection: Connection) -> None:
        self.link, self._cell, self._clock = PushLink(connection), connection.cell, connection.clock
        self.ticket: bytes | None = None
        self._number = 0
        self._missed: tuple[bytes | None, float] = None, 0.0

    @property
    def is_usable(self) -> bool:
        ticket, paused_until = self._missed
        paused = ticket == self.ticket and self._clock.now() < paused_until
        return self.ticket is not None and self.link.is_up and not paused

    def send(self, key: SigningKey, envelope: Encodable) -> None:
        if self.ticket is not None:
            self._number += 1
            push = Push(ticket=self.ticket, number=self._number, body=encode(envelope))
            self.link.send(LEADER, signed_bytes(key, Purpose.PUSH, self._cell, push))

    def missed(self) -> None:
        """Note a push that had no answer. A new leader's ticket ends the pause that follows."""
        self._missed = self.ticket or self._missed[0], self._clock.now() + PAUSE_S
        self.ticket = None
