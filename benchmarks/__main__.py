"""`make bench`: run both sides, print a table, and write `build/bench.json`."""

import argparse
import gc
import logging
from collections.abc import Awaitable, Callable, Collection
from pathlib import Path

import psutil
import uvloop

from benchmarks import comparisons, isolation, report
from benchmarks.churn import churn
from benchmarks.cold_start import cold_start
from benchmarks.figures import Figure
from benchmarks.handover import handover
from benchmarks.kafka_client import kafka_client
from benchmarks.scale import scale
from benchmarks.servers import CHECKOUT, BenchServers, started
from benchmarks.sizes import FULL, QUICK, Sizes
from benchmarks.subsets import subsets
from coordinator.cli import GC_THRESHOLDS
from coordinator.dev.local.servers import QUICK_START

BENCHMARKS: dict[str, Callable[[BenchServers, Sizes, float], Awaitable[list[Figure]]]] = {
    "cycles": lambda servers, sizes, _: comparisons.cycles(servers, sizes, receipts=False),
    "fenced_cycles": lambda servers, sizes, _: comparisons.cycles(servers, sizes, receipts=True),
    "wake": comparisons.wake,
    "failover": lambda servers, sizes, _: comparisons.failover(servers, sizes),
    "revoke": isolation.revoke,
    "neighbour": lambda servers, sizes, _: isolation.neighbour(servers, sizes),
    "check": lambda servers, sizes, _: isolation.check(servers, sizes),
    "kafka_client": lambda servers, sizes, _: kafka_client(servers, sizes),
    "cells": lambda servers, *_: handover(servers),
    "subsets": lambda servers, sizes, _: subsets(servers, sizes),
    "scale": lambda servers, sizes, _: scale(servers, sizes),
    "cold_start": lambda servers, sizes, _: cold_start(servers, sizes),
    "churn": lambda servers, sizes, _: churn(servers, sizes),
}


async def run(sizes: Sizes, names: Collection[str], folder: Path) -> None:
    figures: list[Figure] = []
    async with started(() if sizes is FULL else [QUICK_START]) as servers:
        load = await comparisons.warm_up(servers, sizes)
        print(report.HEADER, flush=True)
        for name in names:
            gc.collect()
            psutil.cpu_times_percent()
            found = await BENCHMARKS[name](servers, sizes, load)
            found[0].profile["percent of CPU stolen by the host"] = psutil.cpu_times_percent().steal
            for figure in found:
                figures.append(figure)
                print(report.row(figure), flush=True)
            report.write(figures, folder)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="short runs and small cells")
    parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=list(BENCHMARKS))
    given = parser.parse_args()
    logging.getLogger("aiokafka").setLevel(logging.CRITICAL + 1)
    gc.set_threshold(*GC_THRESHOLDS)  # for both sides' clients, as the worker has it
    uvloop.run(run(QUICK if given.quick else FULL, given.only, CHECKOUT / "build"))


if __name__ == "__main__":
    main()
