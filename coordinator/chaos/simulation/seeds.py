"""Many seeds, over several processes."""

import signal
from collections.abc import Iterator
from multiprocessing import get_context

from coordinator.chaos.report import Report
from coordinator.chaos.simulation.run import simulate

SEEDS_PER_PROCESS = 1000


def report_on(seed: int) -> Report:
    history, counts = simulate(seed)
    return Report.of(history, f"coordinator chaos simulate --seed {seed}", counts)


def reports(seeds: range, jobs: int) -> Iterator[Report]:
    """Yield a report for each seed, in order."""
    if min(jobs, len(seeds)) == 1:
        yield from map(report_on, seeds)
        return
    ignore_ctrl_c = signal.SIGINT, signal.SIG_IGN
    processes = get_context("fork").Pool(jobs, signal.signal, ignore_ctrl_c, SEEDS_PER_PROCESS)
    with processes:
        yield from processes.imap(report_on, seeds)
