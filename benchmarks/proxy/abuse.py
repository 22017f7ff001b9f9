"""One tenant's latency while another floods the same replica, under the default limits."""

import asyncio
import json
import signal

from benchmarks.figures import Figure, percentile_ms
from benchmarks.proxy.testbed import ABUSER, TENANT, Testbed
from benchmarks.proxy.traffic import requests
from coordinator.dev.demo.proxy.upstream import NAME
from coordinator.dev.local.processes import free_port, terminate

SETTLE_S = 2.0
"""For the abuser's allowance to refill, and its connections to close."""


async def measure(bed: Testbed) -> list[Figure]:
    deployment, port, (*_, runs, run_s) = bed.deployment, free_port(), bed.sizes
    its_own = {"host": NAME, "port": port, "protocol": "rest", "access": "read-only"}
    agent = await deployment.start_sandbox(ABUSER, deployment.policy(also=[its_own]))
    epochs = {name: (await deployment.serving(name)).epoch for name in (ABUSER, TENANT)}
    abuser = await bed.start("abuser", port=port, proxy=agent.proxy, bundle=str(agent.bundle))
    with (deployment.folder / "upstream.pem").open("a") as roots:
        roots.write((deployment.folder / "abuser.pem").read_text())
    deployment.start_supervisor("limited")
    await deployment.wait_for_log("limited", "joined pool")
    await asyncio.to_thread(terminate, [bed.supervisor], 10)
    epochs = {name: (await deployment.serving(name, epoch)).epoch for name, epoch in epochs.items()}

    quiet, abused = [], []
    for _ in range(runs):
        quiet.append(await requests(bed.proxied, run_s))
        abuser.send(signal.SIGUSR1)
        abused.append(await requests(bed.proxied, run_s))
        abuser.send(signal.SIGUSR2)
        await asyncio.sleep(SETTLE_S)
    floods = [json.loads(line) for line in deployment.log("abuser").splitlines() if line[:1] == "{"]
    if not (floods and all(floods)) or (await deployment.serving(TENANT)).epoch != epochs[TENANT]:
        raise RuntimeError("the abuser did nothing, or the other tenant lost its session")

    def figure(percent: int) -> Figure:
        ours, normal = ([percentile_ms(run, percent) for run in side] for side in (abused, quiet))
        found = Figure(f"neighbour_p{percent}", "ms", ours, normal, "no abuser")
        found.target = ("at most", 2) if percent == 99 else None
        found.profile["each flood"] = floods
        return found

    return [figure(50), figure(99)]
