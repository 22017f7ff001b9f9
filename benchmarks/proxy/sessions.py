"""Measure the cost of idle sessions, and of all of them connecting at once."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import psutil

from benchmarks.loads import for_each
from benchmarks.proxy.rows import Row, at_most
from benchmarks.proxy.runtimes import RuntimeSpec, runtime_specs
from benchmarks.proxy.testbed import TENANT, Testbed, UpstreamRoute
from benchmarks.servers import memory_of
from coordinator import Config, Phase
from coordinator.dev.local.processes import free_ports, terminate

ADMITTING_AT_ONCE = 32
SESSIONS_OF_THE_TARGETS = 1000
IDLE_S = 10.0
"""Three pings to each runtime."""


async def _burst_s(routes: Sequence[UpstreamRoute]) -> float:
    began = time.perf_counter()
    await asyncio.gather(*(route.call() for route in routes))
    return time.perf_counter() - began


async def _admit(bed: Testbed, specs: dict[str, RuntimeSpec], name: str) -> None:
    authority, spec = bed.deployment.authority, specs[name]
    await authority.admit(
        name,
        workspace=TENANT,
        runtime_key=spec.key.public,
        runtime_address=str(spec.listen),
        policy=bed.deployment.policy("GET /**", f"GET /{name}"),  # no two share a parsed policy
    )
    await authority.wait_for(name, workspace=TENANT)


async def _sessions(bed: Testbed) -> set[tuple[str, int]]:
    listed = await bed.deployment.authority.sandboxes(workspace=TENANT)
    return {(status.id, status.epoch) for status in listed if status.phase is Phase.ACTIVE}


async def measure(bed: Testbed) -> list[Row]:
    deployment, (number, _, runs, run_s), ports = bed.deployment, bed.sizes, free_ports(2)
    specs = {spec.sandbox: spec for spec in runtime_specs(number, ports)}
    root = Config.load(deployment.config).root_key
    runtimes = await bed.start("runtimes", root=root, workspace=TENANT, number=number, ports=ports)
    await bed.proxied.call()
    alone, _ = memory_of(bed.supervisor)

    def each_kib() -> dict[str, list[float]]:
        return {"ours": [(memory_of(bed.supervisor)[0] - alone) / number / 1024]}

    await for_each(specs, partial(_admit, bed, specs), ADMITTING_AT_ONCE)
    (process := psutil.Process(bed.supervisor.pid)).cpu_percent()
    await asyncio.sleep(IDLE_S if number >= SESSIONS_OF_THE_TARGETS else run_s)
    profile: dict[str, object] = {"sessions": number, "KiB of a replica process": alone / 1024}
    rows = [
        Row("idle_session_kib", each_kib(), profile=profile),
        Row("idle_cpu_percent", {"ours": [process.cpu_percent()]}),
    ]
    for row, most in zip(rows, (120, 3), strict=True) if number >= SESSIONS_OF_THE_TARGETS else ():
        row.target, row.meets = f"At most {most}", partial(at_most, most)

    routes = [replace(bed.proxied, proxy=f"http://{spec.proxy}") for spec in specs.values()]
    before = await _sessions(bed)
    cold = await _burst_s(routes)
    pairs = [(await _burst_s(routes), await _burst_s([bed.direct] * number)) for _ in range(runs)]
    warm, direct = zip(*pairs, strict=True)
    rows += [
        Row("burst_first_s", {"ours": [cold], "direct": direct}),
        Row("burst_s", {"ours": warm, "direct": direct}),
        Row("used_session_kib", each_kib()),
    ]
    if moved := before - await _sessions(bed):
        raise RuntimeError(f"{len(moved)} sessions did not last through the bursts")
    await for_each(specs, partial(deployment.authority.delete, workspace=TENANT))
    terminate([runtimes], 0)
    return rows
