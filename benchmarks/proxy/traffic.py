"""One sandbox's requests and streams, against the same made directly."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

import aiohttp

from benchmarks.figures import Figure, percentile_ms
from benchmarks.loads import at_rate
from benchmarks.proxy.rig import EVENT_EVERY_S, Rig, Way
from coordinator.proxy.supervisor.settings import MIB
from coordinator.tasks import background

REQUESTS_PER_S = 50
CONNECTIONS_PER_S = 20

Measure = Callable[[Way, float], Awaitable[list[float]]]


async def requests(way: Way, seconds: float) -> list[float]:
    async with way.client() as client:
        await asyncio.gather(*(way.call(client) for _ in range(8)))  # opens enough connections
        return await at_rate(REQUESTS_PER_S, seconds, partial(way.call, client))


async def _connections(way: Way, seconds: float) -> list[float]:
    return await at_rate(CONNECTIONS_PER_S, seconds, way.call)


async def _event_delays(streams: int, way: Way, seconds: float) -> list[float]:
    delays: list[float] = []

    async def follow(response: aiohttp.ClientResponse) -> None:
        async for line in response.content:
            if line.startswith(b"data:") and (sent := float(line[5:])) > began:
                delays.append(time.monotonic() - sent)
        raise RuntimeError("a stream was cut")

    async with way.client() as client:
        responses = [await way.get(client, "/times") for _ in range(streams)]
        began = time.monotonic() + EVENT_EVERY_S  # older events waited for their reader
        async with background(*map(follow, responses)):
            await asyncio.sleep(seconds)
        for response in responses:
            response.close()
    return delays


async def _download(way: Way, seconds: float) -> list[float]:
    async with way.client() as client, await way.get(client, "/endless") as response:
        size, began = 0, time.perf_counter()
        while (took := time.perf_counter() - began) < seconds:
            size += len(await response.content.readany())
    return [size / MIB / took]


async def _both_ways(rig: Rig, measure: Measure) -> list[Sequence[list[float]]]:
    ways, (*_, runs, run_s) = (rig.proxied, rig.direct), rig.effort
    return list(
        zip(*[[await measure(way, run_s) for way in ways] for _ in range(runs)], strict=True)
    )


async def _percentiles(rig: Rig, name: str, measure: Measure, *percents: int) -> list[Figure]:
    ours, direct = await _both_ways(rig, measure)

    def figure(percent: int) -> Figure:
        a, b = ([percentile_ms(run, percent) for run in side] for side in (ours, direct))
        return Figure(f"{name}_p{percent}", "ms", a, b, "direct")

    return [figure(percent) for percent in percents]


async def latency(rig: Rig) -> list[Figure]:
    return [
        *await _percentiles(rig, "request", requests, 50, 95, 99),
        *await _percentiles(rig, "connection", _connections, 50, 95, 99),
    ]


async def streams(rig: Rig) -> list[Figure]:
    events = await _percentiles(rig, "event", partial(_event_delays, rig.effort.streams), 50, 99)
    ours, direct = ([rate for [rate] in side] for side in await _both_ways(rig, _download))
    return [*events, Figure("download", "MiB/s", ours, direct, "direct")]
