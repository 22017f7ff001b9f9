"""Measure what a sandbox's own end costs: its memory once it is served, and its CPU until then."""

from functools import partial

import psutil

from benchmarks.proxy.rows import Row, at_most
from benchmarks.proxy.testbed import TENANT, Testbed
from coordinator import Config
from coordinator.dev.local.processes import HOST, free_port, python

MOST_MIB, MOST_CPU_S = 35, 0.3
AGENT = "--", "sh", "-c", "echo the agent runs; exec sleep 600"


async def _start_one(bed: Testbed, name: str, verb: str, *more: str) -> tuple[float, float]:
    deployment, address = bed.deployment, f"{HOST}:{free_port()}"
    key, root = deployment.new_key(name), Config.load(deployment.config).root_key
    about = "--key", f"{name}.pem", "--workspace", TENANT, "--root", root
    where = "--listen", address, "--proxy", str(free_port())
    deployment.processes.start(name, python("coordinator", verb, name, *about, *where, *more))
    await deployment.wait_for_log(name, "listening on")
    await deployment.authority.admit(
        name, workspace=TENANT, runtime_key=key, runtime_address=address, policy=deployment.policy()
    )
    await deployment.wait_for_log(name, "the agent runs" if more else "thawed")
    runtime = psutil.Process(deployment.processes[name].pid)
    own = [runtime, *runtime.children()]  # the agent is a grandchild
    used = sum(p.memory_info().rss for p in own) / 2**20, sum(sum(p.cpu_times()[:4]) for p in own)
    await deployment.authority.delete(name, workspace=TENANT)
    deployment.processes.kill(name)
    return used


async def measure(bed: Testbed) -> list[Row]:
    rows = []
    for verb, more in (("runtime", ()), ("run", AGENT)):
        runs = [await _start_one(bed, f"{verb}-{n}", verb, *more) for n in range(bed.sizes.runs)]
        names, limits = ("mib", "start_cpu_s"), (MOST_MIB, MOST_CPU_S)
        for name, values, most in zip(names, zip(*runs, strict=True), limits, strict=True):
            rows.append(row := Row(f"{verb}_{name}", {"ours": values}))
            row.target, row.meets = f"At most {most}", partial(at_most, most)
    return rows
