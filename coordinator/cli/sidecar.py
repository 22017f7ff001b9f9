"""`coordinator replica sidecar`."""

import asyncio
import signal
import sys
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from coordinator import InvalidInput, Replica
from coordinator.cli import output
from coordinator.cli.execution import load_config
from coordinator.clock import SystemClock
from coordinator.tasks import background


def require_sidecar_extra() -> None:
    if sys.platform != "linux":
        raise InvalidInput("a sidecar needs Linux, for the CLOCK_BOOTTIME that it shares")
    if not find_spec("grpc"):
        raise InvalidInput("this needs grpcio: pip install 'sandbox-coordinator[sidecar]'")


def serve_sidecar(path: Path, drain_s: float | None, reports_activity: bool, **about: Any) -> None:
    require_sidecar_extra()
    import uvloop

    from coordinator.sidecar.server import Sidecar, log
    from coordinator.telemetry.export import observed

    config = load_config()
    config.key("enrolment")  # so that a missing one is named before any program connects

    async def serve() -> None:
        join = partial(Replica.connect, config, **about)
        sidecar, signals = (
            Sidecar(join, SystemClock(), drain_s, reports_activity),
            asyncio.Queue[int](),
        )

        async def drain() -> None:
            log.info("draining; a second SIGTERM stops at once")
            await sidecar.drain()
            signals.put_nowait(0)

        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
        async with observed(config.telemetry, "replica") as checks, sidecar.listening(path):
            checks["lease"] = lambda: sidecar.ready
            log.info("listening on %s", path)
            if await signals.get() == signal.SIGTERM:
                async with background(drain()):
                    await signals.get()

    uvloop.run(serve())
    output.done()
