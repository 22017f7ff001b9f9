"""`coordinator plan`."""

import re
from fractions import Fraction
from math import ceil, floor

import click

from coordinator.cli import output
from coordinator.cli.base import Command

_COUNT = click.IntRange(0, 10**9)


def _parse_share(_context: object, _option: object, text: str) -> Fraction:
    typed = re.fullmatch(r"([0-9]{0,3}\.?[0-9]{1,9}) ?(%?)", text)
    if typed is None or (share := Fraction(typed[1]) / (100 if typed[2] else 1)) > 1:
        raise click.BadParameter("give a share such as 0.25 or 25%.")
    return share


def fits(slots: int, fixed: int, supervisors_each: Fraction, suspended: Fraction) -> int:
    """Return how many sandboxes fit. A suspended one has no pod, but keeps its supervisors."""
    running = 1 - suspended
    count = max(floor((slots - fixed) / (running + supervisors_each)), 0)
    while count and ceil(count * running) + ceil(count * supervisors_each) + fixed > slots:
        count -= 1
    return count


@click.command(cls=Command)
@click.option("--nodes", type=_COUNT, required=True, help="How many nodes there are.")
@click.option("--max-pods", type=_COUNT, default=110, help="The pod limit of each node.")
@click.option("--reserved", type=_COUNT, default=10, help="System pods on each node.")
@click.option("--replicas", type=click.IntRange(1, 10**9), default=10, help="Shared supervisors.")
@click.option(
    "--suspended",
    callback=_parse_share,
    metavar="SHARE",
    default="0",
    help="The share that is suspended.",
)
@click.option(
    "--rollback-headroom",
    callback=_parse_share,
    metavar="SHARE",
    default="0",
    help="The share of shared sandboxes for which a dedicated supervisor's slot is kept free.",
)
def plan(
    nodes: int,
    max_pods: int,
    reserved: int,
    replicas: int,
    suspended: Fraction,
    rollback_headroom: Fraction,
) -> None:
    """Compare how many sandboxes fit with dedicated and with shared supervisors.

    It counts pod slots alone, not CPU or memory, and needs no configuration.
    """
    if reserved > max_pods:
        raise click.UsageError("--reserved cannot be more than --max-pods.")
    if suspended == 1:
        raise click.UsageError("--suspended must be below 100%.")
    slots = nodes * (max_pods - reserved)
    budgets = {
        "dedicated": ("2N", fits(slots, 0, Fraction(1), suspended)),
        "standby": ("3N", fits(slots, 0, Fraction(2), suspended)),
        "shared": ("N + R", fits(slots, replicas, rollback_headroom, suspended)),
    }
    if output.wants_json():
        output.print_json({"slots": slots, **{name: most for name, (_, most) in budgets.items()}})
        return
    click.echo(f"{slots} pod slots are free.\n")
    rows = [{"supervisors": k, "pods": pods, "sandboxes": n} for k, (pods, n) in budgets.items()]
    output.print_table(["supervisors", "pods", "sandboxes"], rows)
