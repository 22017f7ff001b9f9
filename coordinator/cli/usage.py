"""`coordinator usage`."""

import asyncio
import logging
import sys
from contextlib import AsyncExitStack
from datetime import UTC
from pathlib import Path

import click

from coordinator.cli import output, params
from coordinator.cli.audit.sources import cell_logs, kafka_of, progress_bar, require_known
from coordinator.cli.base import Group
from coordinator.cli.execution import load_config, require_cells, run_async, stop_signal
from coordinator.clock import SystemClock
from coordinator.ops.audit import export
from coordinator.ops.audit.entries import Filter
from coordinator.ops.audit.source import LogSource
from coordinator.ops.audit.times import format_time
from coordinator.ops.usage import reader, rows
from coordinator.ops.usage.reader import Usage, Wanted

WINDOWS_BY_DEFAULT = {"hour": 24, "day": 30}
SHOWN = ("start", "workspace", *rows.DURATIONS[:3], *rows.COUNTS, "complete")


@click.group(cls=Group, invoke_without_command=True, no_args_is_help=False)
@click.option("--from", "from_ms", type=params.Time(UTC), help="[default: 24 hours or 30 days ago]")
@click.option(
    "--to", "to_ms", type=params.Time(UTC), help="Up to, and not including.  [default: now]"
)
@click.option("--by", type=click.Choice(list(rows.WINDOW_MS)), default="hour", help="The window.")
@click.option("--workspace", help="Only this one.  [default: all]")
@click.option("--cell", "cells", multiple=True, help="Only these.  [default: all under [cells]]")
@click.option("--format", "form", type=click.Choice(["table", "csv", "json"]), default="table")
@click.option("--from-log", is_flag=True, help="Replay the log, and do not use the stored rows.")
@params.archives_option(help="With --from-log: what was trimmed. May be repeated.")
def usage(
    from_ms: int | None,
    to_ms: int | None,
    by: str,
    workspace: str | None,
    cells: tuple[str, ...],
    form: str,
    from_log: bool,
    archives: tuple[Path, ...],
) -> None:
    """Show each workspace's active and suspended time, wakes and takeovers.

    There is a row for each workspace and window that had any usage. Windows are whole hours or days
    in UTC, and so is a TIME that names no zone, such as 2026-03-01.
    """
    if click.get_current_context().invoked_subcommand is not None:
        return
    if archives and not from_log:
        raise click.UsageError("--archive needs --from-log.")
    if form == "csv" and output.wants_json():
        raise click.UsageError("Give --format csv or --json, and not both.")
    config = load_config()
    require_cells(config, cells)
    to_ms = SystemClock().wall_ms() if to_ms is None else to_ms
    if from_ms is None:
        from_ms = max(to_ms - WINDOWS_BY_DEFAULT[by] * rows.WINDOW_MS[by], 0)
    wanted = Wanted(*rows.whole_windows(from_ms, to_ms, by), workspace)

    async def read(source: LogSource) -> Usage:
        if not from_log:
            return await reader.stored(kafka_of(source), wanted)
        with progress_bar("Reading the log") as update:
            return await reader.replayed(source, wanted, update)

    async def read_all() -> list[Usage]:
        async with cell_logs(config, cells or config.cells, archives) as logs:
            found = [await read(source) for source in logs]
            if not any(each.hours for each in found):
                await require_known([*map(kafka_of, logs)], Filter(workspace))
            return found

    found = run_async(read_all())
    windows = [row for each in found for row in rows.by_window(each.hours, by, each.through_ms)]
    windows.sort(key=lambda row: (row.start, row.workspace, row.cell))
    documents = [row.document() for row in windows]
    if output.wants_json() or form == "json":
        output.print_json(documents)
    elif form == "csv":
        write = export.writer(form, sys.stdout, rows.COLUMNS)
        for document in documents:
            write(document)
    else:
        output.print_table((*SHOWN, "cell") if len(found) > 1 else SHOWN, documents)
    through_ms = min(wanted.to_ms, *(each.through_ms for each in found))
    if through_ms < wanted.from_ms:
        output.note(f"The count has not reached this period. It is at {format_time(through_ms)}.")
    else:
        output.note(f"Counted from {format_time(wanted.from_ms)} up to {format_time(through_ms)}.")


@usage.command()
@params.archives_option(help="Of what was trimmed, if that is needed to rebuild a cell's state.")
def serve(archives: tuple[Path, ...]) -> None:
    """Count every cell's usage into the `usage` topic, in the foreground.

    Run several, and they share the cells. A row may be written twice, with the same key and value.
    """
    from coordinator.telemetry.export import observed
    from streams.usage import UsageCounter, count

    config = load_config()
    logging.getLogger("coordinator").setLevel(logging.INFO)

    async def work() -> None:
        stop, counters = stop_signal(), {}
        async with (
            observed(config.telemetry, "usage") as checks,
            cell_logs(config, config.cells, archives) as logs,
            AsyncExitStack() as exits,
        ):
            for source in logs:
                writer = await exits.enter_async_context(kafka_of(source).bus.writer())
                counters[source.partition] = UsageCounter(kafka_of(source), source, writer)
            checks["log"] = lambda: not any(each.is_retrying for each in counters.values())
            await count(config.kafka, counters, stop)

    asyncio.run(work())
    output.done()
