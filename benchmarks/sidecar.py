"""`make bench-sidecar`: what the sidecar adds to a wake, and its memory with many sessions.

The Go example and a Python supervisor take turns in one cell, and make the same calls to the same
runtimes. A wake is timed from the call to `resume` until the runtime thaws.
"""

import argparse
import asyncio
import json
import logging
import subprocess
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import AsyncExitStack
from pathlib import Path
from statistics import median, quantiles

import uvloop

from benchmarks import servers
from benchmarks.loads import for_each
from benchmarks.servers import CHECKOUT, memory_of, until
from coordinator import Authority, Operator, Phase, Replica, Session, SigningKey
from coordinator.chaos.real.line_runtime import LineRuntime
from coordinator.chaos.runtimes import RecordingRuntimes
from coordinator.cli.servers import raise_file_limit
from coordinator.config import read_config
from coordinator.dev.local.processes import Process, python, terminate
from coordinator.ops.provision.cells import ProvisionSpec, provision
from coordinator.transport.connection import connect

ROUNDS, WAKES, WARM_UP = 3, 200, 20
REST_S = 0.02
AT_ONCE = 64
TARGET_MS = 2


async def supervise_in_python(config: str, address: str) -> None:
    async def supervise(session: Session) -> None:
        async def call(**request: object) -> dict[str, str]:
            writer.write(json.dumps(request).encode() + b"\n")
            return dict(json.loads(await reader.readline()))

        host, _, port = address.rpartition(":")
        reader, writer = await asyncio.open_connection(host, int(port))
        try:
            hello = await call(
                call="hello", grant=session.grant, runtime_key=str(session.runtime_key)
            )
            proof = session.prove(hello["challenge"])
            accepted = await call(call="accept", grant=session.grant, proof=proof)
            await call(call="activate", activation=await session.activate(accepted["receipt"]))
            await asyncio.Event().wait()
        finally:
            writer.close()

    async with Replica.connect(config, name="python") as replica:
        await replica.serve(supervise)


class Bench:
    async def set_up(self, exits: AsyncExitStack) -> None:
        self._servers = run = await exits.enter_async_context(servers.started())
        spec = ProvisionSpec(kafka=run.kafka, redis=run.redis, replication=1, receipts=True)
        await provision(run.folder, spec)
        self._config, self._key = str(run.folder / "coordinator.toml"), SigningKey.generate()
        run.start("worker", python("coordinator", "serve", "--config", self._config))
        link = await exits.enter_async_context(connect(read_config(Path(self._config), {})))
        fences = RecordingRuntimes(link, self._key, link.clock, [], link.clock.now)
        runtime, self._thawed = (
            LineRuntime(fences, link.clock.now, 1),
            defaultdict[str, asyncio.Event](asyncio.Event),
        )
        runtime.on_thaw = lambda name: self._thawed[name].set()
        self._address = await exits.enter_async_context(runtime.listening("bench"))
        self._authority = await exits.enter_async_context(
            Authority.connect(self._config, timeout=120)
        )
        self._operator = await exits.enter_async_context(
            Operator.connect(self._config, timeout=120)
        )

    async def join(self, side: str, capacity: int) -> Sequence[Process]:
        run, socket = self._servers, f"--socket={self._servers.folder / 'socket'}"
        if side == "python":
            started = [
                run.start(side, python("benchmarks.sidecar", "--as", self._config, self._address))
            ]
        else:
            about = "--config", self._config, "--name", side, f"--capacity={capacity}"
            program = (
                str(CHECKOUT / "build" / "supervisor"),
                f"--runtime={self._address}",
                "--every=1h",
            )
            sidecar = python("coordinator", "replica", "sidecar", socket, *about)
            started = [run.start(side, sidecar), run.start("go", [*program, socket])]

        async def has_joined() -> bool:
            return any(
                r.name == side and r.state == "live" for r in await self._operator.replicas()
            )

        await until(has_joined)
        return started

    async def admit(self, name: str) -> None:
        await self._authority.admit(name, runtime_key=self._key.public, policy=b"version: 1")
        await self._thawed[name].wait()

    async def wakes_ms(self, side: str, name: str) -> list[float]:
        processes, authority, times = await self.join(side, 10), self._authority, []
        await self.admit(name)
        for _ in range(WARM_UP + WAKES):
            await authority.suspend(name)
            await authority.wait_for(name, Phase.SUSPENDED)
            await asyncio.sleep(REST_S)
            self._thawed[name].clear()
            began = time.perf_counter()
            await asyncio.gather(authority.resume(name), self._thawed[name].wait())
            times.append(1000 * (time.perf_counter() - began))
        await authority.delete(name)
        await authority.wait_for(name, Phase.DELETED)
        await asyncio.to_thread(terminate, processes, 30)
        return times[WARM_UP:]


async def measure(sessions: int) -> None:
    async with AsyncExitStack() as exits:
        await (bench := Bench()).set_up(exits)
        times: dict[str, list[float]] = {"python": [], "sidecar": []}
        for number in range(ROUNDS):
            for side, own in times.items():
                own += await bench.wakes_ms(side, f"{side}-{number}")
        for side, own in times.items():
            print(
                f"A wake, {side}: p50 {median(own):.2f} ms, p95 {quantiles(own, n=20)[-1]:.2f} ms"
            )
        added = median(times["sidecar"]) - median(times["python"])
        verdict = "met" if added < TARGET_MS else "missed"
        print(f"The sidecar adds {added:.2f} ms. Under {TARGET_MS}: {verdict}")
        processes = await bench.join("sidecar", sessions)
        empty = [memory_of(each)[0] for each in processes]
        await for_each([f"box-{n}" for n in range(sessions)], bench.admit, AT_ONCE)
        for process, before in zip(processes, empty, strict=True):
            mib = before / 2**20, memory_of(process)[0] / 2**20
            print(f"Memory, {process.role}: {mib[0]:.0f} MiB, and {mib[1]:.0f} with {sessions:,}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sidecar", description=__doc__)
    parser.add_argument("--sessions", type=int, default=10_000)
    parser.add_argument("--as", dest="child", nargs=2, help=argparse.SUPPRESS)
    given = parser.parse_args()
    logging.getLogger("aiokafka").setLevel(logging.CRITICAL + 1)
    raise_file_limit()
    if given.child:
        uvloop.run(supervise_in_python(*given.child))
        return
    build = "go", "build", "-o", str(CHECKOUT / "build" / "supervisor"), "./supervisor"
    subprocess.run(build, cwd=CHECKOUT / "examples" / "go", check=True)
    uvloop.run(measure(given.sessions))


if __name__ == "__main__":
    main()
