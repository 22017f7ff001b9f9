"""Read a partition's records, or a cell's accepted batches, from the newest to the oldest.

Each batch names the hash of the one before. So a reader that starts from a batch which it trusts
needs no signature and no claim to pass over the records that were not accepted.
"""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import NamedTuple

import msgspec

from coordinator.errors import InvalidInput, Unavailable
from coordinator.protocol.codec import decode
from coordinator.protocol.frames import Frame, Purpose
from coordinator.replay import log_reader
from coordinator.transport.connection import Connection
from coordinator.transport.ports import OutOfRange, Record, Topic

BYTES_AT_ONCE = 4 * 1024 * 1024
FEWEST_RECORDS, MOST_RECORDS = 16, 4096


class Link(NamedTuple):
    """The record with this hash, which is at this offset or before it."""

    offset: int
    hash: bytes


class Accepted(NamedTuple):
    link: Link
    frame: Frame
    seq: int | None
    """None for the first record of an incarnation."""


class _Header(msgspec.Struct):
    seq: int
    previous: bytes


async def newest_first(
    connection: Connection, topic: Topic, first: int, end: int
) -> AsyncGenerator[Record, None]:
    count = FEWEST_RECORDS
    while end > first:
        begin = max(first, end - count)
        try:
            found = [each async for each in log_reader.records(connection, topic, begin, end)]
        except OutOfRange:
            raise Unavailable("kafka", f"Kafka's {topic} changed while it was being read") from None
        for record in reversed(found):
            yield record
        fitting = count * BYTES_AT_ONCE // (1 + sum(len(each.value) for each in found))
        end, count = begin, max(FEWEST_RECORDS, min(fitting, 4 * count, MOST_RECORDS))


async def accepted_from(connection: Connection, start: Link) -> AsyncGenerator[Accepted, None]:
    """End with an incarnation's first record, or earlier if the log has been trimmed."""
    first, end = await connection.bus.bounds(Topic.LOG, connection.partition)
    end, wanted = min(end, start.offset + 1), start.hash
    async with aclosing(newest_first(connection, Topic.LOG, first, end)) as found:
        async for record in found:
            await asyncio.sleep(0)
            try:
                frame = decode(Frame, record.value)
            except InvalidInput:
                continue
            if frame.digest != wanted:
                continue
            link = Link(record.offset, wanted)
            if frame.purpose != Purpose.BATCH:
                yield Accepted(link, frame, None)
                return
            header = msgspec.msgpack.decode(frame.body, type=_Header)
            yield Accepted(link, frame, header.seq)
            wanted = header.previous
