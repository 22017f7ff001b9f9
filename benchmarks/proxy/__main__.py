"""`make bench-proxy`: print a table, and write `build/bench-proxy.json`."""

import argparse
import logging
import resource
from collections.abc import AsyncIterator

import uvloop

from benchmarks import report
from benchmarks.figures import Figure
from benchmarks.proxy import abuse, crowd, traffic
from benchmarks.proxy.rig import FULL, QUICK, Effort, rigged
from benchmarks.servers import CHECKOUT


async def measure(effort: Effort) -> AsyncIterator[Figure]:
    async with rigged(effort) as rig:
        # The crowd goes first, while the replica has never been larger than it is at rest.
        for benchmark in (crowd.measure, traffic.latency, traffic.streams, abuse.measure):
            for figure in await benchmark(rig):
                yield figure


async def run(effort: Effort) -> None:
    figures: list[Figure] = []
    (CHECKOUT / "build").mkdir(exist_ok=True)
    print(report.HEADER, flush=True)
    async for figure in measure(effort):
        figures.append(figure)
        print(report.row(figure), flush=True)
        report.write(figures, CHECKOUT / "build", "bench-proxy")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.proxy", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="short runs and a small crowd")
    logging.getLogger("aiokafka").setLevel(logging.CRITICAL + 1)
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    uvloop.run(run(QUICK if parser.parse_args().quick else FULL))


if __name__ == "__main__":
    main()
