"""Measure the memory that admitting and deleting sandboxes leaves behind."""

import asyncio
import time
from statistics import linear_regression

from redis.asyncio import Redis

from benchmarks import loads
from benchmarks.cell import deployed_cell
from benchmarks.figures import Figure
from benchmarks.logs import long_name
from benchmarks.servers import BenchServers, memory_of
from benchmarks.sizes import Sizes
from coordinator.engine.rules.compaction import MAX_ROWS_KEPT

SAMPLES = 100
CALLERS = 1024
TIMEOUT_S = 30.0
"""An outcome is kept for a minute longer than this, and memory levels off after that."""
PER_SECOND = 2000
"""The outcomes in memory follow the rate, so a rate that varied would hide the slope."""
BYTES_ALLOWED = 24


async def churn(servers: BenchServers, sizes: Sizes) -> list[Figure]:
    """Admit and delete through the SDK, at the default retention, in a pool with no replica."""
    deleted, worker_bytes, redis_bytes = [0], list[int](), list[int]()
    deployed = deployed_cell(servers, timeout=TIMEOUT_S)
    async with deployed as cell, Redis.from_url(servers.redis) as redis:
        await redis.flushall()

        async def admit_and_delete(name: str) -> None:
            await cell.authority.admit(name)
            await cell.authority.delete(name)

        began = time.monotonic()
        while deleted[-1] < sizes.deletions:
            await asyncio.sleep(began + deleted[-1] / PER_SECOND - time.monotonic())
            deleted.append(deleted[-1] + sizes.deletions // SAMPLES)
            await loads.for_each(map(long_name, range(*deleted[-2:])), admit_and_delete, CALLERS)
            worker_bytes.append(memory_of(cell.workers[0])[0])
            redis_bytes.append((await redis.info("memory"))["used_memory"])

    def slope(sizes: list[int]) -> list[float]:
        return [linear_regression(deleted[1:][SAMPLES // 4 :], sizes[SAMPLES // 4 :]).slope]

    profile = {"deleted": deleted[1:], "worker bytes": worker_bytes, "Redis bytes": redis_bytes}
    # A short run ends before any row is compacted, so it has no target.
    allowed, long_enough = [BYTES_ALLOWED], sizes.deletions >= 10 * MAX_ROWS_KEPT
    early = f"after {deleted[SAMPLES // 4 + 1]:,}"

    def total(name: str, readings: list[int]) -> Figure:
        return Figure(name, "MB", [readings[-1] / 1e6], [readings[SAMPLES // 4] / 1e6], early)

    return [
        Figure(
            *("churn", "bytes/delete", slope(worker_bytes), allowed, "the limit"),
            ("at most", 1) if long_enough else None,
            profile,
        ),
        total("churn_worker", worker_bytes),
        total("churn_redis", redis_bytes),
    ]
