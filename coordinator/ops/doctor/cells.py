"""Check that a cell has a leader, and that it decides the input that is waiting now in time.

A count of waiting records says little, since a healthy cell always has some. The batches are read
without checking who signed them, which is `audit verify`'s job.
"""

from collections.abc import AsyncIterator
from contextlib import suppress
from typing import NamedTuple

from coordinator.config import Config
from coordinator.errors import InvalidInput
from coordinator.ops.doctor.findings import NOTICEABLE_SKEW_MS, Finding, skew
from coordinator.protocol.codec import decode
from coordinator.protocol.enums import Lane
from coordinator.protocol.frames import Frame, Purpose
from coordinator.protocol.records import Batch
from coordinator.replay.log_reader import records
from coordinator.transport.connection import Connection, connect
from coordinator.transport.ports import Topic

RECORDS_SEARCHED = 16
POLL_S = 0.1


class LatestBatch(NamedTuple):
    batch: Batch
    appended_ms: int


async def examine(config: Config, cell: str, timeout_s: float) -> AsyncIterator[Finding]:
    check = f"cell {cell}"
    async with connect(config, cell) as connection:
        clock, bus, partition = connection.clock, connection.bus, connection.partition
        began, first = clock.now(), await _latest(connection)
        first_checkpoint = await connection.projection.checkpoint()
        ends = {lane: (await bus.bounds(Topic(lane), partition))[1] for lane in Lane}
        while True:
            latest, checkpoint = await _latest(connection), await connection.projection.checkpoint()
            waited_s, now_ms = clock.now() - began, clock.wall_ms()
            read = dict(zip(Lane, checkpoint.read, strict=False))
            if latest:  # Redis may be the one that lags. A batch names only the lanes that moved.
                read |= {lane: at.offset for lane, at in latest.batch.inputs.items()}
            waiting = {lane: end - read.get(lane, 0) for lane, end in ends.items()}
            lags = [f"{number:,} {lane}" for lane, number in waiting.items() if number > 0]
            if not checkpoint.ready or (first and checkpoint.seq < first.batch.seq):
                lags.append("Redis")
            # A leader writes to Redis at every heartbeat, even when it has nothing to log.
            has_leader = checkpoint.stamp != first_checkpoint.stamp or latest != first
            if checkpoint.halted or (has_leader and not lags) or waited_s >= timeout_s:
                break
            await clock.sleep(POLL_S)
    if checkpoint.halted:
        yield Finding(check, "fail", checkpoint.halted, "follow the runbook for a halted cell")
    elif not has_leader:
        remedy = "run `coordinator serve`, or read the workers' logs"
        yield Finding(check, "fail", f"no worker has led it for {timeout_s:g} s", remedy)
    elif lags:
        message = f"after {timeout_s:g} s, cell {cell} is still behind on: {', '.join(lags)}"
        remedy = "set quotas or add a cell; for Redis, read the leader's log"
        yield Finding("lag", "fail", message, remedy)
    else:
        yield Finding(check, "ok", "a worker leads it")
        yield Finding("lag", "ok", f"cell {cell} and its Redis caught up within {waited_s:.1f} s")
    if latest is not None:
        worker, decided_ms = f"the leader of {cell}", latest.batch.time.wall_ms
        yield skew(worker, "Kafka", decided_ms - latest.appended_ms, affects_expiry=False)
        if (fresh := latest != first and not lags) or decided_ms - now_ms > NOTICEABLE_SKEW_MS:
            # The batch was decided at some moment during this check, so allow for that.
            ahead_ms = now_ms - decided_ms
            ahead_ms -= min(max(ahead_ms, 0), round(1000 * waited_s)) if fresh else 0
            yield skew("this host", worker, ahead_ms, affects_expiry=True)


async def _latest(connection: Connection) -> LatestBatch | None:
    """Return the newest batch among the log's last records, if there is one."""
    first, end = await connection.bus.bounds(Topic.LOG, connection.partition)
    found = []
    async for record in records(connection, Topic.LOG, max(first, end - RECORDS_SEARCHED), end):
        with suppress(InvalidInput):
            if (frame := decode(Frame, record.value)).purpose == Purpose.BATCH:
                frame.require_readable()
                found.append(LatestBatch(frame.read(Batch), record.at_ms))
    return max(found, key=lambda each: (each.batch.term, each.batch.seq), default=None)
