"""The kinds of input that the leader reads, and the checks that come before any decision."""

from typing import NamedTuple

from coordinator.errors import InvalidInput
from coordinator.protocol.codec import decode
from coordinator.protocol.enums import Lane, Reason
from coordinator.protocol.frames import VERSION, Frame
from coordinator.protocol.reports import Reports
from coordinator.protocol.values import MAX_ENVELOPE_BYTES
from coordinator.transport.ports import Record

MAX_EXAMINED_BYTES = 1024 * 1024
"""An oversized envelope up to this size is still opened, so that its sender gets a refusal."""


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
    if not frame.authentic():
        return Reason.BAD_SIGNATURE
    return frame if frame.v == VERSION else Reason.UNKNOWN_FORMAT


def open_reports(frame: Frame, size: int) -> Reports | Reason:
    if size > MAX_ENVELOPE_BYTES:
        return Reason.OVERSIZED
    try:
        return frame.read(Reports)
    except InvalidInput:
        return Reason.MALFORMED
