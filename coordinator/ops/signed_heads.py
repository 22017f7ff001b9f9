"""Collect the signed heads that are stored outside the log.

If one names a batch that the log lacks, the log has lost its last records.
"""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import ValidationError

from coordinator.engine.log.snapshot import Manifest
from coordinator.errors import InvalidInput, Unavailable
from coordinator.files import read_text
from coordinator.protocol.codec import checked, decode, explain
from coordinator.protocol.frames import Frame, Purpose
from coordinator.protocol.records import Head
from coordinator.protocol.reports import Reports
from coordinator.protocol.values import Bytes, Count, Model, Name
from coordinator.replay import log_reader
from coordinator.transport.connection import Connection
from coordinator.transport.ports import OutOfRange, Topic

REDIS, HEARTBEATS, SNAPSHOTS = "redis", "heartbeats", "snapshots"
REPORTS_SEARCHED = 2000
MAX_HEAD_BYTES = 1024
MAX_HEAD_FILE_BYTES = 16 * 1024


class SignedHead(NamedTuple):
    """A head with a valid signature. Only the log can say whether the signer was a cell key."""

    head: Head
    signer: bytes
    frame: bytes
    level: int


class HeadsFound(NamedTuple):
    source: str
    heads: tuple[SignedHead, ...] = ()
    failure: str | None = None
    """Why the source could not be read to its end."""


class HeadFile(Model):
    # What `audit head` saves, to be kept out of reach of those who run Kafka.
    v: Literal[1] = 1
    cell: Name
    seq: Count
    frame: Bytes

    @classmethod
    def of(cls, data: bytes, cell: str) -> "HeadFile":
        return cls(cell=cell, seq=open_signed_head(data, cell).head.seq, frame=data)

    @classmethod
    def read(cls, path: Path, cell: str) -> SignedHead:
        try:
            stored = cls.model_validate_json(read_text(path, MAX_HEAD_FILE_BYTES, "the head"))
            return open_signed_head(stored.frame, cell)
        except ValidationError as error:
            raise InvalidInput(f"{path} is not from `audit head`: {explain(error)}") from None
        except InvalidInput as error:
            raise InvalidInput(f"{path} holds no signed head of cell {cell}: {error}") from None


def open_signed_head(data: bytes, cell: str) -> SignedHead:
    if len(data) > MAX_HEAD_BYTES:
        raise InvalidInput(f"a signed head is at most {MAX_HEAD_BYTES} bytes")
    frame = decode(Frame, data)
    frame.require(Purpose.HEAD, cell)
    return SignedHead(frame.read(Head), frame.key, data, frame.v)


async def collect_heads(connection: Connection, source: str) -> HeadsFound:
    """Collect one source's heads. Call this before reading the log's end, so none is newer."""
    heads, failure = {}, None
    try:
        async with aclosing(_READERS[source](connection)) as found:
            async for signed in found:
                heads[signed.head, signed.signer] = signed
    except Unavailable as error:
        failure = str(error)
    except OutOfRange:
        failure = "its topic was trimmed while it was being read"
    return HeadsFound(source, tuple(heads.values()), failure)


async def _from_redis(connection: Connection) -> AsyncGenerator[SignedHead, None]:
    checkpoint = await connection.projection.checkpoint()
    with suppress(InvalidInput):
        yield open_signed_head(checkpoint.head or b"", connection.cell)


async def _from_heartbeats(connection: Connection) -> AsyncGenerator[SignedHead, None]:
    first, end = await connection.bus.bounds(Topic.REPORTS, connection.partition)
    start = max(first, end - REPORTS_SEARCHED)
    async with aclosing(log_reader.records(connection, Topic.REPORTS, start, end)) as records:
        async for record in records:
            with suppress(InvalidInput):
                # Only an envelope's newest, since each one costs a signature check.
                if data := decode(Frame, record.value).read(Reports).latest_head():
                    yield open_signed_head(data, connection.cell)


async def _from_snapshots(connection: Connection) -> AsyncGenerator[SignedHead, None]:
    first, end = await connection.bus.bounds(Topic.SNAPSHOTS, connection.partition)
    async with aclosing(log_reader.records(connection, Topic.SNAPSHOTS, first, end)) as records:
        async for record in records:
            with suppress(InvalidInput):  # most records are chunks
                frame = decode(Frame, record.value)
                frame.require(Purpose.SNAPSHOT, connection.cell)
                manifest = frame.read(Manifest)
                incarnation, tip = manifest.incarnation, manifest.tip
                head = checked(Head, incarnation=incarnation, seq=tip.seq, hash=tip.hash)
                yield SignedHead(head, frame.key, record.value, frame.v)


_READERS: dict[str, Callable[[Connection], AsyncGenerator[SignedHead, None]]] = {
    REDIS: _from_redis,
    HEARTBEATS: _from_heartbeats,
    SNAPSHOTS: _from_snapshots,
}
SOURCES = tuple(_READERS)
