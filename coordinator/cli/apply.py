"""`coordinator apply`."""

from pathlib import Path

import click

from coordinator.cli import frame, output
from coordinator.model.codec import printable

_SIGNS = {"add": "+", "change": "~", "remove": "-", "keep": "?"}


@click.command(cls=frame.Command)
@click.option("-f", "--file", required=True, type=click.Path(path_type=Path), help="The YAML file.")
@click.option("--dry-run", is_flag=True, help="Show the difference, and change nothing.")
@click.option("--prune", is_flag=True, help="Revoke and delete, for good, what the file omits.")
@frame.timeout_option
def apply(file: Path, dry_run: bool, prune: bool, timeout: float) -> None:
    """Declare authorities, keys, pools, workspaces and quotas.

    All of the file applies, or none of it. `init` and `local up` write a cell.yaml to start from.
    """
    changes = frame.as_operator(lambda op: op.apply(file, dry_run=dry_run, prune=prune), timeout)
    made = [change for change in changes if change.action != "keep"]
    kept = [change for change in changes if change.action == "keep"]
    if output.wants_json():
        lists = {"changes": made, "kept": kept}
        dumped = {name: [change.model_dump() for change in some] for name, some in lists.items()}
        output.print_json({"ok": True, "dry_run": dry_run, **dumped})
        return
    for change in changes:
        detail = f" ({change.detail})" if change.detail else ""
        click.echo(printable(f"{_SIGNS[change.action]} {change.kind} {change.name}{detail}"))
    count = f"{len(made)} change{'' if len(made) == 1 else 's'}"
    click.echo(f"{count} {'to apply' if dry_run else 'applied'}." if made else "No changes.")
    if kept:
        click.echo(f"{len(kept)} marked ? are not in the file; --prune would remove them for good.")
