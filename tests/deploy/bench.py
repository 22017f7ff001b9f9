"""Measure the controller with many Sandboxes: `make bench-controller`."""

import argparse
import asyncio
import gc
import json
import logging
import re
import signal
import statistics
import tempfile
import time
from pathlib import Path

import httpx
import psutil
import uvloop

from coordinator.cli import GC_THRESHOLDS
from coordinator.cli.servers import raise_file_limit
from coordinator.controller import names
from coordinator.controller.objects import Pod, Sandbox
from coordinator.dev.local.processes import python
from coordinator.dev.local.stack import Stack
from tests.deploy.governed import Governed

SPACE, TIMED, TIMED_EVERY_S, IDLE_S, AT_ONCE = "agents", 200, 0.1, 120, 16
PATIENCE_S = 1200


async def until(holds):
    async with asyncio.timeout(PATIENCE_S):
        while not holds():
            await asyncio.sleep(0.1)


async def for_each(items, work):
    remaining = iter(items)

    async def take_some():
        for each in remaining:
            await work(each)

    await asyncio.gather(*(take_some() for _ in range(AT_ONCE)))


class Run:
    def __init__(self, k, count):
        self.k, self.count = k, count
        self.first_seen, self.addresses = {"admitted": {}, "active": {}}, {}
        self.controller = psutil.Process(k.controller.children["controller"].pid)
        k.on_change = self._note

    def _note(self, row):
        self.first_seen["admitted"].setdefault(row.key.id, time.monotonic())
        if row.phase == "active":
            self.first_seen["active"].setdefault(row.key.id, time.monotonic())

    def report(self, **figures):
        print(json.dumps(figures), flush=True)

    def cpu_s(self):
        groups = self.k.cluster.processes, self.k.kubelet.processes
        found = [each for group in groups for each in group.values() if each.find()]
        used = {}
        for each in found:
            family = [each.find(), *each.find().children()]
            used[each.role] = sum(sum(one.cpu_times()[:2]) for one in family)
        return used

    def pods(self):
        return [*self.k.kubelet.informer.within(SPACE)]

    async def create(self):
        k, began = self.k, time.monotonic()
        self.workspace = await k.add_namespace(SPACE)
        await k.set_policy(SPACE, binaries=False)
        create = Sandbox.path(SPACE)
        await for_each(
            range(self.count), lambda n: k.api.call("POST", create, k.sandbox(f"box-{n}"))
        )
        await until(lambda: len(self.pods()) == self.count)
        self.report(pods_created_per_second=round(self.count / (time.monotonic() - began)))

    async def start_runtimes(self):
        k, runtimes = self.k, {}

        async def mint(numbered):
            number, own = numbered[0], numbered[1].metadata
            pod = {"metadata": {"name": own.name, "namespace": SPACE, "uid": own.uid}}
            token = await k.kubelet.token(
                pod | {"spec": {"serviceAccountName": "default"}}, [names.AUDIENCE]
            )
            (file := k.folder / f"{own.uid}.token").write_text(token)
            self.addresses[own.uid] = f"{k.cluster.network}.{10 + number // 250}.{1 + number % 250}"
            runtimes[own.labels[names.SANDBOX]] = self.addresses[own.uid], str(file)

        await for_each(enumerate(self.pods()), mint)
        plan = {"root": k.config.root_key, "controller": str(k.key.public)}
        plan["supervisor"] = next(iter(k.state.replicas.values())).key.hex()
        plan |= {"workspace": self.workspace, "runtimes": runtimes}
        (file := k.folder / "runtimes.json").write_text(json.dumps(plan))
        command, root = python("tests.deploy.many_runtimes", str(file)), Path(__file__).parents[2]
        host = k.cluster.processes.start("runtimes", command, PYTHONPATH=str(root))
        await until(lambda: "all are listening" in host.output())

    async def settle(self):
        """Wait until the API server has nothing left to do."""
        server = self.k.cluster.processes["kube-apiserver"].find()
        async with asyncio.timeout(PATIENCE_S):
            while await asyncio.to_thread(server.cpu_percent, 3) > 10:
                pass

    async def give_address(self, pod):
        status = {"podIP": self.addresses[pod.metadata.uid]}
        await self.k.api.call(
            "PATCH", f"{Pod.path(SPACE, pod.metadata.name)}/status", {"status": status}
        )

    async def time_some(self, pods):
        began, active = {}, self.first_seen["active"]
        for pod in pods:
            began[pod.metadata.labels[names.SANDBOX]] = time.monotonic()
            await asyncio.gather(self.give_address(pod), asyncio.sleep(TIMED_EVERY_S))
        await until(lambda: began.keys() <= active.keys())
        cuts = statistics.quantiles([1000 * (active[k] - at) for k, at in began.items()], n=20)
        self.report(
            address_to_active_p50_ms=round(cuts[9]), address_to_active_p95_ms=round(cuts[18])
        )

    async def admit_a_backlog(self, pods):
        """The controller is stopped while addresses are given, so each rate is measured alone."""
        self.controller.send_signal(signal.SIGSTOP)
        began = time.monotonic()
        await for_each(pods, self.give_address)
        self.report(addresses_per_second=round(len(pods) / (time.monotonic() - began)))
        await self.settle()
        began, before, admitted = time.monotonic(), self.cpu_s(), len(self.first_seen["admitted"])
        self.controller.send_signal(signal.SIGCONT)
        for phase, seen in self.first_seen.items():
            await until(lambda seen=seen: len(seen) == admitted + len(pods))
            self.report(**{f"{phase}_per_second": round(len(pods) / (max(seen.values()) - began))})
        used = {name: 1000 * (s - before[name]) / len(pods) for name, s in self.cpu_s().items()}
        self.report(cpu_ms_each={name: round(ms, 1) for name, ms in used.items()})

    async def rest(self):
        def requests():
            page = httpx.get(
                f"http://{self.k.controller.address}:9464/metrics", trust_env=False
            ).text
            return sum(
                map(float, re.findall(r"^coordinator_controller_api_requests.* (\S+)$", page, re.M))
            )

        await self.settle()
        before, cpu_s = requests(), self.cpu_s()["controller"]
        await asyncio.sleep(IDLE_S)
        self.report(
            idle_api_requests_per_minute=60 * (requests() - before) / IDLE_S,
            idle_cpu_percent=round(100 * (self.cpu_s()["controller"] - cpu_s) / IDLE_S, 1),
            controller_mib=self.controller.memory_info().rss >> 20,
        )


async def measure(folder, count):
    stack = Stack(folder / "servers", dies_with_parent=True)
    values = {
        "api": {"enabled": False},
        "usage": {"enabled": False},
        "pools": {"shared": {"capacity": count}},
        "controller": {"terms": {"templates": {"default": {"quota": {"sandboxes": count}}}}},
    }
    try:
        await stack.start_servers()
        governed = Governed(folder, stack)
        async with governed.running(
            True, lambda pod: pod.metadata.namespace != SPACE, **values
        ) as k:
            run = Run(k, count)
            run.report(empty_controller_mib=run.controller.memory_info().rss >> 20)
            for step in (run.create, run.start_runtimes, run.settle):
                await step()
            pods = run.pods()
            await run.admit_a_backlog(pods[TIMED:])
            await run.settle()
            await run.time_some(pods[:TIMED])
            await run.rest()
    finally:
        stack.down(0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sandboxes", type=int, default=5000)
    raise_file_limit()
    gc.set_threshold(*GC_THRESHOLDS)
    logging.getLogger("aiokafka").setLevel(logging.CRITICAL)
    with tempfile.TemporaryDirectory(prefix="bench-controller-") as name:
        uvloop.run(measure(Path(name), parser.parse_args().sandboxes))
