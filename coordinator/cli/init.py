"""`coordinator init`."""

import re
import shlex
from pathlib import Path
from typing import Any

import click

from coordinator.cli import output
from coordinator.cli.base import DIRECTORY, Command
from coordinator.cli.execution import run_async
from coordinator.config import CONFIG_VARIABLE, read_config
from coordinator.ops.provision.cells import ProvisionSpec, provision


def _parse_settings(_context: object, _option: object, given: tuple[str, ...]) -> dict[str, Any]:
    sections: dict[str, Any] = {}
    for text in given:
        if not (found := re.fullmatch(r"(kafka|redis|api|telemetry|timing)\.(\w+)=(.+)", text)):
            raise click.BadParameter("must look like kafka.tls=true.")
        section, name, value = found.groups()
        if name.endswith("_file"):
            value = str(Path(value).expanduser().absolute())
        elif name == "tls":
            value = click.BOOL(value)
        elif name.endswith("_ms"):
            value = click.INT(value)
        sections.setdefault(section, {})[name] = value
    return sections


@click.command(cls=Command)
@click.option(
    "--dir",
    "directory",
    required=True,
    type=DIRECTORY,
    help="Where to write coordinator.toml and keys/.",
)
@click.option(
    "--kafka", required=True, metavar="HOST:PORT", help="Several may be joined by commas."
)
@click.option("--redis", required=True, metavar="URL", help="Such as redis://host:6379/0.")
@click.option("--sentinels", metavar="HOST:PORT", help="Then the host in --redis is the service.")
@click.option(
    "--set",
    "settings",
    multiple=True,
    metavar="SECTION.KEY=VALUE",
    callback=_parse_settings,
    help="More of the configuration, such as kafka.tls=true. May be repeated.",
)
@click.option("--prefix", default="coordinator", help="Of every topic and Redis key.")
@click.option("--cell", "cells", multiple=True, default=["default"], help="May be repeated.")
@click.option("--workspace", default="default", help="Each cell's first workspace.")
@click.option("--pool", default="default", help="The pool that serves it.")
@click.option("--waive-receipts", is_flag=True, help="For runtimes that have no fence.")
@click.option(
    "--replication",
    type=click.IntRange(1, 16),
    default=3,
    help="Copies of each topic. Fewer than 3 makes it a development stack.",
)
def init(directory: Path, waive_receipts: bool, **options: Any) -> None:
    """Prepare your own Kafka and Redis.

    Writes the configuration, a cell.yaml and six keys with mode 0600, creates the topics with safe
    settings, and signs each cell's first record. Running it again keeps whatever is already there.
    """
    spec = ProvisionSpec(receipts=not waive_receipts, **options)
    path = run_async(provision(directory.expanduser(), spec))
    config = read_config(path, {})
    if output.wants_json():
        output.print_json({"config": str(path), "root_key": config.root_key, "cells": config.cells})
        return
    click.echo(f"Cells {', '.join(config.cells)} are ready for `coordinator serve`.")
    if config.development:
        click.echo("This is a development stack: the loss of a broker can lose its log.")
    click.echo(f"No running process needs {config.keys.root}, so move it somewhere safe.")
    click.echo(f"\nexport {CONFIG_VARIABLE}={shlex.quote(str(path))}")
