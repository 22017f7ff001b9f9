"""Time one sandbox's requests and streams, through the proxy and direct."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

import aiohttp

from benchmarks.figures import Figure, percentile_ms
from benchmarks.loads import at_rate
from benchmarks.proxy.testbed import EVENT_EVERY_S, Testbed, UpstreamRoute
from coordinator.proxy.supervisor.settings import MIB
from coordinator.tasks import background

REQUESTS_PER_S = 50
CONNECTIONS_PER_S = 20

Measure = Callable[[UpstreamRoute, float], Awaitable[list[float]]]


async def requests(route: UpstreamRoute, seconds: float) -> list[float]:
    async with route.client() as client:
        await asyncio.gather(*(route.call(client) for _ in range(8)))  # opens enough connections
        return await at_rate(REQUESTS_PER_S, seconds, partial(route.call, client))


async def _connections(route: UpstreamRoute, seconds: float) -> list[float]:
    return await at_rate(CONNECTIONS_PER_S, seconds, route.call)


async def _event_delays(streams: int, route: UpstreamRoute, seconds: float) -> list[float]:
    delays: list[float] = []

    async def follow(response: aiohttp.ClientResponse) -> None:
        async for line in response.content:
            if line.startswith(b"data:") and (sent := float(line[5:])) > began:
                delays.append(time.monotonic() - sent)
        raise RuntimeError("a stream was cut")

    async with route.client() as client:
        responses = [await route.get(client, "/times") for _ in range(streams)]
        began = time.monotonic() + EVENT_EVERY_S  # older events waited for their reader
        async with background(*map(follow, responses)):
            await asyncio.sleep(seconds)
        for response in responses:
            response.close()
    return delays


async def _download(route: UpstreamRoute, seconds: float) -> list[float]:
    async with route.client() as client, await route.get(client, "/endless") as response:
        size, began = 0, time.perf_counter()
        while (took := time.perf_counter() - began) < seconds:
            size += len(await response.content.readany())
    return [size / MIB / took]


async def _proxied_and_direct(bed: Testbed, measure: Measure) -> list[Sequence[list[float]]]:
    routes, (*_, runs, run_s) = (bed.proxied, bed.direct), bed.sizes
    pairs = [[await measure(route, run_s) for route in routes] for _ in range(runs)]
    return list(zip(*pairs, strict=True))


async def _percentiles(bed: Testbed, name: str, measure: Measure, *percents: int) -> list[Figure]:
    ours, direct = await _proxied_and_direct(bed, measure)

    def figure(percent: int) -> Figure:
        a, b = ([percentile_ms(run, percent) for run in side] for side in (ours, direct))
        return Figure(f"{name}_p{percent}", "ms", a, b, "direct")

    return [figure(percent) for percent in percents]


async def latency(bed: Testbed) -> list[Figure]:
    return [
        *await _percentiles(bed, "request", requests, 50, 95, 99),
        *await _percentiles(bed, "connection", _connections, 50, 95, 99),
    ]


async def streams(bed: Testbed) -> list[Figure]:
    events = await _percentiles(bed, "event", partial(_event_delays, bed.sizes.streams), 50, 99)
    ours, direct = ([rate for [rate] in side] for side in await _proxied_and_direct(bed, _download))
    return [*events, Figure("download", "MiB/s", ours, direct, "direct")]
