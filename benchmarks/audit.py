"""`make bench-audit`: time the real `coordinator audit verify` on archives of known length."""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.logs import NAME, START_MS, LogGenerator
from coordinator.dev.local.processes import python
from coordinator.engine.log.genesis import Keyring
from coordinator.ops.audit.archive import Archive, Header
from coordinator.transport.ports import Record

SANDBOXES = 20_000
RESULTS = Path("build/bench-audit.json")


def write(
    path: Path, keys: Keyring, writer: LogGenerator, records: Iterator[bytes], events: int
) -> int:
    """Write an archive, and return the size that its records would have in Kafka."""
    header, size = Header(cell=NAME, partition=0, root=keys.root.public.raw, first=0, end=0), 0
    with Archive.create(path, header).appending(START_MS) as appender:
        for offset, data in enumerate(records):
            appender.add([Record(offset, None, data)])
            size += len(data)
            if writer.events >= events:
                break
    return size


def verify(path: Path, keys: Keyring) -> tuple[int, float, int]:
    """Return the events, seconds and peak KiB of the whole command, on one core."""
    command = python("coordinator", "audit", "verify", "--json", "--archive", str(path))
    core, began = {max(os.sched_getaffinity(0))}, time.perf_counter()
    with subprocess.Popen(
        [*command, "--root", str(keys.root.public)],
        stdout=subprocess.PIPE,
        preexec_fn=lambda: os.sched_setaffinity(0, core),
    ) as child:
        found = json.load(child.stdout) if child.stdout else {}
        usage = os.wait4(child.pid, 0)[2]
    if not found["ok"]:
        raise RuntimeError(f"the log did not verify: {found}")
    return found["events"], time.perf_counter() - began, usage.ru_maxrss


def measure(shape: str, events: int, runs: int) -> dict[str, Any]:
    keys = Keyring()
    writer = LogGenerator(keys)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "log.archive"
        records = writer.busy(SANDBOXES) if shape == "busy" else writer.idle()
        size = write(path, keys, writer, records, events)
        counts, seconds, peaks = zip(*(verify(path, keys) for _ in range(runs)), strict=True)
        return {
            "log": shape,
            "events": counts[0],
            "seconds": [round(each, 2) for each in sorted(seconds)],
            "events_per_second": round(counts[0] / statistics.median(seconds)),
            "peak_mib": max(peaks) // 1024,
            "log_bytes_per_event": round(size / counts[0]),
            "archive_bytes_per_event": round(path.stat().st_size / counts[0]),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=1_000_000)
    parser.add_argument("--quick", action="store_true", help="leave out the log of ten times that")
    given = parser.parse_args()
    plans = [("busy", given.events, 5), ("idle", given.events // 20, 1)]
    results = []
    for plan in plans if given.quick else [*plans, ("busy", 10 * given.events, 1)]:
        results.append(measure(*plan))
        print(json.dumps(results[-1]), flush=True)
    RESULTS.parent.mkdir(exist_ok=True)
    RESULTS.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
