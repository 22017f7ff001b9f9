"""Cells of several sizes on the same fleet: idle, busy, through a snapshot, and losing a worker."""

import asyncio
import signal
import time
from collections import defaultdict
from collections.abc import Awaitable
from functools import partial
from itertools import pairwise

from redis.asyncio import Redis

from benchmarks import fleet, loads
from benchmarks.cell import BenchCell, deployed_cell
from benchmarks.figures import Figure
from benchmarks.logs import long_name
from benchmarks.servers import BenchServers, memory_of, until
from benchmarks.sizes import Sizes
from benchmarks.system import run_and_wait
from coordinator.protocol.timing import Timing
from coordinator.transport.ports import Topic

IDLE_WINDOWS = 3

Readings = defaultdict[str, list[float]]


async def scale(servers: BenchServers, sizes: Sizes) -> list[Figure]:
    cells = {size: await _measure_cell(servers, sizes, size) for size in sizes.cell_sizes}
    first, *_, last = cells
    small, large, before = cells[first], cells[last], sizes.cell_sizes[-2]
    few, smallest = f"{last // 1000:,} active", f"{first:,} sandboxes"
    silence = [Timing().silence_ms / 1000]

    def idle(name: str, unit: str, what: str, bound: float) -> Figure:
        sides = large[f"{what}, many"], large[f"{what}, few"]
        return Figure(name, unit, *sides, few, ("at most", bound))

    def growth(name: str, what: str) -> Figure:
        scaled = [seconds * last / before for seconds in cells[before][what]]
        against = f"{before:,} sandboxes, times {last // before}"
        return Figure(name, "s", large[what], scaled, against, ("at most", 1.2))

    def pause(name: str, what: str) -> Figure:
        return Figure(name, "s", large[what], silence, "a standby's timeout", ("at most", 1))

    rate = "cycles a second"
    profile = {f"{size:,} sandboxes": dict(readings) for size, readings in cells.items()}
    each = [(large["bytes at rest"][0] - small["bytes at rest"][0]) / (last - first)]
    lapses = [sum(readings["lapses"][0] for readings in cells.values())]
    return [
        idle("idle", "% of a core", "idle CPU percent", 1.2),
        idle("idle_traffic", "bytes/s", "idle bytes a second", 1.05),
        Figure("scale", "bytes/sandbox", each, [1024], "1 KiB", ("at most", 1), profile),
        Figure("scale_peak", "MiB", large["peak MiB"], small["peak MiB"], smallest),
        Figure("scale_rate", "cycles/s", large[rate], small[rate], smallest, ("at least", 0.8)),
        pause("scale_snapshot_pause", "snapshot pause"),
        pause("scale_collection_pause", "collection pause"),
        Figure("takeover", "s", large["takeover"], small["takeover"], smallest),
        Figure("takeover_lapses", "leases", lapses, [0], "none", ("at most", 1)),
        growth("takeover_cold_start", "cold start"),
        growth("takeover_redis_rebuild", "Redis rebuild"),
    ]


async def _measure_cell(servers: BenchServers, sizes: Sizes, size: int) -> Readings:
    found: Readings = defaultdict(list)
    active = [long_name(number) for number in range(size // 10)]
    async with deployed_cell(servers, workers=0) as cell, Redis.from_url(servers.redis) as redis:
        await redis.flushall()
        # The snapshot falls some changes after the cell is full: under load, and not while idle.
        await cell.fill(size, 2 * size + 3 * len(active) + round(sizes.seconds * 5000))
        leader = await cell.add_worker()
        await until(partial(cell.authority.lookup, active[0]))
        async with fleet.joined(cell, sizes.fleet) as replicas:
            few = len(active) // 100
            for label, names in (("few", active[:few]), ("many", active[few:])):
                await loads.for_each(names, partial(run_and_wait, cell, cell.resume))
                for _ in range(IDLE_WINDOWS if size == sizes.cell_sizes[-1] else 0):
                    await _idle(cell, label, sizes.seconds, found)
            found["bytes at rest"].append(memory_of(leader)[0])
            busy = partial(loads.top_rate, cell, active[: loads.CALLERS], sizes.seconds)

            start = await cell.end_of(Topic.LOG)
            while not await cell.has_a_snapshot():
                await busy()
            found["snapshot pause"].append(await _longest_gap(cell, start))
            for _ in range(sizes.runs):
                done, seconds = await busy()
                found["cycles a second"].append(done / seconds)
            start = await cell.end_of(Topic.LOG) - 1
            leader.send(signal.SIGUSR1)
            await busy()
            found["collection pause"].append(await _longest_gap(cell, start))
            found["peak MiB"].append(memory_of(leader)[1] / 2**20)
            found["Redis bytes"].append((await redis.info("memory"))["used_memory"])

            await redis.flushall(asynchronous=True)
            rebuilt = until(partial(cell.authority.lookup, active[0]))
            found["Redis rebuild"].append(await _time(rebuilt))
            found["cold start"].append(await _time(cell.add_worker()))
            await _kill_the_leader(cell, active[0], found)
            found["least lease left"].append(replicas.least_lease_s)
            found["lapses"].append(len(replicas.lapsed))
    return found


async def _time(work: Awaitable[object]) -> float:
    began = time.perf_counter()
    await work
    return time.perf_counter() - began


async def _idle(cell: BenchCell, label: str, seconds: float, found: Readings) -> None:
    starts = {topic: await cell.end_of(topic) for topic in (Topic.REPORTS, Topic.LOG)}
    before = cell.servers.cpu_s()["worker"]
    seconds = await _time(asyncio.sleep(seconds))
    used_s = cell.servers.cpu_s()["worker"] - before
    size, ends = 0, {topic: await cell.end_of(topic) for topic in starts}
    for topic, start in starts.items():
        size += sum(len(record.value) for record in await cell.read(topic, start, ends[topic]))
    found[f"idle CPU percent, {label}"].append(100 * used_s / seconds)
    found[f"idle bytes a second, {label}"].append(size / seconds)


async def _longest_gap(cell: BenchCell, start: int) -> float:
    """Return the longest time between two records of the log, by Kafka's clock."""
    times = [record.at_ms for record in await cell.read(Topic.LOG, start)]
    return max(after - before for before, after in pairwise(times)) / 1000


async def _kill_the_leader(cell: BenchCell, sandbox: str, found: Readings) -> None:
    """Kill the leader, time until a command is answered, and let every replica renew."""
    heartbeat_s = cell.config.timing.heartbeat_ms / 1000
    await asyncio.sleep(heartbeat_s)  # the group may just have moved the cell
    await cell.authority.inspect(sandbox)
    if (leader := await cell.leader_of()) is None:
        raise RuntimeError("nobody leads the cell")
    leader.send(signal.SIGKILL)
    found["takeover"].append(await _time(cell.authority.inspect(sandbox)))
    await asyncio.sleep(2 * heartbeat_s)
