"""Read a cell's log from Kafka into a `Chain`."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing

from coordinator.cell_log import CellLog
from coordinator.engine.log.chain import Chain, Skipped
from coordinator.errors import InvalidInput, Unavailable
from coordinator.protocol.codec import decode
from coordinator.protocol.frames import Frame
from coordinator.protocol.records import Batch, Claim, Genesis
from coordinator.transport.connection import Connection
from coordinator.transport.ports import AnyTopic, OutOfRange, Reader, Record, Topic

STALL_S = 10.0
LOST = "Kafka was restored, truncated or recreated"


def empty_chain(connection: Connection) -> Chain:
    return Chain(connection.cell, connection.partition, connection.root, connection.roots)


async def read_some(reader: Reader) -> list[Record]:
    """Return the next records, which are known to exist, or raise `Unavailable`."""
    start, found = reader.position, await reader.read(STALL_S)
    if reader.position == start:
        raise Unavailable("kafka", f"Kafka did not deliver offset {start} in {STALL_S:g} s")
    return found


async def records(
    connection: Connection, topic: AnyTopic, start: int, end: int
) -> AsyncGenerator[Record, None]:
    if start >= end:
        return
    async with connection.bus.reader(topic, connection.partition, start) as reader:
        while reader.position < end:
            for record in await read_some(reader):
                if record.offset < end:
                    yield record
            await asyncio.sleep(0)  # a long replay must not starve the worker's other cells


async def end_of_log(connection: Connection, chain: Chain) -> int:
    """Return the log's end offset. Halt if the log no longer holds the chain's position."""
    first, end = await connection.bus.bounds(Topic.LOG, connection.partition)
    if chain.offset < first:
        why = f"it was trimmed to {first}, and no snapshot covers that (see snapshot_keys)"
        raise chain.halt(chain.offset, why)
    if chain.offset > end:
        raise chain.halt(chain.offset, f"the log ends at offset {end}, so {LOST}")
    return end


async def require_tip_in_log(connection: Connection, chain: Chain) -> None:
    """Halt unless the log still has the chain's last batch where the chain found it.

    Kafka's clients do not notice a log that was cut short and has grown back past their position.
    """
    await end_of_log(connection, chain)
    first, _ = await connection.bus.bounds(Topic.LOG, connection.partition)
    if (tip := chain.tip) is None or tip.offset < first:
        return
    try:
        found = [
            record async for record in records(connection, Topic.LOG, tip.offset, tip.offset + 1)
        ]
        in_log = bool(found) and decode(Frame, found[0].value).digest == tip.hash
    except OutOfRange:
        raise Unavailable("kafka", "Kafka's log changed while it was being read") from None
    except InvalidInput:
        in_log = False
    if not in_log:
        raise chain.halt(tip.offset, f"batch {tip.seq} was here, and the log now lacks it")


def read(chain: Chain, record: Record) -> Genesis | Claim | Batch | Skipped:
    entry = chain.read(record.offset, record.value)
    if isinstance(entry, Skipped):
        log = CellLog(chain.cell)
        report = log.warning if entry.foreign else log.debug
        report("skipped log offset %d: %s", record.offset, entry.why)
    return entry


async def replay(connection: Connection, chain: Chain | None = None) -> Chain:
    """Read to the log's present end, continuing `chain` or starting from the first record."""
    chain = chain or empty_chain(connection)
    end = await end_of_log(connection, chain)
    try:
        async with aclosing(records(connection, Topic.LOG, chain.offset, end)) as found:
            async for record in found:
                read(chain, record)
    except OutOfRange:
        raise Unavailable("kafka", "Kafka's log changed while it was being read") from None
    chain.offset = end
    return chain
