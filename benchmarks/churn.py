"""Measure the memory that admitting and deleting sandboxes leaves behind."""

import time
import tracemalloc
from statistics import linear_regression

from redis.asyncio import Redis

from benchmarks import loads
from benchmarks.cell import deployed_cell
from benchmarks.figures import Figure
from benchmarks.logs import NAME, LogGenerator, long_name
from benchmarks.servers import BenchServers, memory_of
from benchmarks.sizes import Sizes
from benchmarks.system import REPLICAS, run_and_wait
from coordinator.engine.log.chain import Chain
from coordinator.engine.log.genesis import Keyring
from coordinator.engine.rules.rows import recent_value

SAMPLE_SIZE = 8000
PER_ROUND = 1024
TIMEOUT_S = 10.0
"""The SDK's default. An outcome is kept for a minute longer, and memory levels off after that."""


def _bytes_per_sandbox(last_event: str) -> float:
    """Measure the memory that a worker holds for each sandbox."""
    keys = Keyring()
    log = list(LogGenerator(keys).at_rest(SAMPLE_SIZE, last_event))
    chain = Chain(NAME, 0, keys.root.public)
    for offset, data in enumerate(log):
        if chain.state.sandboxes and not tracemalloc.is_tracing():  # the models are built by now
            before = len(chain.state.sandboxes)
            tracemalloc.start()
        chain.read(offset, data)
    recent_value.cache_clear()
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return held / (SAMPLE_SIZE - before)


async def churn(servers: BenchServers, sizes: Sizes) -> list[Figure]:
    tombstone, suspended = map(_bytes_per_sandbox, ("sandbox_deleted", "sandbox_suspended"))
    deleted, worker_bytes, redis_bytes = [0], list[int](), list[int]()
    deployed = deployed_cell(servers, timeout=TIMEOUT_S)
    async with deployed as cell, Redis.from_url(servers.redis) as redis:
        await cell.add_replicas(REPLICAS)

        async def admit_and_delete(name: str) -> None:
            await run_and_wait(cell, cell.admit, name)
            await run_and_wait(cell, cell.authority.delete, name)
            del cell.sessions[name]

        end = time.perf_counter() + sizes.churn_s
        while time.perf_counter() < end or len(worker_bytes) < 4:
            deleted.append(deleted[-1] + PER_ROUND)
            await loads.for_each(map(long_name, range(*deleted[-2:])), admit_and_delete)
            worker_bytes.append(memory_of(cell.workers[0])[0])
            redis_bytes.append((await redis.info("memory"))["used_memory"])

    def slope(sizes: list[int]) -> float:
        half = len(sizes) // 2
        return linear_regression(deleted[1:][half:], sizes[half:]).slope

    profile = {
        "deleted": deleted[-1],
        "worker bytes at the end": worker_bytes[-1],
        "Redis bytes for each": round(slope(redis_bytes)),
    }
    growth = [slope(worker_bytes)]
    return [
        Figure("tombstone", "bytes", [tombstone], [suspended], "a suspended sandbox"),
        Figure("churn", "bytes/delete", growth, [tombstone], "a tombstone", None, profile),
    ]
