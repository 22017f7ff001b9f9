"""Measure each worker's memory as cells and workers are added together."""

from benchmarks import loads
from benchmarks.cell import deployed_cell
from benchmarks.figures import Figure
from benchmarks.logs import long_name
from benchmarks.servers import BenchServers, memory_of
from benchmarks.sizes import Sizes
from coordinator import Authority

CELLS = ("default", "b", "c", "d")


async def subsets(servers: BenchServers, sizes: Sizes) -> list[Figure]:
    """Fill one cell after another, each with a worker of its own, beside one that serves all."""
    largest_mb, all_cells_mb = [], []
    async with deployed_cell(servers, workers=0, cells=CELLS) as deployment:
        for cell in CELLS:
            await deployment.add_worker("--cell", cell)
            async with Authority.connect(
                deployment.config.model_copy(update={"cell": cell}), timeout=60
            ) as client:
                await loads.for_each(map(long_name, range(sizes.sandboxes_per_cell)), client.admit)
            largest_mb.append(max(memory_of(worker)[0] for worker in deployment.workers) / 1e6)
        everything = await deployment.add_worker()
        all_cells_mb.append(memory_of(everything)[0] / 1e6)
    profile = {"the largest worker after each cell, MB": largest_mb}
    return [
        Figure(
            "subsets", "MB", largest_mb[-1:], largest_mb[:1], "one cell", ("at most", 1.1), profile
        ),
        Figure("subsets_all", "MB", largest_mb[-1:], all_cells_mb, "a worker of all four"),
    ]
