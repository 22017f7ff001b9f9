"""`coordinator upgrade`."""

import asyncio
import time

import click

from coordinator import Config, CoordinatorError, Operator, Unavailable
from coordinator.cli import output
from coordinator.cli.base import Group, Seconds
from coordinator.cli.execution import load_config, require_cells, run_async, timeout_option
from coordinator.ops import upgrade as upgrades
from coordinator.ops.upgrade import UpgradeReport
from coordinator.protocol.codec import printable
from coordinator.protocol.replies import RunningSoftware

POLL_S = 0.25

cell_option = click.option("--cell", help="Each has its own level.  [default: the configuration's]")


@click.group(cls=Group)
def upgrade() -> None:
    """See a cell's format level, and raise it once every process is upgraded."""


@upgrade.command()
@cell_option
@timeout_option
def status(cell: str | None, timeout: float) -> None:
    """Show the cell's level, the latest one, and the releases that are known to run."""
    config = _config_of(cell)
    report = run_async(_report(config, timeout, wait_s=0))
    if output.wants_json():
        known = report.status.model_dump(mode="json")
        output.print_json({"cell": config.cell, **known, "cannot_see": report.cannot_see})
        return
    level, latest = report.status.level, report.status.latest
    click.echo(f"Cell {config.cell} is at level {level}. The latest is {latest}.\n")
    rows = [{**dict(each), "names": " ".join(each.names) or None} for each in report.status.running]
    output.print_table(["role", "release", "count", "names", "problem"], rows)
    if level < latest:
        click.echo(f"\n{_cannot_see(report)}")


@upgrade.command()
@cell_option
@click.option("--yes", is_flag=True, help="Do not ask for confirmation.")
@click.option("--force", is_flag=True, help="Go on though a worker or replica is not ready.")
@click.option(
    "--wait", type=Seconds(0, 3600), default=20.0, help="How long they may take to become ready."
)
@timeout_option
def finalize(cell: str | None, yes: bool, force: bool, wait: float, timeout: float) -> None:
    """Raise the cell to the latest level. This cannot be undone.

    Until then releases can be mixed and rolled back. Afterwards every process of an older release
    stops working with this cell. It is safe to repeat.
    """
    config = _config_of(cell)
    report = run_async(_report(config, timeout, wait_s=0 if force else wait))
    level, latest = report.status.level, report.status.latest
    if level < latest:
        if blockers := [each for each in report.blockers if not force or each.role == "leader"]:
            problems = "; ".join(map(_describe, blockers))
            raise CoordinatorError(f"nothing was changed, as these are not ready: {problems}")
        for each in report.status.running:
            if each.problem:
                output.note(f"Warning: this will stop working: {_describe(each)}.")
        output.note(_cannot_see(report))
        if not yes:
            output.confirm(f"This would raise cell {config.cell} to level {latest}, for good")
        level = run_async(_raise_level(config, timeout))
    try:
        run_async(upgrades.empty_shared_topics(config.kafka))
    except Unavailable as error:
        remedy = "run it again as the `operator` role, or wait an hour for them to expire"
        output.note(f"Warning: earlier replies and notices are still readable ({error}); {remedy}.")
    if others := [name for name in config.cells if name != config.cell]:
        output.note(f"Finalize each other cell too, with --cell: {', '.join(others)}.")
    output.done(f"Cell {config.cell} is at level {level}.", cell=config.cell, level=level)


def _config_of(cell: str | None) -> Config:
    config = load_config()
    require_cells(config, [cell or config.cell])
    return config.model_copy(update={"cell": cell or config.cell})


async def _report(config: Config, timeout: float, wait_s: float) -> UpgradeReport:
    """Return a report with no blocker, or else the last one within `wait_s`."""
    give_up = time.monotonic() + wait_s
    async with Operator.connect(config, timeout=timeout) as operator:
        while True:
            report = await upgrades.report(operator, config.kafka)
            pending = report.blockers and report.status.level < report.status.latest
            if not pending or time.monotonic() >= give_up:
                return report
            await asyncio.sleep(POLL_S)


async def _raise_level(config: Config, timeout: float) -> int:
    async with Operator.connect(config, timeout=timeout) as operator:
        return (await operator.finalize_upgrade()).level


def _describe(each: RunningSoftware) -> str:
    release = f" of release {each.release}" if each.release else ""
    names = f" ({', '.join(each.names)})" if each.names else ""
    return printable(f"{each.role}{release}{names}, which {each.problem}")


def _cannot_see(report: UpgradeReport) -> str:
    lines = ["Check these yourself, as the cell cannot see their releases:"]
    return "\n  - ".join([*lines, *report.cannot_see])
