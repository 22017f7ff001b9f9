"""`audit events`, and the filters that other commands share."""

import asyncio
import shutil
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import click

from coordinator.cli import output, params
from coordinator.cli.audit.sources import LogOptions, read
from coordinator.cli.base import Command, combine
from coordinator.errors import InvalidInput
from coordinator.ops.audit import export as formats
from coordinator.ops.audit.entries import KINDS, AuditEntry, EntryListener, Filter
from coordinator.ops.audit.sentences import sentence
from coordinator.ops.audit.source import LogSource
from coordinator.ops.audit.times import LogPoint, format_time
from coordinator.protocol.codec import printable

period = combine(
    click.option("--since", type=params.TimeOrBatch(), metavar="TIME|SEQ", help="From then on."),
    click.option(
        "--until", type=params.TimeOrBatch(), metavar="TIME|SEQ", help="Up to and including then."
    ),
)
filters = combine(
    click.option("--workspace", help="Only its own, with nothing of another's."),
    click.option("--sandbox", help="Only this one's."),
    click.option("--pool", help="Only its replicas' and sandboxes'."),
    click.option("--replica", help="An id, its first six digits or more, or a name."),
    click.option(
        "--kind",
        "kinds",
        type=click.Choice(["all", *KINDS]),
        metavar="KIND",
        multiple=True,
        help="May be repeated.  [default: all but renewals and applied directives]",
    ),
    period,
)


def pop_filter(options: dict[str, Any]) -> Filter:
    """Remove the filter options from `options`, and return them as a filter."""
    names = {key: options.pop(key) for key in ("workspace", "sandbox", "pool", "replica", "since")}
    kinds = KINDS if "all" in (given := options.pop("kinds")) else given or Filter.kinds
    return Filter(**names, kinds=frozenset(kinds), one_tenant=names["workspace"] is not None)


def emit_entries(
    origin: LogOptions,
    wanted: Filter,
    until: LogPoint | None,
    follow: bool,
    writer_for: Callable[[str], Callable[[AuditEntry], object]],
    with_bar: bool,
) -> None:
    async def work(source: LogSource) -> None:
        entries = EntryListener(wanted, writer_for(source.cell))
        scan = await read(source, entries, until, wanted, with_bar, follow)
        if follow:
            with suppress(asyncio.CancelledError):  # which is how Ctrl-C ends it
                await source.follow(scan, sys.stdout.flush)

    if follow and until is not None:
        raise InvalidInput("--follow has no end, so it takes no --until")
    origin._replace(live=origin.live or follow).run(work)


def print_entries(
    origin: LogOptions,
    wanted: Filter,
    until: LogPoint | None,
    follow: bool,
    keep: Callable[[AuditEntry], bool] = lambda _: True,
) -> None:
    """Print the matching entries. A JSON list is printed only once it is complete."""
    count, as_json = 0, output.wants_json()
    with tempfile.TemporaryFile("w+", encoding="utf-8") as spool:

        def show(entry: AuditEntry) -> None:
            nonlocal count
            if not keep(entry):
                return
            count += 1
            if as_json and not follow:
                spool.write(f"{',' if count > 1 else ''}{formats.compact(entry.document())}")
            elif as_json:
                print(formats.compact(entry.document()))
            else:
                named = entry.sandbox and not wanted.sandbox
                about = printable(f"{entry.workspace}/{entry.sandbox} ") if named else ""
                print(f"{format_time(entry.time_ms)}  {about}{sentence(entry)}")
                for line in (entry.detail or {}).get("diff", ()):
                    print(f"    {printable(line)}")

        with_bar = as_json or not sys.stdout.isatty()
        emit_entries(origin, wanted, until, follow, lambda _: show, with_bar)
        if as_json and not follow:
            spool.seek(0)
            print("[", end="")
            shutil.copyfileobj(spool, sys.stdout)
            print("]")


@click.command(cls=Command)
@params.log_options
@filters
@click.option("-f", "--follow", is_flag=True, help="Go on until Ctrl-C. --json then prints lines.")
def events(until: LogPoint | None, follow: bool, **options: Any) -> None:
    """List what happened, the oldest first."""
    wanted = pop_filter(options)
    print_entries(LogOptions(**options), wanted, until, follow)
