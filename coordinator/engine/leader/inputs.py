"""The kinds of input that the leader reads, and the checks that come before any decision."""

from typing import NamedTuple

from coordinator.errors import InvalidInput
from coordinator.protocol.codec import decode
from coordinator.protocol.enums import Lane, Reason
from coordinator.protocol.frames import Frame
from coordinator.protocol.values import MAX_ENVELOPE_BYTES, MAX_EXAMINED_BYTES
from coordinator.transport.ports import Record


class Gap(NamedTuple):
    """The lane's topic was trimmed or recreated, so reading goes on from another offset."""

    expected: int
    resumed: int


class ReadThrough(NamedTuple):
    """Marks that every record which the lane held at `ms`, on the worker's clock, has been
    queued."""

    ms: int


Input = Record | Gap | ReadThrough


def open_envelope(data: bytes, lane: Lane, cell: str) -> Frame | Reason:
    if len(data) > MAX_EXAMINED_BYTES:
        return Reason.OVERSIZED
    try:
        frame = decode(Frame, data)
    except InvalidInput:
        return Reason.OVERSIZED if len(data) > MAX_ENVELOPE_BYTES else Reason.MALFORMED
    if (frame.purpose, frame.cell) != (lane, cell):
        return Reason.MISDIRECTED
    return frame if frame.authentic() else Reason.BAD_SIGNATURE
