"""Run the same work on this project and on etcd, in alternating runs."""

import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from statistics import median

from benchmarks import kafka_latency, loads
from benchmarks.cell import deployed_cell
from benchmarks.etcd import system as etcd
from benchmarks.figures import Figure, percentile_ms
from benchmarks.servers import BenchServers, until
from benchmarks.sizes import Sizes
from benchmarks.system import REPLICAS, System
from coordinator.protocol.timing import DEFAULT_LEASE_MS

OURS, ETCD, BATCHED = SIDES = "ours", "etcd", "etcd, batched"
WAKE_APPENDS = 2
"""The reservation and the activation, each of which must be durable before anyone sees it."""

Runs = defaultdict[str, list[float]]


@asynccontextmanager
async def deployed(
    servers: BenchServers, side: str, receipts: bool = False, lease_ms: int = DEFAULT_LEASE_MS
) -> AsyncIterator[System]:
    if side == OURS:
        async with deployed_cell(servers, receipts=receipts, timing={"lease_ms": lease_ms}) as cell:
            yield cell
    else:
        options = {"receipts": receipts, "batched": side == BATCHED}
        async with etcd.deployed(servers, lease_ms=lease_ms, **options) as baseline:
            yield baseline


async def prepare(system: System, seconds: float) -> list[str]:
    """Add replicas and a sandbox for each caller, and do one run that does not count."""
    await system.add_replicas(REPLICAS)
    names = await loads.admit(system, "box", loads.CALLERS)
    await loads.top_rate(system, names, seconds)
    return names


@asynccontextmanager
async def _all_sides(
    servers: BenchServers, sizes: Sizes, receipts: bool = False
) -> AsyncIterator[dict[str, tuple[System, list[str]]]]:
    async with AsyncExitStack() as exits:
        sides = {}
        for side in SIDES:
            system = await exits.enter_async_context(deployed(servers, side, receipts))
            sides[side] = system, await prepare(system, sizes.seconds)
        yield sides


async def warm_up(servers: BenchServers, sizes: Sizes) -> float:
    """Warm up both sides. Return half of etcd's top rate, at which latency is measured."""
    async with deployed(servers, OURS) as cell:
        names = await prepare(cell, sizes.warm_up_s / 3)
        await loads.wakes(cell, names, 200, sizes.warm_up_s * 2 / 3)
    async with deployed(servers, ETCD) as baseline:
        names = await prepare(baseline, sizes.seconds)
        runs = [await loads.top_rate(baseline, names, sizes.seconds) for _ in range(3)]
    return median(done / seconds for done, seconds in runs) / 2


async def cycles(servers: BenchServers, sizes: Sizes, receipts: bool) -> list[Figure]:
    rates: Runs = defaultdict(list)
    cpu_s: defaultdict[str, Counter[str]] = defaultdict(Counter)
    total: Counter[str] = Counter()
    async with _all_sides(servers, sizes, receipts) as sides:
        for _ in range(sizes.runs):
            for side, (system, names) in sides.items():
                before = servers.cpu_s()
                done, seconds = await loads.top_rate(system, names, sizes.seconds)
                cpu_s[side] += servers.cpu_s() - before
                total[side] += done
                rates[side].append(done / seconds)
    profile = {
        f"CPU in microseconds a cycle, {side}": {
            role: round(1e6 * used / total[side]) for role, used in cpu_s[side].items()
        }
        for side in SIDES
    }
    name, goal = ("fenced_cycles", 2.5) if receipts else ("cycles", 3)
    batched = Figure(f"{name}_batched", "cycles/s", rates[OURS], rates[BATCHED], BATCHED)
    return [
        Figure(name, "cycles/s", rates[OURS], rates[ETCD], ETCD, ("at least", goal), profile),
        replace(batched, target=("at least", 1)) if receipts else batched,
    ]


async def wake(servers: BenchServers, sizes: Sizes, per_second: float) -> list[Figure]:
    busy: Runs = defaultdict(list)
    idle: Runs = defaultdict(list)
    floor: list[float] = []
    async with _all_sides(servers, sizes) as sides:
        for _ in range(sizes.runs):
            for side, (system, names) in sides.items():
                times = await loads.wakes(system, names, per_second, sizes.seconds)
                busy[side].append(percentile_ms(times, 95))
                if side != BATCHED:
                    times = await loads.idle_wakes(system, names[0], sizes.seconds / 2)
                    idle[side].append(percentile_ms(times, 50))
            times = await kafka_latency.appends(servers, WAKE_APPENDS, sizes.seconds / 2)
            floor.append(percentile_ms(times, 50))
    load = {"arrivals a second": round(per_second)}
    return [
        Figure("wake", "ms, p95", busy[OURS], busy[ETCD], ETCD, ("at most", 1), load),
        Figure("wake_batched", "ms, p95", busy[OURS], busy[BATCHED], BATCHED),
        Figure("wake_idle", "ms, p50", idle[OURS], idle[ETCD], ETCD, ("at most", 2)),
        Figure("wake_idle_floor", "ms, p50", idle[OURS], floor, f"{WAKE_APPENDS} bare appends"),
    ]


async def failover(servers: BenchServers, sizes: Sizes) -> list[Figure]:
    times: Runs = defaultdict(list)
    for _ in range(sizes.failovers):
        for side in SIDES:
            async with deployed(servers, side, lease_ms=sizes.failover_lease_ms) as system:
                times[side].append(await _fail_over(system, sizes.failover_sessions))
    return [
        Figure("failover", "s", times[OURS], times[ETCD], ETCD, ("at most", 0.33)),
        Figure("failover_batched", "s", times[OURS], times[BATCHED], BATCHED),
    ]


async def _fail_over(system: System, sessions: int) -> float:
    expiry = await system.lose_a_replica_with([f"box-{n:07}" for n in range(sessions)])
    await until(lambda: len(system.sandboxes.active) == sessions)
    return time.time() - await expiry()
