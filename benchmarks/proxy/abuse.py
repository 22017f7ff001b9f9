"""One tenant's latency while another floods the same replica, under the default limits."""

import asyncio
import json
import os
import signal
from statistics import median

from benchmarks.proxy.rows import Row
from benchmarks.proxy.testbed import ABUSER, TENANT, Testbed
from benchmarks.proxy.traffic import REQUESTS_PER_S, p99
from coordinator.dev.demo.proxy.upstream import NAME
from coordinator.dev.local.processes import free_port, terminate

SETTLE_S = 2.0
"""For the abuser's allowance to refill, and its connections to close."""


async def measure(bed: Testbed) -> list[Row]:
    deployment, port, (*_, runs, run_s) = bed.deployment, free_port(), bed.sizes
    its_own = {"host": NAME, "port": port, "protocol": "rest", "access": "read-only"}
    agent = await deployment.start_sandbox(ABUSER, deployment.policy(also=[its_own]))
    epochs = {name: (await deployment.serving(name)).epoch for name in (ABUSER, TENANT)}
    abuser = await bed.start("abuser", port=port, proxy=agent.proxy, bundle=str(agent.bundle))
    with (deployment.folder / "upstream.pem").open("a") as roots:
        roots.write((deployment.folder / "abuser.pem").read_text())
    deployment.start_supervisor("limited")
    await deployment.wait_for_log("limited", "joined pool")
    await asyncio.to_thread(terminate, [bed.parent], 10)
    epochs = {name: (await deployment.serving(name, epoch)).epoch for name, epoch in epochs.items()}

    # The abuser's own processes would be on another machine, so they get only spare CPU.
    for process in (abuser, deployment.processes[ABUSER]):
        os.sched_setscheduler(process.pid, os.SCHED_IDLE, os.sched_param(0))
    quiet, abused, run_s = [], [], 2 * run_s  # a 99th percentile needs more requests
    for _ in range(runs):
        quiet.append(await bed.load_proxied.measure("requests", run_s, REQUESTS_PER_S))
        abuser.send(signal.SIGUSR1)
        abused.append(await bed.load_proxied.measure("requests", run_s, REQUESTS_PER_S))
        abuser.send(signal.SIGUSR2)
        await asyncio.sleep(SETTLE_S)
    floods = [json.loads(line) for line in deployment.log("abuser").splitlines() if line[:1] == "{"]
    if not (floods and all(floods)) or (await deployment.serving(TENANT)).epoch != epochs[TENANT]:
        raise RuntimeError("the abuser did nothing, or the other tenant lost its session")

    alone = [*map(p99, quiet)]
    beside = Row("neighbour_p99_ms", {"ours": [*map(p99, abused)]}, "Twice its p99 alone")
    beside.meets = lambda medians: medians["ours"] <= 2 * median(alone)
    beside.profile["each flood"] = floods
    return [
        Row("alone_p50_ms", {"ours": [*map(median, quiet)]}),
        Row("neighbour_p50_ms", {"ours": [*map(median, abused)]}),
        Row("alone_p99_ms", {"ours": alone}),
        beside,
    ]
