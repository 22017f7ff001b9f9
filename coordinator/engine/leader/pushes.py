"""Give out tickets, and queue each authentic push at most once.

A command that was refused for its rate is not remembered, so a replay of it could apply after its
sender had been told that it did not. Tickets live in one leader's memory alone: a push whose ticket
or number this leader does not expect is dropped, and its sender turns to Kafka.
"""

from collections import OrderedDict, deque
from dataclasses import dataclass
from itertools import count
from typing import Literal

from coordinator.errors import InvalidInput
from coordinator.protocol.codec import decode
from coordinator.protocol.enums import Lane
from coordinator.protocol.frames import Frame, Purpose
from coordinator.protocol.pushes import Push
from coordinator.protocol.values import MAX_ENVELOPE_BYTES, digest_of

MAX_TICKETS = 32_768
MAX_QUEUED_PUSHES = 2048
MAX_QUEUED_BYTES = 16 * 1024 * 1024

PushOutcome = Literal["queued", "malformed", "unknown_ticket", "repeat", "bad_signature", "full"]
Holder = tuple[bytes, bytes | None]
"""A sender's public key, and its `client` unless it is a replica."""


@dataclass(slots=True)
class _Ticket:
    holder: Holder
    number: int = 0
    in_use: bool = False


class Pushes:
    def __init__(self, cell: str, secret: bytes) -> None:
        """`secret` must differ for each term, and be unknown to tenants."""
        self._cell, self._secret, self._serials = cell, secret, count()
        self._tickets: dict[bytes, _Ticket] = {}
        self._by_holder: OrderedDict[Holder, bytes] = OrderedDict()
        self.queued_bytes = 0
        self.queues: dict[Lane, deque[Frame]] = {lane: deque() for lane in Lane}
        """Each frame is rewritten as the envelope that it carried."""

    def ticket_for(self, holder: Holder) -> bytes:
        if (name := self._by_holder.get(holder)) is None:
            if len(self._by_holder) == MAX_TICKETS:
                del self._tickets[self._by_holder.popitem(last=False)[1]]
            name = digest_of(self._secret + next(self._serials).to_bytes(8))[:16]
            self._by_holder[holder], self._tickets[name] = name, _Ticket(holder)
        self._by_holder.move_to_end(holder)
        return name

    def is_used_by(self, replica_key: bytes) -> bool:
        """Say whether the replica's last answer to a directive was pushed."""
        name = self._by_holder.get((replica_key, None))
        return name is not None and self._tickets[name].in_use

    def note_unused_by(self, replica_key: bytes) -> None:
        if name := self._by_holder.get((replica_key, None)):
            self._tickets[name].in_use = False

    def receive(self, data: bytes) -> PushOutcome:
        """Check a push, with the costly signature last."""
        if len(data) > MAX_ENVELOPE_BYTES:
            return "malformed"
        try:
            frame = decode(Frame, data)
            push = frame.read(Push)
        except InvalidInput:
            return "malformed"
        if frame.purpose != Purpose.PUSH or frame.cell != self._cell:
            return "malformed"
        if (ticket := self._tickets.get(push.ticket)) is None or ticket.holder[0] != frame.key:
            return "unknown_ticket"
        if push.number <= ticket.number:
            return "repeat"
        lane = Lane.REPORTS if ticket.holder[1] is None else Lane.COMMANDS
        queue = self.queues[lane]
        if len(queue) == MAX_QUEUED_PUSHES or self.queued_bytes >= MAX_QUEUED_BYTES:
            return "full"
        if not frame.authentic():  # so each further check costs a forger a trip through Kafka
            del self._tickets[push.ticket], self._by_holder[ticket.holder]
            return "bad_signature"
        ticket.number, ticket.in_use = push.number, True
        queue.append(frame.model_copy(update={"purpose": lane.value, "body": push.body}))
        self.queued_bytes += len(push.body)
        return "queued"

    def take(self, lane: Lane) -> Frame:
        frame = self.queues[lane].popleft()
        self.queued_bytes -= len(frame.body)
        return frame
