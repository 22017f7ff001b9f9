"""`audit export` and `stream`."""

import asyncio
import logging
import sys
from collections.abc import Callable
from contextlib import AsyncExitStack, nullcontext
from pathlib import Path
from typing import Any

import click

from coordinator.cli import output, params
from coordinator.cli.audit.events import emit_entries, filters, pop_filter
from coordinator.cli.audit.sources import LogOptions, cell_logs, kafka_of, require_known
from coordinator.cli.base import Command
from coordinator.cli.execution import load_config, run_async, stop_signal
from coordinator.cli.requests import warn_about
from coordinator.errors import InvalidInput
from coordinator.files import replacing
from coordinator.ops.audit import export as formats
from coordinator.ops.audit import ocsf
from coordinator.ops.audit.entries import AuditEntry, Filter
from coordinator.ops.audit.times import LogPoint
from coordinator.ops.requests import rows
from coordinator.ops.requests.reader import RequestReader, Selection
from coordinator.transport.connection import connect

EVENT_COLUMNS = ("id", "time", *AuditEntry._fields[1:])


@click.command(cls=Command)
@params.log_options
@filters
@click.option(
    "--requests", is_flag=True, help="The proxy's decisions, in place of the log's events."
)
@click.option("--denied", is_flag=True, help="With --requests: only those that were refused.")
@click.option(
    "--format",
    "form",
    type=click.Choice(list(formats.FORMATS)),
    help="[default: by --out's suffix, or jsonl]",
)
@click.option(
    "--out", type=params.out_file, help="It appears only once it is whole.  [default: stdout]"
)
def export(
    form: str | None, out: Path | None, requests: bool, denied: bool, **options: Any
) -> None:
    """Write events as JSON lines, as CSV that is safe in a spreadsheet, or as OCSF 1.8.0."""
    if output.wants_json() and out is None:
        raise click.UsageError("--json needs --out.")
    if denied and not requests:
        raise click.UsageError("--denied needs --requests.")
    chosen, count = form or ("csv" if out and out.suffix.lower() == ".csv" else "jsonl"), 0
    if out is not None:
        fitting = formats.FORMATS[chosen]
        writes = f"{chosen}; use {fitting[0]}, or see --format (a spreadsheet opens .csv)"
        params.require_suffix(out, fitting, writes)
    with (
        replacing(out, "w", encoding="utf-8", newline="")
        if out
        else nullcontext(sys.stdout) as file
    ):

        def start() -> formats.Write:
            write = formats.writer(chosen, file, rows.COLUMNS if requests else EVENT_COLUMNS)

            def counted(document: Any) -> None:
                nonlocal count
                count += 1
                write(document)

            return counted

        if requests:
            _export_requests(start, chosen == "ocsf", denied, **options)
        else:
            _export_events(start, chosen == "ocsf", not file.isatty(), **options)
    if out is not None:
        output.done(f"{out} holds {count:,} events.", out=str(out), events=count)


def _export_events(
    start: Callable[[], formats.Write],
    as_ocsf: bool,
    with_bar: bool,
    until: LogPoint | None,
    **options: Any,
) -> None:
    def writer_for(cell: str) -> Callable[[AuditEntry], object]:
        write = start()
        return lambda entry: write(ocsf.event(entry, cell) if as_ocsf else entry.document())

    wanted = pop_filter(options)
    emit_entries(LogOptions(**options), wanted, until, False, writer_for, with_bar)


def _export_requests(
    start: Callable[[], formats.Write],
    as_ocsf: bool,
    denied: bool,
    workspace: str | None,
    sandbox: str | None,
    since: LogPoint | None,
    until: LogPoint | None,
    **others: Any,
) -> None:
    if any(others.values()):
        raise click.UsageError("--requests is filtered by workspace, sandbox and time alone.")
    config, names = load_config(), () if workspace is None else (workspace,)
    wanted = Selection(denied, *(each and params.time_of(each) for each in (since, until)))
    if wanted.until_ms is not None and wanted.until_ms < (wanted.since_ms or 0):
        raise InvalidInput(f"--since is after --until: {since} and {until}")

    async def work() -> None:
        async with connect(config) as connection:
            reader, write = RequestReader(connection), start()
            only = (*names, sandbox) if names and sandbox else names
            is_known = False
            async for row, event in reader.every(only, wanted):
                if sandbox in (None, row.sandbox):
                    write(event if as_ocsf else row.document())
                    is_known = True
            if not is_known:
                await require_known([connection], Filter(workspace, sandbox))
        warn_about(reader)

    run_async(work())


@click.command(cls=Command)
@params.archives_option(help="Of what was trimmed, if that is needed to rebuild a cell's state.")
@click.option("--requests", is_flag=True, help="Stream the proxy's decisions too.")
def stream(archives: tuple[Path, ...], requests: bool) -> None:
    """Stream every cell's events as OCSF to the `ocsf` topic, in the foreground.

    Run several, and they share the cells. An event may be sent twice, under the same id.
    """
    from streams import siem, siem_requests

    config = load_config()
    logging.getLogger("coordinator").setLevel(logging.INFO)

    async def work() -> None:
        stop, exporters = stop_signal(), {}
        async with cell_logs(config, config.cells, archives) as logs, AsyncExitStack() as exits:
            for source in logs:
                writer = await exits.enter_async_context(kafka_of(source).bus.writer())
                exporter = siem.Exporter(config.kafka, kafka_of(source), source, writer)
                exporters[source.partition] = exporter
            agents = [siem.stream(config.kafka, exporters, stop)]
            if requests:
                agents.append(siem_requests.stream(config.kafka, [*map(kafka_of, logs)], stop))
            await asyncio.gather(*agents)

    asyncio.run(work())
    output.done()
