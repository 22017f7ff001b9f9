"""The first look at an input record, before anyone knows who sent it."""

from coordinator.errors import InvalidInput
from coordinator.protocol.codec import decode
from coordinator.protocol.enums import Lane, Reason
from coordinator.protocol.frames import VERSION, Frame
from coordinator.protocol.values import MAX_ENVELOPE_BYTES

MAX_EXAMINED_BYTES = 1024 * 1024
"""Up to here an oversized envelope is still opened, so that its sender can be told."""


def open_envelope(data: bytes, lane: Lane, cell: str) -> Frame | Reason:
    if len(data) > MAX_EXAMINED_BYTES:
        return Reason.OVERSIZED
    try:
        frame = decode(Frame, data)
    except InvalidInput:
        return Reason.OVERSIZED if len(data) > MAX_ENVELOPE_BYTES else Reason.MALFORMED
    if (frame.purpose, frame.cell) != (lane, cell):
        return Reason.MISDIRECTED
    if not frame.authentic():
        return Reason.BAD_SIGNATURE
    return frame if frame.v == VERSION else Reason.UNKNOWN_FORMAT
