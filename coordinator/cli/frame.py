"""What every command shares: its common options, its output and its exit code."""

import asyncio
import json
import math
import signal
import sys
from collections.abc import Coroutine, Iterable, Sequence
from typing import Any, TypeVar

import click
from rich.cells import cell_len

from coordinator.client.authority import DEFAULT_TIMEOUT_S
from coordinator.client.channel import MAX_TIMEOUT_S
from coordinator.config import CONFIG_VARIABLE, Config
from coordinator.errors import (
    CoordinatorError,
    InvalidInput,
    OutcomeUnknown,
    Refused,
    Unavailable,
    WaitTimedOut,
)
from coordinator.model.codec import printable

T = TypeVar("T")


def _keep(context: click.Context, option: click.Parameter, value: object) -> None:
    if value:
        context.meta[f"coordinator.{option.opts[0]}"] = value


def _common_options() -> list[click.Parameter]:
    kept: dict[str, Any] = {"expose_value": False, "callback": _keep}
    where = f"The TOML configuration.  [default: ${CONFIG_VARIABLE}]"
    return [
        click.Option(["--config"], metavar="FILE", help=where, **kept),
        click.Option(["--json"], is_flag=True, help="Print one JSON document.", **kept),
    ]


class Command(click.Command):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.params += _common_options()


class Group(Command, click.Group):
    """The common options work before a subcommand as well as after it."""

    command_class = Command

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


class Seconds(click.FloatRange):
    name = "seconds"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        seconds = super().convert(value, param, ctx)
        if math.isnan(seconds):
            self.fail("nan is not a duration.", param, ctx)
        return seconds


timeout_option = click.option(
    "--timeout",
    type=Seconds(0, MAX_TIMEOUT_S, min_open=True),
    default=DEFAULT_TIMEOUT_S,
    help="How long to wait for Kafka, Redis or a worker.",
)


def configuration() -> Config:
    return Config.load(click.get_current_context().meta.get("coordinator.--config"))


def wants_json() -> bool:
    return "coordinator.--json" in click.get_current_context().meta


def run(work: Coroutine[Any, Any, T]) -> T:
    """Run to the end. SIGTERM and SIGHUP cancel it as Ctrl-C does, so that it can clean up."""

    async def cancellable() -> T:
        task = asyncio.ensure_future(work)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) is not signal.SIG_IGN or number is signal.SIGINT:
                asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        return await task

    try:
        return asyncio.run(cancellable())
    except asyncio.CancelledError:
        raise click.Abort from None


def note(text: str) -> None:
    click.echo(text, err=True)


def print_json(document: object) -> None:
    click.echo(json.dumps(document, indent=2 if sys.stdout.isatty() else None))


def print_table(columns: Sequence[str], rows: Iterable[dict[str, Any]]) -> None:
    """One line for each row, never wrapped or cut, so that ids can be copied and piped."""
    lines = [[column.upper().replace("_", " ") for column in columns]]
    lines += [
        ["-" if row.get(c) is None else printable(str(row[c])) for c in columns] for row in rows
    ]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = (text + " " * (w - cell_len(text)) for text, w in zip(line, widths, strict=True))
        click.echo("  ".join(cells).rstrip())


def describe(error: CoordinatorError) -> dict[str, str]:
    described = {"error": "failed", "message": str(error)}
    if isinstance(error, Refused):
        described["error"] = error.reason
    elif isinstance(error, OutcomeUnknown):
        described.update(
            error="outcome_unknown", service=error.service, command_id=error.command_id
        )
    elif isinstance(error, Unavailable):
        described.update(error="unavailable", service=error.service)
    elif isinstance(error, InvalidInput):
        described["error"] = "invalid_input"
    elif isinstance(error, WaitTimedOut):
        described["error"] = "wait_timed_out"
    return described


def exit_code(error: CoordinatorError) -> int:
    if isinstance(error, InvalidInput):
        return 2
    return 3 if isinstance(error, Unavailable) else 1
