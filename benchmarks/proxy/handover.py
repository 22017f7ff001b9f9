"""Measure the pause that an agent sees when its sandbox moves, as planned and after a kill."""

import asyncio
import math
import os
import signal
import time
from dataclasses import replace
from random import Random

import aiohttp

from benchmarks.proxy.rows import Row
from benchmarks.proxy.runtimes import runtime_specs
from benchmarks.proxy.testbed import TENANT, Testbed, UpstreamRoute, replica_of
from coordinator import Config
from coordinator.dev.local.processes import free_ports, terminate, until
from coordinator.tasks import background

AGENTS, ACTIVE_AGENTS = 100, 10
EVERY_S = 0.05
SETTLE_S = 1.5


class _Agent:
    """It makes one request after another, and notes its longest."""

    def __init__(self, route: UpstreamRoute) -> None:
        self._route, self.longest_s, self.failures = route, 0.0, 0

    async def run(self, random: Random) -> None:
        async with self._route.client() as client:
            while True:
                await asyncio.sleep(random.uniform(0, 2 * EVERY_S))
                began = time.monotonic()
                try:
                    await self._route.call(client)
                except aiohttp.ClientError:
                    self.failures += 1
                else:
                    self.longest_s = max(self.longest_s, time.monotonic() - began)


def _rank(values: list[float], share: float) -> float:
    return sorted(values)[math.ceil(share * len(values)) - 1]


async def measure(bed: Testbed) -> list[Row]:
    deployment, ports, rounds = bed.deployment, free_ports(2), 4 * bed.sizes.runs
    specs, root = runtime_specs(AGENTS, ports, "moved"), Config.load(deployment.config).root_key
    about = {"root": root, "workspace": TENANT, "number": AGENTS, "ports": ports, "prefix": "moved"}
    runtimes = await bed.start("runtimes", **about)
    for spec in specs:
        await deployment.authority.admit(
            spec.sandbox,
            workspace=TENANT,
            policy=deployment.policy("GET /**"),
            runtime_key=spec.key.public,
            runtime_address=str(spec.listen),
        )
    agents = [
        _Agent(replace(bed.proxied, proxy=f"http://{s.proxy}"))
        for s in specs[:: AGENTS // ACTIVE_AGENTS]
    ]

    async def settled() -> list[float]:
        """Wait until every sandbox has an owner, and return each agent's longest request."""

        async def all_active() -> bool:
            listed = await deployment.authority.sandboxes(workspace=TENANT)
            return all(s.acknowledged for s in listed if s.id.startswith("moved"))

        await asyncio.sleep(SETTLE_S)
        await until(all_active, "every sandbox to be active")
        await asyncio.sleep(SETTLE_S)
        longest = [1000 * agent.longest_s for agent in agents]
        for agent in agents:
            agent.longest_s = 0.0
        return longest

    moves: list[float] = []
    kills: list[float] = []
    supervisor = next(
        p for name, p in deployment.processes.items() if "limited" in name and p.find()
    )
    async with background(*(agent.run(Random(n)) for n, agent in enumerate(agents))):
        await settled()
        for number in range(rounds):
            deployment.start_supervisor(name := f"next-{number}")
            await deployment.wait_for_log(name, "joined pool")
            await settled()
            await asyncio.to_thread(terminate, [supervisor], 30)
            supervisor = deployment.processes[name]
            moves += await settled()
        failed = sum(agent.failures for agent in agents)
        for _ in range(bed.sizes.runs):
            os.kill(replica_of(supervisor).pid, signal.SIGKILL)
            kills += await settled()
    terminate([runtimes], 0)
    profile: dict[str, object] = {"moves": len(moves), "failed requests": failed}
    return [
        Row("move_pause_p50_ms", {"ours": [_rank(moves, 0.5)]}, profile=profile),
        Row(
            "move_pause_p99_ms",
            {"ours": [_rank(moves, 0.99)]},
            "Under 100",
            lambda m: m["ours"] < 100,
        ),
        Row("move_failed_requests", {"ours": [failed]}, "None", lambda m: not m["ours"]),
        Row("kill_pause_p50_ms", {"ours": [_rank(kills, 0.5)]}),
        Row("kill_pause_max_ms", {"ours": [max(kills)]}, "Under 1,000", lambda m: m["ours"] < 1000),
    ]
