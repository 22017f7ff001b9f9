"""A Faust agent that checks the proxy's decision records, and copies them to the `ocsf` topic."""

import asyncio
from collections.abc import Sequence
from contextlib import AsyncExitStack, aclosing
from dataclasses import replace

from coordinator.cell_log import log
from coordinator.config import KafkaSettings
from coordinator.errors import Unavailable
from coordinator.ops.audit.export import compact
from coordinator.ops.requests.batches import BatchVerifier
from coordinator.protocol.request_records import message_key
from coordinator.replay.log_reader import records
from coordinator.transport.connection import Connection
from coordinator.transport.ports import Message, OutOfRange, Record, Topic, Writer
from streams import following


def group(kafka: KafkaSettings) -> str:
    return f"{kafka.prefix}.ocsf-requests"


class RequestExporter(following.Follower):
    def __init__(
        self, kafka: KafkaSettings, cells: Sequence[Connection], partition: int, writer: Writer
    ) -> None:
        super().__init__(str(partition))
        self._kafka, self._writer = kafka, writer
        self._connection = replace(cells[0], partition=partition)
        self._cells = {
            message_key(each.cell): (each.partition, BatchVerifier(each.all_roots, each.cell))
            for each in cells
        }
        self._position: int | None = None

    def _forget(self) -> None:
        self._position = None

    async def _advance(self, delivered: Record | None) -> None:
        if delivered is not None and delivered.offset == self._position:
            return await self._export(delivered)
        partition = self._connection.partition
        first, end = await self._connection.bus.bounds(Topic.REQUESTS, partition)
        if (start := self._position) is None:
            start = await following.committed(
                self._kafka, group(self._kafka), Topic.REQUESTS, partition
            )
        if start is not None and start < first:
            lost = first - start
            log.error("%d batches of decision records expired before they were exported", lost)
        start = self._position = start if start is not None and first <= start <= end else first
        end = end if delivered is None else delivered.offset + 1
        try:
            async with aclosing(records(self._connection, Topic.REQUESTS, start, end)) as found:
                async for record in found:
                    await self._export(record)
        except OutOfRange:
            raise Unavailable("kafka", "decision records expired while they were read") from None
        return None

    async def _export(self, record: Record) -> None:
        if cell := self._cells.get((record.key or b"").partition(b"\0")[0] + b"\0"):
            partition, verifier = cell
            if (batch := verifier.open(record)) is None:
                log.warning("no owner signed offset %d of partition %s", record.offset, self.name)
            await self._writer.send(
                [
                    Message(Topic.OCSF, partition, compact(event).encode(), row.id.encode())
                    for row, event in (batch.records if batch else ())
                ]
            )
        self._position = record.offset + 1


async def stream(kafka: KafkaSettings, cells: Sequence[Connection], stop: asyncio.Event) -> None:
    bus, exporters = cells[0].bus, {}
    async with AsyncExitStack() as exits:
        for partition in range(await bus.partitions(Topic.REQUESTS)):
            writer = await exits.enter_async_context(bus.writer())
            exporters[partition] = RequestExporter(kafka, cells, partition, writer)
        await following.follow(kafka, group(kafka), Topic.REQUESTS, exporters, stop)
