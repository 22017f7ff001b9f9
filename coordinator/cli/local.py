"""`coordinator local`."""

import shlex
from pathlib import Path

import click

from coordinator.cli import output
from coordinator.cli.base import DIRECTORY, Group, Seconds
from coordinator.cli.execution import run_async
from coordinator.config import CONFIG_VARIABLE
from coordinator.dev.local.stack import Stack
from coordinator.errors import InvalidInput
from coordinator.protocol.timing import MAX_LEASE_MS, MIN_LEASE_MS

directory_option = click.option(
    "--dir",
    "directory",
    required=True,
    type=DIRECTORY,
    help="Where the stack keeps its configuration, keys, data and logs.",
)


@click.group(cls=Group)
def local() -> None:
    """Run Kafka, Redis and workers on this machine."""


@local.command()
@directory_option
@click.option("--workers", type=click.IntRange(0, 16), help="How many.  [default: 1, or as before]")
@click.option(
    "--lease",
    type=Seconds(MIN_LEASE_MS / 1000, MAX_LEASE_MS / 1000),
    help="The other timings follow it. A change restarts the workers.  [default: 14, or as before]",
)
def up(directory: Path, workers: int | None, lease: float | None) -> None:
    """Start whatever is not running, and return when it is ready.

    A new stack has workspace `default` and pool `default`, which waives receipts.
    """
    stack = _stack(directory, must_exist=False)
    before = stack.running("worker")
    run_async(stack.up(workers=workers, lease_ms=None if lease is None else round(lease * 1000)))
    if before and not any(worker.find() for worker in before):
        output.note("The workers were restarted, because their settings changed.")
    _show(stack)


@local.command()
@directory_option
def status(directory: Path) -> None:
    """List the stack's running processes, and name any that is paused or missing."""
    stack = _stack(directory)
    _show(stack)
    if stack.running():
        for problem in stack.problems():
            output.note(f"Warning: {problem}.")


@local.command()
@directory_option
def down(directory: Path) -> None:
    """Stop the stack's processes. Its data stays."""
    stack = _stack(directory)
    running = len(stack.running())
    stack.down()
    if running:
        output.note(f"Stopped {running} processes.")
    _show(stack)


def _stack(directory: Path, must_exist: bool = True) -> Stack:
    stack = Stack(directory)
    if must_exist and not stack.exists:
        raise InvalidInput(f"{directory} holds no local stack; `coordinator local up` makes one")
    return stack


def _show(stack: Stack) -> None:
    running = sorted(stack.running(), key=lambda process: process.role)
    processes = [process.model_dump(exclude={"started"}) for process in running]
    if output.wants_json():
        output.print_json({"config": str(stack.config), "processes": processes})
    elif processes:
        output.print_table(["role", "pid", "address", "log"], processes)
        click.echo(f"\nexport {CONFIG_VARIABLE}={shlex.quote(str(stack.config))}")
    else:
        output.note(f"Nothing is running. The data is in {stack.directory}.")
