"""`coordinator pool`, `coordinator authority` and `coordinator workspace`."""

import click

from coordinator import Operator, Reason, Refused
from coordinator.cli import output
from coordinator.cli.base import UNSEEN_HINT, Group, attribution_options, combine, unseen_option
from coordinator.cli.execution import as_operator, config_for_workspace, timeout_option
from coordinator.cli.migrate import migrate, rollback

removal_options = combine(
    click.argument("name", metavar="ID"), unseen_option, attribution_options, timeout_option
)


@click.group(cls=Group)
def pool() -> None:
    """See each pool's load and health."""


@pool.command("list")
@timeout_option
def list_pools(timeout: float) -> None:
    """List the pools. SPARE is the room left after the failure budget."""
    columns = ["name", "placement", "health", "replicas", "capacity", "sessions", "pending"]
    output.print_rows([*columns, "spare"], as_operator(Operator.describe, timeout).pools)


@click.group(cls=Group)
def authority() -> None:
    """Revoke a gateway or broker."""


@authority.command()
@removal_options
def revoke(name: str, unseen: bool, timeout: float) -> None:
    """Revoke an authority's keys and stop its sandboxes, for good."""

    async def send(operator: Operator) -> None:
        if not unseen:
            cell = await operator.describe()
            holders = {key.holder for key in cell.keys if key.role == "authority"}
            if name not in holders | {workspace.authority for workspace in cell.workspaces}:
                detail = f"no such authority has a key or a workspace; {UNSEEN_HINT}"
                raise Refused(Reason.UNKNOWN_NAME, detail)
        await operator.revoke_authority(name)

    as_operator(send, timeout)
    output.done(f"Authority {name} is revoked.", id=name)


@click.group(cls=Group)
def workspace() -> None:
    """List, migrate and delete workspaces."""


@workspace.command("list")
@timeout_option
def list_workspaces(timeout: float) -> None:
    """List the workspaces, with their use of their quotas."""
    columns = ["id", "state", "authority", "pool", "canary_pool", "canary_percent"]
    workspaces = as_operator(Operator.describe, timeout).workspaces
    output.print_rows([*columns, "sandboxes", "sessions"], workspaces)


workspace.add_command(migrate)
workspace.add_command(rollback)


@workspace.command()
@removal_options
def delete(name: str, unseen: bool, timeout: float) -> None:
    """Delete a workspace and its sandboxes, for good."""

    async def send(operator: Operator) -> None:
        if not unseen and all(name != w.id for w in (await operator.describe()).workspaces):
            raise Refused(Reason.UNKNOWN_NAME, f"no such workspace; {UNSEEN_HINT}")
        await operator.delete_workspace(name)

    as_operator(send, timeout, None if unseen else config_for_workspace(name, timeout))
    output.done(f"Workspace {name} is deleted.", id=name)
