"""`make bench-proxy`: print a table, and write `build/bench-proxy.json`."""

import argparse
import logging
import resource
from collections.abc import AsyncIterator

import uvloop

from benchmarks import report
from benchmarks.figures import Figure
from benchmarks.proxy import abuse, sessions, traffic
from benchmarks.proxy.testbed import FULL, QUICK, ProxySizes, testbed
from benchmarks.servers import CHECKOUT


async def measure(sizes: ProxySizes) -> AsyncIterator[Figure]:
    async with testbed(sizes) as bed:
        # Memory is measured first, before any traffic has made the replica grow.
        for benchmark in (sessions.measure, traffic.latency, traffic.streams, abuse.measure):
            for figure in await benchmark(bed):
                yield figure


async def run(sizes: ProxySizes) -> None:
    figures: list[Figure] = []
    (CHECKOUT / "build").mkdir(exist_ok=True)
    print(report.HEADER, flush=True)
    async for figure in measure(sizes):
        figures.append(figure)
        print(report.row(figure), flush=True)
        report.write(figures, CHECKOUT / "build", "bench-proxy")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.proxy", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="short runs and few sessions")
    logging.getLogger("aiokafka").setLevel(logging.CRITICAL + 1)
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    uvloop.run(run(QUICK if parser.parse_args().quick else FULL))


if __name__ == "__main__":
    main()
