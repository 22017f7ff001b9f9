"""Measure what load must not slow down: a revocation, another tenant, and `check()`."""

import asyncio
import json
import time
import timeit
from collections import defaultdict
from typing import Any

from benchmarks import loads
from benchmarks.cell import BenchCell, deployed_cell
from benchmarks.comparisons import prepare
from benchmarks.figures import Figure, percentile_ms
from benchmarks.servers import BenchServers, until
from benchmarks.sizes import Sizes
from benchmarks.system import REPLICAS, run_and_wait
from coordinator.chaos.supervisor import check_passes

REVOCATIONS_PER_SECOND = 40
QUOTA = 200
QUIET_PER_SECOND = 100
FLOOD_OVERLAP_S = 1.0
CHECKS = 200_000


async def revoke(servers: BenchServers, sizes: Sizes, per_second: float) -> list[Figure]:
    idle, busy, seconds = [], [], sizes.seconds
    async with deployed_cell(servers) as cell:
        names = await prepare(cell, seconds)
        needed = 2 * sizes.runs * (round(REVOCATIONS_PER_SECOND * seconds) + 1)
        victim = iter(await loads.admit(cell, "doomed", needed))

        async def revoke_one() -> None:
            await run_and_wait(cell, cell.revoke, name := next(victim))
            if check_passes(cell.sessions[name]):
                raise RuntimeError(f"{name} was revoked, and its check() passes")

        await loads.wakes(cell, names, per_second, 0)
        for _ in range(sizes.runs):
            times = await loads.at_rate(REVOCATIONS_PER_SECOND, seconds, revoke_one)
            idle.append(percentile_ms(times, 99))
            times, _ = await asyncio.gather(
                loads.at_rate(REVOCATIONS_PER_SECOND, seconds, revoke_one),
                loads.wakes(cell, names, per_second, seconds),
            )
            busy.append(percentile_ms(times, 99))
    load = {"cycles a second": round(per_second)}
    return [Figure("revoke", "ms, p99", busy, idle, "no other load", ("at most", 2), load)]


async def neighbour(servers: BenchServers, sizes: Sizes) -> list[Figure]:
    p99s: defaultdict[int, list[float]] = defaultdict(list)
    profile: dict[str, Any] = {}
    async with deployed_cell(servers) as cell:
        await cell.share_a_pool_with("noisy", {"commands_per_second": QUOTA})
        names = await prepare(cell, sizes.seconds)
        steady = [cell.sessions[name] for name in await loads.admit(cell, "steady", 4 * REPLICAS)]
        await loads.wakes(cell, names, QUIET_PER_SECOND, 0)
        for _ in range(sizes.runs):
            for rate in (QUOTA, 10 * QUOTA):
                times, answers = await _beside_a_flood(cell, names, rate, sizes.seconds)
                p99s[rate].append(percentile_ms(times, 99))
                profile[f"answers a second to {rate} commands a second"] = answers
        lapsed = sum(not check_passes(session) for session in steady)
    normal = "the neighbour at its quota"
    flooded, at_quota = p99s[10 * QUOTA], p99s[QUOTA]
    return [
        Figure("neighbour", "ms, p99", flooded, at_quota, normal, ("at most", 2), profile),
        Figure("neighbour_lapses", "sessions", [lapsed], [0], "none", ("at most", 1)),
    ]


async def _beside_a_flood(
    cell: BenchCell, names: list[str], rate: int, seconds: float
) -> tuple[list[float], object]:
    result = cell.path.with_name(cell.servers.name("flood"))
    arguments = cell.path, "noisy", rate, seconds + FLOOD_OVERLAP_S, result
    with cell.servers.running("flood", "benchmarks.flood", *arguments):
        await until(result.exists)
        await asyncio.sleep(FLOOD_OVERLAP_S / 2)  # its first burst fits in its bucket
        times = await loads.wakes(cell, names, QUIET_PER_SECOND, seconds)
        await until(lambda: result.stat().st_size > 0)
    return times, json.loads(result.read_text())


async def check(servers: BenchServers, sizes: Sizes) -> list[Figure]:
    checks, clocks = [], []
    async with deployed_cell(servers) as cell:
        await cell.add_replicas(1)
        [name] = await loads.admit(cell, "box", 1)
        for _ in range(sizes.runs):
            checks.append(timeit.timeit(cell.sessions[name].check, number=CHECKS) * 1e9 / CHECKS)
            clocks.append(timeit.timeit(time.monotonic, number=CHECKS) * 1e9 / CHECKS)
    return [Figure("check", "ns", checks, clocks, "time.monotonic()", ("at most", 5))]
