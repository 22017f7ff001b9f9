"""Many seeds, over several processes."""

import signal
from collections.abc import Iterator
from multiprocessing import get_context

from coordinator.chaos.report import Report
from coordinator.chaos.simulation.run import simulate

SEEDS_PER_PROCESS = 1000


def report_on(seed: int) -> Report:
    history, met = simulate(seed)
    return Report.of(history, f"coordinator chaos simulate --seed {seed}", met)


def reports(seeds: range, jobs: int) -> Iterator[Report]:
    """In the order of the seeds."""
    if min(jobs, len(seeds)) == 1:
        yield from map(report_on, seeds)
        return
    leave_ctrl_c_to_us = signal.SIGINT, signal.SIG_IGN
    processes = get_context("fork").Pool(jobs, signal.signal, leave_ctrl_c_to_us, SEEDS_PER_PROCESS)
    with processes:
        yield from processes.imap(report_on, seeds)
