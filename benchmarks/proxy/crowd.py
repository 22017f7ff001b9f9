"""What idle sessions cost, and all of them connecting at once."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import psutil

from benchmarks.figures import Figure
from benchmarks.loads import for_each
from benchmarks.proxy.rig import TENANT, Rig, Way
from benchmarks.proxy.runtimes import Seat, seats
from benchmarks.servers import memory_of
from coordinator import Config, Phase
from coordinator.dev.local.processes import end, free_ports

ADMITTING_AT_ONCE = 32


async def _burst_s(ways: Sequence[Way]) -> float:
    began = time.perf_counter()
    await asyncio.gather(*(way.call() for way in ways))
    return time.perf_counter() - began


async def _admit(rig: Rig, crowd: dict[str, Seat], name: str) -> None:
    authority, seat = rig.site.authority, crowd[name]
    await authority.admit(
        name,
        workspace=TENANT,
        runtime_key=seat.key.public,
        pins={"runtime": str(seat.listen)},
        policy=rig.site.policy("GET /**", f"GET /{name}"),  # no two share a parsed policy
    )
    await authority.wait_for(name, workspace=TENANT)


async def _sessions(rig: Rig) -> set[tuple[str, int]]:
    listed = await rig.site.authority.sandboxes(workspace=TENANT)
    return {(status.id, status.epoch) for status in listed if status.phase is Phase.ACTIVE}


async def measure(rig: Rig) -> list[Figure]:
    site, (number, _, runs, run_s), ports = rig.site, rig.effort, free_ports(2)
    crowd = {seat.sandbox: seat for seat in seats(number, ports)}
    root = Config.load(site.config).root_key
    runtimes = await rig.start("runtimes", root=root, workspace=TENANT, number=number, ports=ports)
    await rig.proxied.call()
    alone, _ = memory_of(rig.supervisor)

    def each_kib(name: str, target: bool) -> Figure:
        kib = [(memory_of(rig.supervisor)[0] - alone) / number / 1024], [alone / 1024]
        return Figure(name, "KiB", *kib, "a replica process", ("at most", 0.02) if target else None)

    await for_each(crowd, partial(_admit, rig, crowd), ADMITTING_AT_ONCE)
    (process := psutil.Process(rig.supervisor.pid)).cpu_percent()
    await asyncio.sleep(run_s)
    figures = [
        each_kib("idle_session", True),
        Figure("idle_cpu", "% of a core", [process.cpu_percent()], [100], "a core"),
    ]

    ways = [replace(rig.proxied, proxy=f"http://{seat.proxy}") for seat in crowd.values()]
    before = await _sessions(rig)
    cold = await _burst_s(ways)
    pairs = [(await _burst_s(ways), await _burst_s([rig.direct] * number)) for _ in range(runs)]
    warm, direct = zip(*pairs, strict=True)
    figures += [
        Figure("burst_first", "s", [cold], direct, "direct"),
        Figure("burst", "s", warm, direct, "direct"),
        each_kib("used_session", False),
    ]
    if moved := before - await _sessions(rig):
        raise RuntimeError(f"{len(moved)} sessions did not last through the bursts")
    await for_each(crowd, partial(site.authority.delete, workspace=TENANT))
    end([runtimes], 0)
    return figures
