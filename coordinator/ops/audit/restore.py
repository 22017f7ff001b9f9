"""Write a cell's log from its archives into a Kafka that lacks it."""

from contextlib import aclosing

from coordinator.config import Config
from coordinator.engine.log.incarnation import seal_record
from coordinator.errors import CoordinatorError, InvalidInput
from coordinator.ops.audit.source import LogSource, OnProgress
from coordinator.ops.provision.topics import SHARED_PARTITIONS, create_topics
from coordinator.ops.provision.workers import running_workers
from coordinator.protocol.keys import SigningKey
from coordinator.replay.log_reader import records
from coordinator.transport.connection import Connection
from coordinator.transport.ports import Message, Topic


async def restore(
    config: Config,
    connection: Connection,
    archives: LogSource,
    root: SigningKey | None,
    replication: int,
    update: OnProgress,
) -> int:
    """Verify and write the archives, and return the number of records written.

    With `root`, append a seal record, because the archives may lack the log's last records.
    """
    scan = archives.new_scan()
    await archives.feed(scan, update)
    scan.finish()
    if archives.partition != connection.partition:
        raise InvalidInput(f"the cell was made on partition {archives.partition}; see [cells]")
    if root is not None and root.public.raw not in scan.chain.roots:
        raise InvalidInput("keys.root is not a current root key of the archived cell")

    async def create(*topics: Topic) -> None:
        sizes = {"cells": max(config.cells.values()) + 1, "shared_partitions": SHARED_PARTITIONS}
        await create_topics(config.kafka, **sizes, replication=replication, only=topics)

    # A worker cannot start without the snapshots topic, so none can lead a half-restored log.
    await create(Topic.LOG)
    if await running_workers(config.kafka):
        raise CoordinatorError("workers are running, and would lead a half-restored log; stop them")

    first, end = await archives.extent()
    held = await _restored_already(connection, archives, first, end)
    written = 0
    async with (
        connection.bus.writer() as writer,
        aclosing(archives.pages(first + held, end)) as pages,
    ):
        async for page in pages:
            messages = [Message(Topic.LOG, connection.partition, record.value) for record in page]
            offsets = await writer.send(messages)
            written += len(page)
            if page and offsets[-1] != held + written - 1:
                raise CoordinatorError("something else wrote to the log; delete it and begin again")
            update(held + written, end - first)
        if root is not None:
            now_ms = max(connection.clock.wall_ms(), scan.state.time.wall_ms)
            seal = seal_record(root, connection.cell, scan.state.incarnation + 1, now_ms)
            await writer.send([Message(Topic.LOG, connection.partition, seal)])
    await create(*Topic)
    return written


async def _restored_already(
    connection: Connection, archives: LogSource, first: int, end: int
) -> int:
    """Count the records that an interrupted restore wrote. Raise if the log holds any others."""
    start, held = await connection.bus.bounds(Topic.LOG, connection.partition)
    refusal = CoordinatorError(f"cell {connection.cell} has a log, which is never overwritten")
    if start > 0 or held > end - first:
        raise refusal
    async with (
        aclosing(records(connection, Topic.LOG, 0, held)) as found,
        aclosing(archives.pages(first, first + held)) as pages,
    ):
        async for page in pages:
            for record in page:
                if (await anext(found)).value != record.value:
                    raise refusal
    return held
