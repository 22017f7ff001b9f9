"""`coordinator recover`."""

from pathlib import Path

import click

from coordinator.cli import output
from coordinator.cli.base import Command, Seconds
from coordinator.cli.execution import load_config, run_async
from coordinator.errors import Refused
from coordinator.ops.recovery.procedure import RecoveryPlan, RecoveryProcedure
from coordinator.protocol.enums import Reason
from coordinator.sdk.cellfile import CellFile
from coordinator.transport.connection import connect


@click.command(cls=Command)
@click.option("--yes", is_flag=True, help="Do it. Without this, only show what it would do.")
@click.option(
    "-f",
    "--file",
    type=click.Path(path_type=Path),
    help="A cell.yaml to declare again. Needed if nothing survives of the cell.",
)
@click.option("--force", is_flag=True, help="Even if no damage is found, or a removal is refused.")
@click.option(
    "--wait",
    type=Seconds(0, 86_400),
    default=0,
    help="At least this long, if leases were longer than is known.",
)
@click.option(
    "--incarnation",
    type=click.IntRange(min=1),
    help="If every trace of an earlier recovery is lost too, a number above that one's.",
)
def recover(
    yes: bool, file: Path | None, force: bool, wait: float, incarnation: int | None
) -> None:
    """Start a halted cell again, when its log cannot be restored whole.

    It needs keys.root. Every generation stops for good, every replica must join again, and epochs
    go on from a higher incarnation. Workers carry on by themselves.
    """
    config = load_config()
    root, declared = config.key("root"), CellFile(file) if file else None
    cell_key = config.key("cell").public if config.keys.cell else None

    async def work() -> RecoveryPlan:
        async with connect(config) as connection:
            procedure = RecoveryProcedure(connection, root, config.timing, cell_key, declared)
            plan = await procedure.plan(incarnation)
            if plan.damage is None and not force:
                detail = f"nothing shows that cell {config.cell} has lost records; see --force"
                raise Refused("log_is_whole", detail)
            if plan.removals_refused and not force:
                detail = "the log lost the revocation of a key that the cell would depend on"
                raise Refused(Reason.KEY_IN_USE, f"{detail}; give it the successor, or see --force")
            plan = plan._replace(wait_s=max(plan.wait_s, wait))
            if not yes:
                return plan
            output.note(f"Sealing the log, then waiting {plan.wait_s:g} s for leases to run out.")
            return await procedure.carry_out(plan)

    result = run_async(work())
    if output.wants_json():
        output.print_json({"ok": True, "done": yes, **result._asdict()})
        return
    rows = [{"what": name.replace("_", " "), "value": x} for name, x in result._asdict().items()]
    output.print_table(["what", "value"], rows)
    if yes:
        click.echo("\nRevise and restart each sandbox that should run, with a new generation.")
    else:
        click.echo("\nNothing was changed. Restore the whole log if you can; otherwise add --yes.")
