"""`coordinator pool`, `coordinator authority` and `coordinator workspace`."""

import click

from coordinator import Operator, Reason, Refused
from coordinator.cli import frame, output
from coordinator.cli.migrate import migrate, rollback

one_id = click.argument("name", metavar="ID")


@click.group(cls=frame.Group)
def pool() -> None:
    """See each pool's load and health."""


@pool.command("list")
@frame.timeout_option
def list_pools(timeout: float) -> None:
    """List the pools. SPARE is the room left after the failure budget."""
    columns = [
        "name",
        "placement",
        "health",
        "replicas",
        "capacity",
        "sessions",
        "pending",
        "spare",
    ]
    output.print_rows(columns, frame.as_operator(Operator.describe, timeout).pools)


@click.group(cls=frame.Group)
def authority() -> None:
    """Revoke a gateway or broker."""


@authority.command()
@one_id
@frame.unseen_option
@frame.timeout_option
def revoke(name: str, unseen: bool, timeout: float) -> None:
    """Revoke an authority's keys and stop its sandboxes, for good."""

    async def revoke_it(operator: Operator) -> None:
        if not unseen:
            cell = await operator.describe()
            holders = {key.holder for key in cell.keys if key.role == "authority"}
            if name not in holders | {workspace.authority for workspace in cell.workspaces}:
                detail = f"no such authority has a key or a workspace; {frame.UNSEEN_HINT}"
                raise Refused(Reason.UNKNOWN_NAME, detail)
        await operator.revoke_authority(name)

    frame.as_operator(revoke_it, timeout)
    output.done(f"Authority {name} is revoked.", id=name)


@click.group(cls=frame.Group)
def workspace() -> None:
    """List, migrate and delete workspaces."""


@workspace.command("list")
@frame.timeout_option
def list_workspaces(timeout: float) -> None:
    """List the workspaces, with their use of their quotas."""
    columns = ["id", "state", "authority", "pool", "canary_pool", "canary_percent"]
    workspaces = frame.as_operator(Operator.describe, timeout).workspaces
    output.print_rows([*columns, "sandboxes", "sessions"], workspaces)


workspace.add_command(migrate)
workspace.add_command(rollback)


@workspace.command()
@one_id
@frame.unseen_option
@frame.timeout_option
def delete(name: str, unseen: bool, timeout: float) -> None:
    """Delete a workspace and its sandboxes, for good."""

    async def delete_it(operator: Operator) -> None:
        if not unseen and name not in [
            known.id for known in (await operator.describe()).workspaces
        ]:
            raise Refused(Reason.UNKNOWN_NAME, f"no such workspace; {frame.UNSEEN_HINT}")
        await operator.delete_workspace(name)

    frame.as_operator(delete_it, timeout)
    output.done(f"Workspace {name} is deleted.", id=name)
