"""Time the handover when one of two workers leaves, with four cells between them."""

import asyncio
import signal
import time
from collections import Counter
from contextlib import AsyncExitStack

from benchmarks.cell import deployed_cell
from benchmarks.figures import Figure
from benchmarks.servers import BenchServers, until
from coordinator import Authority
from coordinator.dev.local.processes import Process
from coordinator.protocol.timing import Timing

CELLS = ("default", "b", "c", "d")


async def handover(servers: BenchServers) -> list[Figure]:
    async with (
        deployed_cell(servers, workers=2, cells=CELLS) as deployment,
        AsyncExitStack() as exits,
    ):
        leaving, staying = deployment.workers
        configs = (deployment.config.model_copy(update={"cell": cell}) for cell in CELLS)
        clients = [await exits.enter_async_context(Authority.connect(each)) for each in configs]

        async def led_by(*workers: Process) -> bool:
            leaders = Counter([await deployment.leader_of(cell) for cell in CELLS])
            return leaders == dict.fromkeys(workers, len(CELLS) // len(workers))

        await until(lambda: led_by(leaving, staying))
        await asyncio.gather(*(client.admit("before") for client in clients))
        began = time.perf_counter()
        leaving.send(signal.SIGTERM)
        await until(lambda: led_by(staying))
        await asyncio.gather(*(client.admit("after") for client in clients))
        seconds = time.perf_counter() - began
    crash = [Timing().silence_ms / 1000]
    return [Figure("cells_handover", "s", [seconds], crash, "a standby's timeout", ("at most", 1))]
