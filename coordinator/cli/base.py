"""The click classes and options that commands are built from.

`coordinator --help` loads this module, so it imports only click.
"""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

FILE = click.Path(dir_okay=False, path_type=Path)
DIRECTORY = click.Path(file_okay=False, path_type=Path)


def _store_in_context(context: click.Context, option: click.Parameter, value: object) -> None:
    if value:
        context.meta[f"coordinator.{option.opts[0]}"] = value


class Command(click.Command):
    """A command that also takes --config and --json."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        stored: dict[str, Any] = {"expose_value": False, "callback": _store_in_context}
        config_help = "The TOML configuration.  [default: $COORDINATOR_CONFIG]"
        self.params += [
            click.Option(["--config"], metavar="FILE", help=config_help, **stored),
            click.Option(["--json"], is_flag=True, help="Print one JSON document.", **stored),
        ]


class Group(Command, click.Group):
    """A group that takes --config and --json too, and lists its commands in the order given."""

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


UNSEEN_HINT = "--unseen records the removal all the same"
unseen_option = click.option(
    "--unseen", is_flag=True, help="Record the removal even if the cell has never seen it."
)
cells_option = click.option(
    "--cell", "cells", multiple=True, help="Serve only these cells.  [default: all under [cells]]"
)


def attribution_options(function: Callable[..., Any]) -> Callable[..., Any]:
    """Add --actor and --reason, which `execution.attribution` reads."""
    stored: dict[str, Any] = {"expose_value": False, "callback": _store_in_context}
    return combine(
        click.option("--actor", help="Who asked, for the audit.", **stored),
        click.option("--reason", help="Why, for the audit.", **stored),
    )(function)


def combine(*decorators: Decorator) -> Decorator:
    """Return one decorator that applies these as if they were stacked in this order."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return decorate
