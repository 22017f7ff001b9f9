"""`coordinator local`."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING

import click

from coordinator import Authority, SandboxStatus
from coordinator.cli import output
from coordinator.cli.base import DIRECTORY, Group, Seconds, attribution_options
from coordinator.cli.execution import attribution, run_async
from coordinator.cli.sandbox import label_option, read_policy
from coordinator.config import CONFIG_VARIABLE, read_config
from coordinator.dev.local.stack import Stack
from coordinator.errors import InvalidInput
from coordinator.protocol.codec import printable
from coordinator.protocol.timing import MAX_LEASE_MS, MIN_LEASE_MS
from coordinator.proxy.runtime.variables import proxy_variables

if TYPE_CHECKING:
    from coordinator.dev.local.proxy import LocalProxy

ACTIVE_WITHIN_S = 60.0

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
@click.option("--proxy", is_flag=True, help="Add a CA, a credential service and two supervisors.")
@click.option(
    "--alias",
    "aliases",
    multiple=True,
    metavar="HOST",
    help="With --proxy: a name by which a policy may allow this machine. May be repeated.",
)
def up(
    directory: Path, workers: int | None, lease: float | None, proxy: bool, aliases: tuple[str, ...]
) -> None:
    """Start whatever is not running, and return when it is ready.

    A new stack has workspace `default` and pool `default`, which waives receipts unless it is made
    with --proxy.
    """
    stack = _stack(directory, must_exist=False)
    before, lease_ms = stack.running("worker"), None if lease is None else round(lease * 1000)
    added = _proxy_of(stack) if proxy or stack.proxy_folder.is_dir() else None
    if added:
        added.create(aliases)
    elif aliases:
        raise click.UsageError("--alias needs --proxy.")
    run_async(stack.up(workers=workers, lease_ms=lease_ms, receipts=added is not None))
    stack.start_usage()
    if added and stack.running("worker"):
        run_async(added.up())
    run_async(stack.until_usage_is_counted())
    if before and not any(worker.find() for worker in before):
        output.note("The workers were restarted, because their settings changed.")
    _show(stack)


@local.command()
@click.argument("sandbox_id", metavar="ID")
@directory_option
@click.option(
    "--policy",
    required=True,
    type=click.Path(path_type=Path),
    callback=read_policy,
    help="Its policy.",
)
@label_option
@attribution_options
def sandbox(sandbox_id: str, directory: Path, policy: bytes, labels: dict[str, str]) -> None:
    """Start a sandbox's runtime, admit it, and print the variables for its agent.

    Run it again to change the policy, or after `local down`. Nothing stops an agent on this machine
    from going around the proxy.
    """
    stack = _stack(directory)
    if not (stack.proxy_folder.is_dir() and stack.running("supervisor")):
        raise InvalidInput(f"{directory} has no supervisor running; see `local up --proxy`")
    proxy = _proxy_of(stack)

    async def govern() -> tuple[SandboxStatus, str]:
        config = read_config(stack.config, {})
        async with Authority.connect(config, timeout=ACTIVE_WITHIN_S, **attribution()) as authority:
            return await proxy.govern(authority, sandbox_id, policy, labels)

    active, address = run_async(govern())
    variables = proxy_variables(address, proxy.bundle)
    if output.wants_json():
        about = {"proxy": f"http://{address}", "ca": str(proxy.bundle), "variables": variables}
        return output.print_json({"sandbox": active.model_dump(mode="json"), **about})
    output.note(printable(f"{sandbox_id} is active on {active.owner}. Give its agent these:"))
    for name, value in variables.items():
        click.echo(f"export {name}={shlex.quote(value)}")
    return None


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


def _proxy_of(stack: Stack) -> "LocalProxy":
    from coordinator.cli.proxy import require_proxy_extra

    require_proxy_extra()
    from coordinator.dev.local.proxy import LocalProxy

    return LocalProxy(stack)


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
