"""Give each partition's records to a follower, in a Faust agent, with none skipped.

A message is acknowledged only after its follower has finished with it, because Faust would
otherwise commit a message whose agent raised. Faust can also drop messages around a rebalance, so a
follower keeps its own position and reads whatever it was not given.
"""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import aclosing
from functools import partial
from typing import Any

from aiokafka.protocol.commit import OffsetCommitRequest

from coordinator.cell_log import log
from coordinator.config import KafkaSettings
from coordinator.engine.log.chain import ChainBroken
from coordinator.errors import Damaged, Unavailable
from coordinator.ops.audit.scan import LogScan
from coordinator.ops.audit.source import LogSource
from coordinator.replay.log_reader import require_tip_in_log
from coordinator.transport.connection import Connection
from coordinator.transport.kafka.bus import about_groups, admin
from coordinator.transport.kafka.topics import topic_name
from coordinator.transport.ports import Record, Topic
from streams.membership import make_app, stay_in_group

COMMIT_EVERY_S = 1.0
CATCH_UP_EVERY_S = 3.0
RETRY_S = 0.5
OFFSET_RETENTION_MS = 100 * 365 * 24 * 60 * 60 * 1000
"""Unless a commit names its own retention, Kafka drops it 7 days after the last agent stops."""
_SETTINGS = {
    "broker_commit_interval": COMMIT_EVERY_S,
    # A log that is deleted is unassigned, and by default its return is not seen for five minutes.
    "consumer_metadata_max_age_ms": 2000,
    # Faust would not stop or rebalance while a message waits. It is simply delivered again.
    "stream_wait_empty": False,
}


async def committed(kafka: KafkaSettings, group: str, topic: Topic, partition: int) -> int | None:
    async with admin(kafka) as client:
        offsets = await about_groups(lambda: client.list_consumer_group_offsets(group))
    found = offsets.get((topic_name(kafka, topic), partition))
    return None if found is None or found.offset < 0 else int(found.offset)


class Follower(ABC):
    def __init__(self, name: str) -> None:
        self.name, self._lock, self.is_retrying = name, asyncio.Lock(), False

    async def advance(self, delivered: Record | None) -> None:
        """Work up to `delivered`, or to the end if it is None, retrying through outages."""
        async with self._lock:
            while True:
                try:
                    await self._advance(delivered)
                    self.is_retrying = False
                    return
                except Unavailable as error:
                    if not self.is_retrying:
                        log.warning("%s: %s; retrying", self.name, error)
                    self.is_retrying = True
                    await asyncio.sleep(RETRY_S)

    async def reset(self) -> None:
        async with self._lock:
            self._forget()

    @abstractmethod
    async def _advance(self, delivered: Record | None) -> None: ...

    @abstractmethod
    def _forget(self) -> None:
        """Drop the position, because another agent has the partition now."""


class LogFollower(Follower):
    """Follows a cell's accepted log. At a break, it waits for a recovery and skips nothing."""

    def __init__(self, connection: Connection, source: LogSource) -> None:
        super().__init__(connection.cell)
        self._connection, self._source = connection, source
        self._scan: LogScan | None = None

    @abstractmethod
    async def _begin(self) -> LogScan: ...

    @abstractmethod
    async def _read(self, scan: LogScan, records: Sequence[Record]) -> None:
        """Take records, some of which `scan` may have passed, and send what they lead to."""

    def _forget(self) -> None:
        self._scan = None

    async def _advance(self, delivered: Record | None) -> None:
        if self._scan is not None and delivered is None and not self._scan.broken:
            try:
                await require_tip_in_log(self._connection, self._scan.chain)
            except ChainBroken:  # the log was cut or trimmed, so the position means nothing
                self._scan = None
        scan = self._scan = self._scan or await self._begin()
        if delivered is None or delivered.offset > scan.offset:
            first, end = await self._source.extent()
            end = end if delivered is None else delivered.offset
            async with aclosing(self._source.pages(max(scan.offset, first), end)) as pages:
                async for page in pages:
                    await self._read(scan, page)
        await self._read(scan, [delivered] if delivered else [])
        if scan.broken and delivered is not None:
            await self._advance(None)  # a recovery may follow
        try:
            scan.require_unbroken()
        except Damaged as damage:
            if scan.chain.tip is None and (await self._source.extent())[0] > 0:
                raise  # waiting would not bring back what was trimmed
            raise Unavailable("worker", f"{damage}; waiting for a recovery") from None


async def follow(
    kafka: KafkaSettings,
    group: str,
    topic: Topic,
    followers: Mapping[int, Follower],
    stop: asyncio.Event,
) -> None:
    """Run until `stop` is set. An error that is not an outage sets it, and is raised."""
    failure: asyncio.Future[None] = asyncio.get_running_loop().create_future()
    mine: set[int] = set()
    # Neither Faust nor aiokafka has a setting for it. It suits every group that this process is in.
    OffsetCommitRequest.DEFAULT_RETENTION_TIME = OFFSET_RETENTION_MS

    async def stop_on_error(work: Callable[[], Any]) -> None:
        try:
            await work()
        except Exception as error:  # Faust would restart the agent at the next message
            if not failure.done():
                failure.set_exception(error)
            stop.set()
            await asyncio.Future()

    async def agent(events: Any) -> None:
        async for event in events.noack().events():
            message = event.message
            # Another deployment's cell may share the topic, and must not be marked as done.
            if follower := followers.get(message.partition):
                at_ms = round(message.timestamp * 1000)
                record = Record(message.offset, message.key, message.value or b"", at_ms)
                await stop_on_error(partial(follower.advance, record))
                await events.ack(event)

    async def catch_up_periodically(partition: int, follower: Follower) -> None:
        """Read to the end, in case Faust dropped the last message and no other follows."""
        while True:
            await asyncio.sleep(CATCH_UP_EVERY_S)
            await (follower.advance(None) if partition in mine else follower.reset())

    def assigned(partitions: set[int]) -> None:
        mine.clear()
        mine.update(partitions)
        names = [follower.name for at, follower in followers.items() if at in mine]
        what = "cells" if topic is Topic.LOG else f"partitions of {topic}"
        log.info("assigned %s: %s", what, ", ".join(names) or "none")

    app = partial(make_app, kafka, group, topic, agent, assigned, **_SETTINGS)
    catching_up = [
        asyncio.create_task(stop_on_error(partial(catch_up_periodically, *each)))
        for each in followers.items()
    ]
    try:
        await stay_in_group(app, stop)
    finally:
        for task in catching_up:
            task.cancel()
    if failure.done():
        failure.result()
