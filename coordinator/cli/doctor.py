"""`coordinator doctor`."""

from collections import Counter

import click

from coordinator.cli import output
from coordinator.cli.base import Command
from coordinator.cli.execution import load_config, run_async, timeout_option
from coordinator.ops.doctor import examine
from coordinator.protocol.codec import printable

_COLOURS = {"ok": "green", "warn": "yellow", "fail": "red", "unknown": "red"}


@click.command(cls=Command)
@timeout_option
def doctor(timeout: float) -> int:
    """Check a deployment, and say how to fix it. It changes nothing.

    It exits 1 if a check fails or cannot be made, and 0 if there are only warnings.
    """
    findings = run_async(examine(load_config(), timeout))
    counts = Counter[str](finding.status for finding in findings)
    ok = not (counts["fail"] or counts["unknown"])
    if output.wants_json():
        output.print_json({"ok": ok, "checks": [finding._asdict() for finding in findings]})
        return 0 if ok else 1
    width = max(len(finding.check) for finding in findings)
    for check, status, message, remedy in findings:
        verdict = click.style(f"{status:<7}", fg=_COLOURS[status], bold=True)
        click.echo(f"{verdict} {check:<{width}}  {printable(message)}")
        if remedy:
            click.echo(f"{'':<{width + 10}}To fix it: {printable(remedy)}")
    click.echo("\n" + ", ".join(f"{counts[each]} {each}" for each in _COLOURS if counts[each]))
    return 0 if ok else 1
