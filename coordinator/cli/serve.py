"""`coordinator serve`."""

import logging
import os
from pathlib import Path

import click
import uvloop

from coordinator.cli import output
from coordinator.cli.base import FILE, Command, cells_option
from coordinator.cli.execution import load_config, require_cells, stop_signal
from coordinator.config import Config
from coordinator.errors import InvalidInput


@click.command(cls=Command)
@click.option(
    "--ready-file",
    type=FILE,
    help="Create this file once the worker has read its cells and joined the workers' group.",
)
@click.option(
    "--development",
    is_flag=True,
    help="Serve even from topics that can lose what they acknowledge.",
)
@cells_option
def serve(ready_file: Path | None, development: bool, cells: tuple[str, ...]) -> int:
    """Run a worker in the foreground.

    It leads some of its cells and stands by for the rest. On SIGTERM or Ctrl-C it hands
    its cells over and exits, with 1 if a cell had halted. It exits 1 at once if a topic's settings
    are unsafe.
    """
    config = load_config()
    config = config.model_copy(update={"development": development or config.development})
    require_cells(config, cells)
    logging.getLogger("coordinator").setLevel(logging.INFO)
    if ready_file is not None:
        if not os.access(ready_file.parent, os.W_OK):
            raise InvalidInput(f"--ready-file: cannot write to {ready_file.parent}")
        ready_file.unlink(missing_ok=True)
    halted = uvloop.run(_serve(config, ready_file, cells))
    output.done(ok=not halted, halted=halted)
    return 1 if halted else 0


async def _serve(config: Config, ready_file: Path | None, cells: tuple[str, ...]) -> dict[str, str]:
    stop = stop_signal()

    from coordinator.telemetry.export import observed
    from streams import worker

    joined = ready_file.touch if ready_file else lambda: None
    async with observed(config.telemetry, "worker") as checks:
        causes = await worker.serve(config, stop, joined, checks, cells)
    return {cell: cause for cell, cause in causes.items() if cause}
