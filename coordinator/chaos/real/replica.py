"""A replica's process in a real run. It appends its spans to a file, for the run to read."""

import asyncio
import json
import logging
import os
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import astuple
from functools import partial
from pathlib import Path
from random import Random
from typing import TextIO

from coordinator import Config, Dismissed, Replica, Unavailable
from coordinator.chaos.checker.history import SandboxRef, Span
from coordinator.chaos.supervisor import ChaosSupervisor, SpanRecorder
from coordinator.chaos.tenants import POOL
from coordinator.clock import SystemClock
from coordinator.config import KeyFiles
from coordinator.dev.local.rpc import call
from coordinator.tasks import background

POLL_S = 0.01
POLLS_PER_WRITE = 10
WRITE_EVERY_S = 0.5


class SpanFiles:
    """Read the spans that replicas have written. A later line replaces an earlier one."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._read: dict[Path, int] = {}
        self._spans: dict[tuple[Path, int], Span] = {}

    def read(self, dead: set[str]) -> list[Span]:
        for path in self._folder.glob("spans-*.jsonl"):
            with path.open("rb") as file:
                file.seek(self._read.get(path, 0))
                complete, newline, _ = file.read().rpartition(b"\n")
            self._read[path] = self._read.get(path, 0) + len(complete + newline)
            for number, sandbox, *fields in map(json.loads, complete.splitlines()):
                self._spans[path, number] = Span(SandboxRef(*sandbox), *fields)
        for span in self._spans.values():
            if span.replica_name in dead and not span.closed:
                span.closed_at = span.until
        return list(self._spans.values())


async def _write_spans(recorder: SpanRecorder, spans: list[Span], file: TextIO) -> None:
    unfinished: dict[int, Span] = {}
    written = 0
    while True:
        for _ in range(POLLS_PER_WRITE):
            recorder.poll()
            await asyncio.sleep(POLL_S)
        unfinished.update(enumerate(spans, written))
        written += len(spans)
        spans.clear()
        file.writelines(f"{json.dumps([n, *astuple(s)])}\n" for n, s in unfinished.items())
        file.flush()
        unfinished = {number: span for number, span in unfinished.items() if not span.closed}


@asynccontextmanager
async def recording() -> AsyncIterator[SpanRecorder]:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("aiokafka").setLevel(logging.CRITICAL + 1)
    spans: list[Span] = []
    recorder = SpanRecorder(SystemClock().now, spans.append)
    with Path(f"spans-{os.getpid()}.jsonl").open("a") as file:  # noqa: ASYNC230
        async with background(_write_spans(recorder, spans, file)):
            yield recorder


def with_enrolment_key(file: str) -> Config:
    return Config.load().model_copy(update={"keys": KeyFiles(enrolment=Path(file))})


async def main(party: str, port: str, enrolment_key: str) -> None:
    config, clock, name = with_enrolment_key(enrolment_key), SystemClock(), f"{party}:{os.getpid()}"
    async with recording() as recorder:
        while True:
            with suppress(Dismissed, Unavailable):
                async with Replica.connect(config, pool=POOL, name=name) as replica:
                    runtimes = partial(call, int(port))
                    pace = WRITE_EVERY_S, Random()
                    await ChaosSupervisor(replica, clock, recorder, runtimes, *pace).serve()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
