"""What admitting and deleting leaves behind."""

import time
import tracemalloc
from statistics import linear_regression

from redis.asyncio import Redis

from benchmarks import loads, ours
from benchmarks.effort import Effort
from benchmarks.figures import Figure
from benchmarks.logs import NAME, Writer, long_name
from benchmarks.servers import Servers, memory_of
from benchmarks.system import REPLICAS, seen
from coordinator.engine.log.chain import Chain
from coordinator.engine.log.genesis import Keyring
from coordinator.engine.rules.rows import recent_value

WEIGHED = 8000
PER_ROUND = 1024
TIMEOUT_S = 10.0
"""The SDK's default. An outcome is kept for a minute longer, and memory levels off after that."""


def _weigh(last_event: str) -> float:
    """The bytes that a worker holds for each sandbox."""
    keys = Keyring()
    log, chain = list(Writer(keys).at_rest(WEIGHED, last_event)), Chain(NAME, 0, keys.root.public)
    for offset, data in enumerate(log):
        if chain.state.sandboxes and not tracemalloc.is_tracing():  # the models are built by now
            before = len(chain.state.sandboxes)
            tracemalloc.start()
        chain.read(offset, data)
    recent_value.cache_clear()
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return held / (WEIGHED - before)


async def churn(servers: Servers, effort: Effort) -> list[Figure]:
    tombstone, suspended = _weigh("sandbox_deleted"), _weigh("sandbox_suspended")
    deleted, worker_bytes, redis_bytes = [0], list[int](), list[int]()
    deployed = ours.deployed(servers, timeout=TIMEOUT_S)
    async with deployed as cell, Redis.from_url(servers.redis) as redis:
        await cell.add_replicas(REPLICAS)

        async def live_and_die(name: str) -> None:
            await seen(cell, cell.admit, name)
            await seen(cell, cell.authority.delete, name)
            del cell.sessions[name]

        end = time.perf_counter() + effort.churn_s
        while time.perf_counter() < end or len(worker_bytes) < 4:
            deleted.append(deleted[-1] + PER_ROUND)
            await loads.for_each(map(long_name, range(*deleted[-2:])), live_and_die)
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
    return [
        Figure("tombstone", "bytes", [tombstone], [suspended], "a suspended sandbox"),
        Figure(
            "churn",
            "bytes/delete",
            [slope(worker_bytes)],
            [tombstone],
            "a tombstone",
            None,
            profile,
        ),
    ]
