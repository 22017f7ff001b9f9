"""`coordinator apply`."""

from collections.abc import Callable
from pathlib import Path

import click

from coordinator import Change, Operator
from coordinator.cli import output
from coordinator.cli.base import Command, attribution_options
from coordinator.cli.execution import as_operator, timeout_option
from coordinator.errors import NotConfirmed
from coordinator.protocol.codec import printable
from coordinator.sdk.cellfile import CellFile

_SIGNS = {"add": "+", "change": "~", "remove": "-", "keep": "?"}


@click.command(cls=Command)
@click.option("-f", "--file", required=True, type=click.Path(path_type=Path), help="The YAML file.")
@click.option("--dry-run", is_flag=True, help="Show the difference, and change nothing.")
@click.option("--prune", is_flag=True, help="Revoke and delete, for good, what the file omits.")
@click.option("--yes", is_flag=True, help="Prune without asking for confirmation.")
@attribution_options
@timeout_option
def apply(file: Path, dry_run: bool, prune: bool, yes: bool, timeout: float) -> None:
    """Declare authorities, keys, pools, workspaces and quotas.

    All of the file applies, or none of it. `init` and `local up` write a cell.yaml to start from.
    """
    declared = CellFile(file)  # read once, so that what was confirmed is what is applied

    def send(*, dry_run: bool, prune: bool) -> list[Change]:
        return as_operator(
            lambda operator: operator.apply(declared, dry_run=dry_run, prune=prune), timeout
        )

    planned = send(dry_run=True, prune=prune) if dry_run or prune else []
    ended = _sandboxes_ended_by(planned, timeout)
    if prune and not (dry_run or yes):
        # Only removals need confirming. If there are none now, turn pruning off, so that nothing
        # added meanwhile is removed unconfirmed.
        prune = planned != send(dry_run=True, prune=False)
        if prune:
            _confirm(planned, ended)
            if send(dry_run=True, prune=True) != planned:
                raise NotConfirmed("the cell changed meanwhile, so nothing was applied; try again")
    changes = planned if dry_run else send(dry_run=False, prune=prune)
    _report(changes, ended, dry_run)


def _sandboxes_ended_by(changes: list[Change], timeout: float) -> int:
    deleted = {c.name for c in changes if (c.action, c.kind) == ("remove", "workspace")}
    workspaces = as_operator(Operator.describe, timeout).workspaces if deleted else ()
    return sum(workspace.sandboxes for workspace in workspaces if workspace.id in deleted)


def _confirm(changes: list[Change], ended: int) -> None:
    _print_changes(changes, output.note)
    effect = f"make {_count_changes(changes)} and end {_count_sandboxes(ended)}"
    output.confirm(f"--prune would {effect}, for good")


def _report(changes: list[Change], ended: int, dry_run: bool) -> None:
    made = [change for change in changes if change.action != "keep"]
    kept = [change for change in changes if change.action == "keep"]
    if output.wants_json():
        lists = {"changes": made, "kept": kept}
        dumped = {name: [change.model_dump() for change in some] for name, some in lists.items()}
        output.print_json({"ok": True, "dry_run": dry_run, **dumped, "sandboxes_ended": ended})
        return
    _print_changes(changes, click.echo)
    verb = "to apply" if dry_run else "applied"
    summary = f"{_count_changes(made)} {verb}" if made else "No changes"
    click.echo(f"{summary}, ending {_count_sandboxes(ended)}." if ended else f"{summary}.")
    if kept:
        click.echo(f"{len(kept)} marked ? are not in the file; --prune would remove them for good.")


def _print_changes(changes: list[Change], show: Callable[[str], object]) -> None:
    for change in changes:
        detail = f" ({change.detail})" if change.detail else ""
        show(printable(f"{_SIGNS[change.action]} {change.kind} {change.name}{detail}"))


def _count_changes(changes: list[Change]) -> str:
    return f"{len(changes)} change{'' if len(changes) == 1 else 's'}"


def _count_sandboxes(count: int) -> str:
    return f"{count} sandbox{'' if count == 1 else 'es'}"
