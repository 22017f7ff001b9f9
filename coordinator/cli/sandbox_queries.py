"""`coordinator sandbox show`, `list`, `policy` and `watch`, which change nothing."""

import asyncio
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from coordinator import Authority, CoordinatorError, Phase, Reason, Refused, SandboxStatus
from coordinator.cli import output
from coordinator.cli.base import FILE, Command, combine
from coordinator.cli.execution import load_config, run_async, timeout_option
from coordinator.cli.per_sandbox import print_statuses, run_for_each
from coordinator.cli.selection import listed
from coordinator.clock import SystemClock
from coordinator.protocol.codec import printable

id_argument = click.argument("sandbox_id", metavar="ID")
scope = combine(click.option("--workspace", help="[default: the configuration's]"), timeout_option)
selector_option = click.option(
    "-l",
    "--selector",
    multiple=True,
    callback=lambda _, __, each: ",".join(each) if each else None,
    help="By label: KEY=VALUE, KEY!=VALUE, KEY or !KEY, with commas between. All must match.",
)
_WATCHED = ("version", "id", "phase", "epoch", "owner", "owner_address", "reason", "message")


async def look_up(authority: Authority, name: str, workspace: str) -> SandboxStatus:
    if (status := await authority.lookup(name, workspace=workspace)) is None:
        detail = "no sandbox with this id has been admitted, or it was deleted long ago"
        raise Refused(Reason.UNKNOWN_SANDBOX, f"{detail}; --from-log tells which")
    return status


@click.command(cls=Command)
@combine(id_argument, scope)
@click.option("--from-log", is_flag=True, help="Ask the worker, and not Redis.")
def show(sandbox_id: str, from_log: bool, **options: Any) -> int:
    """Show a sandbox's phase, owner and epoch."""
    return run_for_each([sandbox_id], Authority.inspect if from_log else look_up, None, **options)


@click.command("list", cls=Command)
@combine(scope, selector_option)
@click.option("--phase", type=click.Choice([phase.value for phase in Phase]), help="Only these.")
@click.option("--all", "everything", is_flag=True, help="Include recently deleted ids.")
def list_sandboxes(
    workspace: str | None, timeout: float, selector: str | None, phase: str | None, everything: bool
) -> None:
    """List a workspace's sandboxes. AGE is how long each has been in its phase."""
    config = load_config()

    async def fetch() -> list[SandboxStatus]:
        async with Authority.connect(config, timeout=timeout) as authority:
            return await listed(authority, config, workspace, selector)

    hidden = None if everything or phase else Phase.DELETED
    statuses = [s for s in run_async(fetch()) if s.phase != hidden and phase in (None, s.phase)]
    print_statuses([status.model_dump(mode="json") for status in statuses], as_list=True)


@click.command(cls=Command)
@combine(id_argument, scope)
@click.option("--at", metavar="TIME|SEQ", help="As it was then. This reads the whole log.")
@click.option("--archive", "archives", type=FILE, multiple=True, help="For --at: what was trimmed.")
def policy(
    sandbox_id: str,
    workspace: str | None,
    timeout: float,
    at: str | None,
    archives: tuple[Path, ...],
) -> None:
    """Print a sandbox's policy document."""
    config = load_config()

    async def fetch() -> bytes | None:
        async with Authority.connect(config, timeout=timeout) as authority:
            return await authority.policy(sandbox_id, workspace=workspace)

    if at is not None:
        document = _policy_at(workspace, sandbox_id, at, archives)
    elif archives:
        raise click.UsageError("--archive needs --at.")
    else:
        document = run_async(fetch())
    if document is None:
        raise CoordinatorError(f"the sandbox {'had no policy then' if at else 'has no policy'}")
    if output.wants_json():
        output.print_json({"id": sandbox_id, "policy": document.decode(errors="replace")})
    else:
        output.print_users_text(document)


def _policy_at(
    workspace: str | None, name: str, at: str, archives: tuple[Path, ...]
) -> bytes | None:
    from coordinator.cli.audit.sources import LogOptions, read  # slow to import
    from coordinator.ops.audit import times
    from coordinator.ops.audit.entries import Filter

    origin, point = (
        LogOptions(archives, True, None),
        times.parse(at, SystemClock().wall_ms(), False),
    )
    key = origin.sandbox_key(workspace, name)
    state = origin.run(lambda source: read(source, None, point, Filter(*key))).state
    if (row := state.find(key)) is None:
        raise Refused(
            Reason.UNKNOWN_SANDBOX, f"workspace {key.workspace} had no such sandbox at {point}"
        )
    return state.policy_of(row)


@click.command(cls=Command)
@scope
@click.option("--after", type=click.IntRange(0), default=0, help="The last version that was seen.")
def watch(workspace: str | None, timeout: float, after: int) -> None:
    """Print each sandbox's status, and then every change, until Ctrl-C.

    It verifies the log against root_key, and needs no private key. --json prints one status a line.
    """
    from coordinator import Subscriber  # slow to import

    config, as_json = load_config(), output.wants_json()

    async def follow() -> None:
        with suppress(asyncio.CancelledError):  # which is how Ctrl-C ends it
            async with Subscriber.connect(config, timeout=timeout) as subscriber:
                async for status in subscriber.watch(after=after, workspace=workspace):
                    row = status.model_dump(mode="json")
                    shown = (f"{name}={row[name]}" for name in _WATCHED if row[name] is not None)
                    click.echo(json.dumps(row) if as_json else printable(" ".join(shown)))

    run_async(follow())
