"""`audit replay`, `history`, `who` and `timeline`."""

from pathlib import Path
from typing import Any

import click

from coordinator.cli import output, params
from coordinator.cli.audit import events
from coordinator.cli.audit.sources import LogOptions, read
from coordinator.cli.base import Command
from coordinator.cli.per_sandbox import COLUMNS
from coordinator.cli.replica import COLUMNS as REPLICA_COLUMNS
from coordinator.engine.rules.status import replica_status, sandbox_status
from coordinator.errors import Refused
from coordinator.files import write_durably
from coordinator.ops.audit.entries import RECOVERED, AuditEntry, Filter
from coordinator.ops.audit.ownership import OwnerTracker
from coordinator.ops.audit.timeline import TimelineListener
from coordinator.ops.audit.times import LogPoint, format_time
from coordinator.ops.timeline import render
from coordinator.protocol.codec import printable
from coordinator.protocol.enums import Reason


@click.command(cls=Command)
@params.log_options
@click.option("--until", type=params.TimeOrBatch(), metavar="TIME|SEQ", help="[default: the end]")
@click.option("--workspace", help="Only its sandboxes.")
def replay(until: LogPoint | None, workspace: str | None, **origin: Any) -> None:
    """Show every sandbox and replica as they were at some point."""
    scan = LogOptions(**origin).run(lambda source: read(source, None, until, Filter(workspace)))
    state, seq = scan.state, scan.chain.end.seq
    keys = sorted(key for key in state.sandboxes if workspace in (None, key.workspace))
    sandboxes = (sandbox_status(state.sandboxes[key]).model_dump(mode="json") for key in keys)
    replicas = [
        replica_status(row, len(state.held[name])).model_dump(mode="json")
        for name, row in state.replicas.items()
        if (state.held[name] or not row.ended)
        and (workspace is None or name in state.holders[workspace])
    ]
    time = format_time(state.time.wall_ms) if seq else None
    if output.wants_json():
        about = {"seq": seq, "time": time, "events": scan.counts["events"], "replicas": replicas}
        output.print_json_with_list(about, "sandboxes", sandboxes)
        return
    click.echo(f"As of batch {seq}, decided at {time}:\n" if seq else "Before the first batch:\n")
    output.print_table(COLUMNS, sandboxes)
    click.echo()
    output.print_table(REPLICA_COLUMNS, replicas)


@click.command(cls=Command)
@click.argument("sandbox")
@click.option("--diff", is_flag=True, help="Show what each revision changed, in its policy too.")
@params.workspace_option
@params.log_options
def history(sandbox: str, diff: bool, workspace: str | None, **origin: Any) -> None:
    """List one sandbox's changes, each with its reason and who asked, and what was refused."""
    key = LogOptions(**origin).sandbox_key(workspace, sandbox)
    wanted, mentioned = Filter(*key, with_diffs=diff), False

    def after_first_mention(entry: AuditEntry) -> bool:
        nonlocal mentioned
        mentioned = mentioned or (entry.kind != RECOVERED and entry.sandbox is not None)
        return mentioned

    events.print_entries(LogOptions(**origin), wanted, None, False, after_first_mention)


@click.command(cls=Command)
@click.argument("sandbox")
@click.option("--at", type=params.TimeOrBatch(), metavar="TIME|SEQ", help="[default: the end]")
@params.workspace_option
@params.log_options
def who(sandbox: str, at: LogPoint | None, workspace: str | None, **origin: Any) -> None:
    """Say who owned a sandbox at some moment, and on what terms."""
    key = LogOptions(**origin).sandbox_key(workspace, sandbox)
    ownership = OwnerTracker(key)
    scan = LogOptions(**origin).run(lambda source: read(source, ownership, at, Filter(*key)))
    found = ownership.describe(scan.state, scan.chain.end.seq, at and at.ms)
    if found is None:
        when = f" at {at}" if at else ""
        detail = f"workspace {key.workspace} had no such sandbox{when}"
        raise Refused(Reason.UNKNOWN_SANDBOX, detail)
    if output.wants_json():
        return output.print_json(found)
    owner = "{owner} ({owner_id})".format_map(found) if found["owner"] else "no owner"
    why = f" ({found['reason']})" if found["reason"] else ""
    terms = "epoch {epoch}, generation {generation}, policy revision {policy_revision}"
    click.echo(printable(f"At {found['at']}, {sandbox} was {found['phase']}{why} with {owner}."))
    click.echo(f"It was at {terms.format_map(found)}, as of batch {found['seq']}.")
    if found["note"]:
        lead = "That moment lies inside a handover" if found["handover"] else "Note"
        click.echo(printable(f"{lead}: {found['note']}."))
    return None


@click.command(cls=Command)
@params.log_options
@click.option(
    "--out", type=params.out_file, default="timeline.html", help="Where to write the page."
)
@click.option("--workspace", help="Only its sandboxes.")
@click.option("--pool", help="Only its sandboxes.")
@click.option("--sandbox", help="Only this one.")
@events.period
def timeline(out: Path, until: LogPoint | None, **options: Any) -> None:
    """Draw ownership over time, as one HTML page with no external files."""
    params.require_suffix(out, (".html", ".htm"), "HTML; use .html")
    wanted = Filter(**{key: options.pop(key) for key in ("workspace", "sandbox", "pool", "since")})
    listener = TimelineListener(wanted)
    LogOptions(**options).run(lambda source: read(source, listener, until, wanted))
    drawn = listener.timeline(until and until.ms)
    write_durably(out, render(drawn).encode())
    output.done(f"{out} shows {drawn.summary}", out=str(out), bars=len(drawn.bars))
