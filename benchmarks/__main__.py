"""`make bench`: run both sides, print a table, and write `build/bench.json`."""

import argparse
import gc
import logging
from collections.abc import Awaitable, Callable, Collection
from pathlib import Path

import psutil
import uvloop

from benchmarks import isolation, races, report
from benchmarks.cells import cells
from benchmarks.churn import churn
from benchmarks.effort import FULL, QUICK, Effort
from benchmarks.figures import Figure
from benchmarks.scale import scale
from benchmarks.servers import CHECKOUT, Servers, started
from coordinator.cli import GC_THRESHOLDS
from coordinator.dev.local.servers import QUICK_START

BENCHMARKS: dict[str, Callable[[Servers, Effort, float], Awaitable[list[Figure]]]] = {
    "cycles": lambda servers, effort, _: races.cycles(servers, effort, receipts=False),
    "fenced_cycles": lambda servers, effort, _: races.cycles(servers, effort, receipts=True),
    "wake": races.wake,
    "failover": lambda servers, effort, _: races.failover(servers, effort),
    "revoke": isolation.revoke,
    "neighbour": lambda servers, effort, _: isolation.neighbour(servers, effort),
    "check": lambda servers, effort, _: isolation.check(servers, effort),
    "cells": lambda servers, *_: cells(servers),
    "scale": lambda servers, effort, _: scale(servers, effort),
    "churn": lambda servers, effort, _: churn(servers, effort),
}


async def run(effort: Effort, names: Collection[str], folder: Path) -> None:
    figures: list[Figure] = []
    async with started(() if effort is FULL else [QUICK_START]) as servers:
        load = await races.warm_up(servers, effort)
        print(report.HEADER, flush=True)
        for name in names:
            gc.collect()
            psutil.cpu_times_percent()
            found = await BENCHMARKS[name](servers, effort, load)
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
