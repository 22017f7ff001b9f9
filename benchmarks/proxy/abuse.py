"""One tenant's latency while another floods the same replica, under the default limits."""

import asyncio
import json
import signal

from benchmarks.figures import Figure, percentile_ms
from benchmarks.proxy.rig import ABUSER, TENANT, Rig
from benchmarks.proxy.traffic import requests
from coordinator.dev.demo.proxy.upstream import NAME
from coordinator.dev.local.processes import end, free_port

SETTLE_S = 2.0
"""For the abuser's allowance to refill, and its connections to close."""


async def measure(rig: Rig) -> list[Figure]:
    site, port, (*_, runs, run_s) = rig.site, free_port(), rig.effort
    its_own = {"host": NAME, "port": port, "protocol": "rest", "access": "read-only"}
    agent = await site.start_sandbox(ABUSER, site.policy(also=[its_own]))
    epochs = {workspace: (await site.serving(workspace)).epoch for workspace in (ABUSER, TENANT)}
    abuser = await rig.start("abuser", port=port, proxy=agent.proxy, bundle=str(agent.bundle))
    with (site.folder / "upstream.pem").open("a") as roots:
        roots.write((site.folder / "abuser.pem").read_text())
    site.start_supervisor("limited")
    await site.says("limited", "joined pool")
    await asyncio.to_thread(end, [rig.supervisor], 10)
    epochs = {name: (await site.serving(name, epoch)).epoch for name, epoch in epochs.items()}

    calm, abused = [], []
    for _ in range(runs):
        calm.append(await requests(rig.proxied, run_s))
        abuser.send(signal.SIGUSR1)
        abused.append(await requests(rig.proxied, run_s))
        abuser.send(signal.SIGUSR2)
        await asyncio.sleep(SETTLE_S)
    floods = [json.loads(line) for line in site.log("abuser").splitlines() if line[:1] == "{"]
    if not (floods and all(floods)) or (await site.serving(TENANT)).epoch != epochs[TENANT]:
        raise RuntimeError("the abuser did nothing, or the other tenant lost its session")

    def figure(percent: int) -> Figure:
        ours, normal = ([percentile_ms(run, percent) for run in side] for side in (abused, calm))
        found = Figure(f"neighbour_p{percent}", "ms", ours, normal, "no abuser")
        found.target = ("at most", 2) if percent == 99 else None
        found.profile["each flood"] = floods
        return found

    return [figure(50), figure(99)]
