"""`coordinator ca`."""

from datetime import UTC, datetime, timedelta
from pathlib import Path

import click

from coordinator.cli import output
from coordinator.cli.base import DIRECTORY, Group, Seconds
from coordinator.proxy.credentials import roots
from coordinator.proxy.credentials.roots import Roots

folder_argument = click.argument("folder", metavar="DIR", type=DIRECTORY)


@click.group(cls=Group)
def ca() -> None:
    """Make and rotate the root that agents trust for intercepted TLS."""


@ca.command()
@folder_argument
def init(folder: Path) -> None:
    """Make the first root. Give DIR/bundle.pem to agents, and DIR to the credential service."""
    _show(folder, roots.create(folder))


@ca.command()
@folder_argument
@click.option(
    "--overlap",
    type=Seconds(0, 366 * 86_400),
    default=86_400,
    help="Until the new root signs. Every agent must have the new bundle by then.",
)
def rotate(folder: Path, overlap: float) -> None:
    """Add a root to the bundle. The old one goes on signing through the overlap."""
    _show(folder, roots.rotate(folder, timedelta(seconds=overlap)))


@ca.command()
@folder_argument
@click.option("--now", is_flag=True, help="Do not wait for their intermediates to expire.")
def retire(folder: Path, now: bool) -> None:
    """Drop the roots that stopped signing over an hour ago."""
    _show(folder, roots.retire(folder, now))


def _show(folder: Path, stored: Roots) -> None:
    signing = stored.signing(datetime.now(UTC))
    rows = [
        {"signs_from": root.signs_from.isoformat(timespec="seconds"), "signing": root == signing}
        for root in stored.roots
    ]
    if output.wants_json():
        output.print_json({"ok": True, "bundle": str(folder / "bundle.pem"), "roots": rows})
    else:
        output.print_table(["signs_from", "signing"], rows)
        output.note(f"Agents should trust {folder / 'bundle.pem'}.")
