"""What every command shares: its common options, and running with a connection."""

import asyncio
import math
import signal
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

import click

from coordinator.config import CONFIG_VARIABLE, Config
from coordinator.errors import (
    Refused,
)
from coordinator.protocol.enums import Reason
from coordinator.sdk.authority import DEFAULT_TIMEOUT_S, Authority
from coordinator.sdk.command_client import MAX_TIMEOUT_S
from coordinator.sdk.operator import Operator

T = TypeVar("T")
Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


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


UNSEEN_HINT = "--unseen records the removal all the same"
unseen_option = click.option(
    "--unseen", is_flag=True, help="Record the removal even if the cell has never seen it."
)


def together(*decorators: Decorator) -> Decorator:
    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return decorate


def configuration() -> Config:
    return Config.load(click.get_current_context().meta.get("coordinator.--config"))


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


def stop_signal() -> asyncio.Event:
    """From now on, SIGINT and SIGTERM set this event in place of cancelling."""
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    return stop


def as_operator(work: Callable[[Operator], Awaitable[T]], timeout: float) -> T:
    config = configuration()

    async def connected() -> T:
        async with Operator.connect(config, timeout=timeout) as operator:
            return await work(operator)

    return run(connected())


async def require_workspace(authority: Authority, workspace: str | None = None) -> None:
    """Raise `Refused` unless the workspace is live and is this authority's."""
    try:
        await authority.inspect("?", workspace=workspace)
    except Refused as refusal:
        if refusal.reason != Reason.UNKNOWN_SANDBOX:
            raise
