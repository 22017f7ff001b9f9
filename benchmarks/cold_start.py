"""How long a new worker takes to read a large cell from its snapshot, against release 0.1.0."""

import time
from functools import partial
from pathlib import Path

from benchmarks import released
from benchmarks.cell import BenchCell, deployed_cell
from benchmarks.figures import Figure
from benchmarks.loads import CALLERS
from benchmarks.logs import long_name
from benchmarks.servers import CHECKOUT, BenchServers, until
from benchmarks.sizes import Sizes
from coordinator.protocol.levels import FIRST_LEVEL, LATEST_LEVEL

RUNS = 3
CHANGES_BEFORE_THE_SNAPSHOT = 50


async def cold_start(servers: BenchServers, sizes: Sizes) -> list[Figure]:
    (folder := servers.folder / servers.name("released")).mkdir()
    size = sizes.cell_sizes[-1]
    ours = await _measure(servers, size, LATEST_LEVEL, CHECKOUT)
    theirs = await _measure(servers, size, FIRST_LEVEL, released.install(folder))
    against = f"commit {released.RELEASED[:7]}"
    return [Figure("cold_start", "s", ours, theirs, against, ("at most", 0.33))]


async def _measure(servers: BenchServers, size: int, level: int, source: Path) -> list[float]:
    """Each release reads a cell of its own level, beside an idle leader of this release."""
    async with deployed_cell(servers, workers=0, level=level) as cell:
        await cell.fill(size, 2 * size + size // CALLERS + CHANGES_BEFORE_THE_SNAPSHOT, level)
        await cell.add_worker()
        for number in range(CHANGES_BEFORE_THE_SNAPSHOT):
            await cell.authority.revise(long_name(number))
        await until(cell.has_a_snapshot)
        await until(partial(cell.authority.lookup, long_name(0)))
        return [await _time_a_start(cell, source) for _ in range(RUNS)]


async def _time_a_start(cell: BenchCell, source: Path) -> float:
    ready, began = cell.path.with_name(cell.servers.name("ready")), time.perf_counter()
    serve = "coordinator", "serve", "--config", cell.path, "--ready-file", ready
    with cell.servers.running("standby", *serve, source=source) as worker:
        await until(ready.exists)
        seconds = time.perf_counter() - began
        if "started from the snapshot" not in worker.output():
            raise RuntimeError("the worker replayed the whole log")
    await cell.authority.inspect(long_name(0))  # the group may have moved the cell
    return seconds
