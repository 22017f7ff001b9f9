"""What a command runs with: its configuration, an event loop, signals and a connection."""

import asyncio
import os
import signal
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from pathlib import Path
from typing import Any, TypeVar

import click

from coordinator.cli.base import Seconds
from coordinator.config import CONFIG_VARIABLE, Config
from coordinator.errors import InvalidInput
from coordinator.protocol.codec import printable
from coordinator.sdk.authority import DEFAULT_TIMEOUT_S, Attribution
from coordinator.sdk.cells import require_one_cell
from coordinator.sdk.command_client import MAX_TIMEOUT_S
from coordinator.sdk.operator import Operator

T = TypeVar("T")


timeout_option = click.option(
    "--timeout",
    type=Seconds(0, MAX_TIMEOUT_S, min_open=True),
    default=DEFAULT_TIMEOUT_S,
    help="How long to wait for Kafka, Redis or a worker.",
)


def load_config() -> Config:
    return Config.load(click.get_current_context().meta.get("coordinator.--config"))


def attribution() -> Attribution:
    given = click.get_current_context().meta
    return Attribution(
        actor=given.get("coordinator.--actor"), reason=given.get("coordinator.--reason")
    )


def require_cells(config: Config, cells: Iterable[str]) -> None:
    if unknown := [cell for cell in cells if cell not in config.cells]:
        listed = ", ".join(config.cells)
        raise InvalidInput(
            f"--cell: {printable(unknown[0])} is not under [cells], which has {listed}"
        )


def config_for_workspace(name: str, timeout: float) -> Config:
    """Return the configuration for the cell that has this workspace, asking its own cell first."""
    config = load_config()

    async def has_it(there: Config) -> bool:
        async with Operator.connect(there, timeout=timeout) as operator:
            return any(each.id == name for each in (await operator.describe()).workspaces)

    if len(config.cells) == 1 or run_async(has_it(config)):
        return config
    others = [config.model_copy(update={"cell": c}) for c in config.cells if c != config.cell]
    found = [there for there in others if run_async(has_it(there))]
    require_one_cell(name, [there.cell for there in found])
    return found[0] if found else config


def config_folder() -> Path:
    given = click.get_current_context().meta.get("coordinator.--config")
    return Path(given or os.environ[CONFIG_VARIABLE]).expanduser().parent


def run_async(work: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine. SIGTERM and SIGHUP cancel it as Ctrl-C does, so that it can clean up."""

    async def run_until_signalled() -> T:
        task = asyncio.ensure_future(work)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) is not signal.SIG_IGN or number is signal.SIGINT:
                asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        return await task

    try:
        return asyncio.run(run_until_signalled())
    except asyncio.CancelledError:
        raise click.Abort from None


def stop_signal() -> asyncio.Event:
    """Return an event that SIGINT and SIGTERM now set, instead of cancelling the command."""
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    return stop


def as_operator(
    work: Callable[[Operator], Awaitable[T]], timeout: float, config: Config | None = None
) -> T:
    """Connect with the operator key, and return the result of `work`."""

    settings, by = config or load_config(), attribution()

    async def connected() -> T:
        async with Operator.connect(settings, timeout=timeout, **by) as operator:
            return await work(operator)

    return run_async(connected())
