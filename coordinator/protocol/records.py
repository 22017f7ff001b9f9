"""The records of the log: a genesis, then claims and batches, and perhaps a recovery."""

from contextlib import suppress
from typing import Annotated

import msgspec
from pydantic import Field

from coordinator.protocol.codec import fast_decoder
from coordinator.protocol.enums import Lane, Reason
from coordinator.protocol.events import Event
from coordinator.protocol.fast_structs import FastStruct, written
from coordinator.protocol.frames import Frame
from coordinator.protocol.levels import LATEST_LEVEL
from coordinator.protocol.limits import RECORD_LIMITS, require_within
from coordinator.protocol.replies import Change, Refusal
from coordinator.protocol.values import (
    Bytes,
    Count,
    Digest,
    Id,
    Incarnation,
    KeyId,
    Line,
    Model,
    Nonce,
    Partition,
)

Events = tuple[Annotated[Event, Field(discriminator="kind")], ...]


class Head(Model):
    """A signed statement that the log holds this batch."""

    incarnation: Incarnation
    seq: Count
    hash: Digest


class Recovery(Model):
    """A root key's statement that every lower incarnation has ended."""

    incarnation: Incarnation
    expires_ms: Count
    """A log whose wall time is past this ignores the record, so a copy cannot be used later."""
    chunk: Bytes | None = None
    """A part of the state that this incarnation starts from."""


class Salvage(Model):
    cause: str
    sealed_ms: Count
    survivor: Head | None = None
    """The last batch that could be recovered."""
    chunks: Annotated[tuple[Digest, ...], Field(min_length=1)]


class Genesis(FastStruct):
    """An incarnation's first record, signed by a root key. Its events declare the first keys."""

    incarnation: Incarnation
    partition: Partition
    events: Events
    salvage: Salvage | None = None


class Claim(Model):
    """A worker's attempt to lead. It succeeds if its term is the highest in the log so far."""

    incarnation: Incarnation
    term: Count
    nonce: Nonce
    worker: Id


class BatchTime(FastStruct):
    """The cell's clocks when a batch was decided. None of them ever goes back."""

    cell_ms: Count = written(0)
    """Measures leases. It never runs faster than real time."""
    connected_ms: Count = written(0, name="heard_ms")
    """Runs only while the leader is connected to its replicas. Measures every other timer."""
    wall_ms: Count = written(0)
    """Unix time, against which commands expire."""
    read_ms: Count = written(0)
    """The Unix time at which the commands lane was last read to its end. Outcomes expire by this
    clock, so a retry that was sent in time finds its outcome however long it waited to be read."""


class Position(Model):
    """How far a lane has been read."""

    offset: Count = 0
    checksum: Count | None = None
    """CRC-32 of the record before `offset`, which tells a recreated topic from the old one."""


class RequestInfo(FastStruct):
    """Who sent a message, and what it was about."""

    key: KeyId
    kind: str
    via: KeyId | None = None
    """The HTTP API's key, if it relayed the command."""
    workspace: Id | None = None
    sandbox: Id | None = None
    replica: KeyId | None = None
    epoch: Count | None = None
    command_id: Id | None = None
    digest: Digest | None = None
    remember_until_ms: Count | None = None
    spent: bool | None = None
    """From level 2: it is a conditional removal, and no copy of it may be decided again."""
    actor: Line | None = None
    reason: Line | None = None


class Decision(FastStruct):
    """Events with their cause. `asked` is absent for timers and for reports that were accepted."""

    asked: RequestInfo | None = None
    refusal: Refusal | None = None
    events: Events = written(())
    changes: tuple[Change, ...] | None = None


class Batch(FastStruct):
    incarnation: Incarnation
    term: Count
    claim: Digest
    seq: Count
    previous: Digest
    time: BatchTime
    inputs: dict[Lane, Position]
    decisions: tuple[Decision, ...]
    set_aside: dict[Reason, Count] | None = None
    """How many messages were counted and not logged, such as those of unknown senders, by
    reason."""
    resigned: bool | None = None
    """The writer is shutting down, so a standby need not wait for silence."""
    began_ms: Count | None = None
    """From level 2: the Unix time of its first change, with which the rows it writes are dated."""


_BATCH_DECODER = fast_decoder(Batch)


def decode_batch_fast(frame: Frame) -> Batch:
    """Decode a signed batch, checking its names and types but not the ranges of its values.

    The full check is a third of the cost of a replay. It is still run on a batch that fails here,
    because its error names the cause.
    """
    with suppress(msgspec.MsgspecError, ValueError, RecursionError):
        if frame.v <= LATEST_LEVEL:
            require_within(frame.body, RECORD_LIMITS)
            return _BATCH_DECODER.decode(frame.body)
    return frame.read(Batch)
