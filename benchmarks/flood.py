"""A tenant in a process of its own: `flood CONFIG WORKSPACE PER_SECOND SECONDS RESULT_FILE`."""

import json
import sys
import time
from collections import Counter
from itertools import count
from pathlib import Path

import uvloop

from benchmarks.loads import at_rate, for_each
from coordinator import Authority, Refused
from coordinator.files import write_durably
from coordinator.protocol.enums import Reason

SANDBOXES = 50


async def flood(config: str, workspace: str, per_second: float, seconds: float, to: Path) -> None:
    """Write the result file empty when the flood starts, and with its rates when it ends."""
    answers, numbers = Counter[str](), count()
    async with Authority.connect(config) as authority:

        async def command() -> None:
            turn, box = divmod(next(numbers), SANDBOXES)
            try:
                send = authority.resume if turn % 2 else authority.suspend
                await send(f"noisy-{box}", workspace=workspace)
                answers["accepted"] += 1
            except Refused as refused:
                if refused.reason != Reason.RATE_LIMITED:
                    raise
                answers["refused"] += 1

        names = (f"noisy-{box}" for box in range(SANDBOXES))
        await for_each(names, lambda name: authority.admit(name, workspace=workspace))
        to.touch()
        began = time.perf_counter()
        await at_rate(per_second, seconds, command)
    rates = {name: round(n / (time.perf_counter() - began)) for name, n in answers.items()}
    write_durably(to, json.dumps(rates).encode())


if __name__ == "__main__":
    path, tenant, rate, length, result = sys.argv[1:]
    uvloop.run(flood(path, tenant, float(rate), float(length), Path(result)))
