"""What the log is made of."""

from typing import Annotated

from pydantic import Field

from coordinator.protocol.enums import Lane, Reason
from coordinator.protocol.events import Event
from coordinator.protocol.replies import Change, Refusal
from coordinator.protocol.values import (
    Bytes,
    Count,
    Digest,
    Id,
    Incarnation,
    KeyId,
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
    """Signed by a root key: every lower incarnation is over."""

    incarnation: Incarnation
    expires_ms: Count
    """It means nothing to a log whose wall time is past this, so a copy cannot be used later."""
    chunk: Bytes | None = None
    """A part of the state that this incarnation starts from."""


class Salvage(Model):
    cause: str
    sealed_ms: Count
    survivor: Head | None = None
    """The last batch that could be recovered."""
    chunks: Annotated[tuple[Digest, ...], Field(min_length=1)]


class Genesis(Model):
    """An incarnation's first record, signed by a root key. Its events declare the first keys."""

    incarnation: Incarnation
    partition: Partition
    events: Events
    salvage: Salvage | None = None


class Claim(Model):
    incarnation: Incarnation
    term: Count
    nonce: Nonce
    worker: Id


class BatchTime(Model):
    """A cell's clocks. None of them ever falls."""

    cell_ms: Count = 0
    """Measures leases. It never runs faster than real time."""
    heard_ms: Count = 0
    """Stands still while the cell cannot hear its replicas. Measures every other timer."""
    wall_ms: Count = 0
    """Unix time, against which commands expire."""
    read_ms: Count = 0
    """Unix time by which the commands lane was last read to its end. Outcomes are forgotten by it,
    so a retry that was sent in time finds its outcome however long it waited to be read."""


class Position(Model):
    """How far a lane has been read."""

    offset: Count = 0
    checksum: Count | None = None
    """CRC-32 of the record before `offset`, which tells a recreated topic from the old one."""


class RequestInfo(Model):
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


class Decision(Model):
    """Events with their cause. `asked` is absent for timers and for reports that were accepted."""

    asked: RequestInfo | None = None
    refusal: Refusal | None = None
    events: Events = ()
    changes: tuple[Change, ...] | None = None


class Batch(Model):
    incarnation: Incarnation
    term: Count
    claim: Digest
    seq: Count
    previous: Digest
    time: BatchTime
    inputs: dict[Lane, Position]
    decisions: tuple[Decision, ...]
    set_aside: dict[Reason, Count] | None = None
    """How many input records had no known sender, by fault."""
    resigned: bool | None = None
    """The writer is shutting down, so a standby need not wait for silence."""
