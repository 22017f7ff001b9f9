"""`audit archive`, `trim` and `restore`."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from coordinator.cli import output, params
from coordinator.cli.audit.integrity import print_summary, verify_log
from coordinator.cli.audit.sources import LogOptions, kafka_of, progress_bar
from coordinator.cli.base import FILE, Command
from coordinator.cli.execution import load_config
from coordinator.ops.audit import retention
from coordinator.ops.audit.restore import restore as write_back
from coordinator.ops.audit.source import LogSource
from coordinator.ops.usage.reader import stored_progress
from coordinator.transport.connection import connect
from coordinator.transport.ports import NotCreated, Topic

STREAM, USAGE = "`audit stream`", "`usage serve`"


@click.command(cls=Command)
@click.option("--out", type=FILE, required=True, help="If it exists, it is added to.")
@params.archives_option(help="Earlier archives. A new file starts where they end.")
@click.option("--no-verify", is_flag=True, help="Only copy. Verifying reads from the log's start.")
@params.tolerate_option
def archive(
    out: Path, archives: tuple[Path, ...], no_verify: bool, tolerate: tuple[str, ...]
) -> int:
    """Copy the log to a compressed file, adding only what is new, and verify it.

    A log that fails is archived all the same, as evidence, and the exit code is 1.
    """

    async def work(source: LogSource) -> dict[str, Any]:
        with progress_bar("Archiving") as update:
            added = await retention.extend(kafka_of(source), source, out, update)
        header = source.archives[-1].header
        done = {"ok": True, "out": str(out), "added": added, "bytes": header.size}
        done |= {"first_offset": header.first, "end_offset": header.end}
        if no_verify:
            return done
        return done | await verify_log(source.without_kafka(), ["foreign", "recovery", "gap"])

    earlier = [path for path in archives if path.resolve() != out.resolve()]
    found = LogOptions(earlier, True, None, tolerate).run(work)
    if output.wants_json():
        output.print_json(found)
    else:
        click.echo("Added {added:,} records to {out}, which is {bytes:,} bytes.".format_map(found))
        if not no_verify:
            print_summary(found)
    return 0 if found["ok"] else 1


@click.command(cls=Command)
@params.archives_option(required=True, help="Every archive from the log's start. May be repeated.")
@click.option("--yes", is_flag=True, help="Do it. Without this, only show what it would do.")
@click.option("--ignore-stream", is_flag=True, help="Do not wait for a retired `audit stream`.")
@click.option("--ignore-usage", is_flag=True, help="Do not wait for a retired `usage serve`.")
@params.tolerate_option
def trim(
    archives: tuple[Path, ...],
    yes: bool,
    ignore_stream: bool,
    ignore_usage: bool,
    tolerate: tuple[str, ...],
) -> None:
    """Delete from Kafka the records that an archive and a snapshot both cover.

    Both are verified first. With keys.cell, it makes the snapshot if there is none so new.
    """
    from streams import siem

    config = load_config()
    cell_key = config.key("cell") if config.keys.cell else None

    async def work(source: LogSource) -> retention.TrimPlan:
        connection = kafka_of(source)
        with progress_bar("Verifying") as update:
            plan = await retention.plan_trim(connection, source, cell_key, yes, update)
        exported = None if ignore_stream else await siem.exported_before(config.kafka, connection)
        counted = None
        with suppress(NotCreated):  # so no agent has run
            counted = None if ignore_usage else await stored_progress(connection)
        for needed, agent in ((exported, STREAM), (counted.offset if counted else None, USAGE)):
            if needed is not None and needed < plan.before:
                plan = plan._replace(before=max(needed, plan.first), limited_by=agent)
        if yes and plan.before > plan.first:
            await connection.bus.trim(Topic.LOG, connection.partition, plan.before)
        return plan

    plan = LogOptions(archives, True, None, tolerate).run(work)
    count, verb = plan.before - plan.first, "Trimmed" if yes else "With --yes, this would trim"
    text = f"{verb} {count:,} records, up to offset {plan.before}, as limited by {plan.limited_by}."
    if option := {STREAM: "--ignore-stream", USAGE: "--ignore-usage"}.get(plan.limited_by):
        output.note(f"Run {plan.limited_by} until it catches up, or pass {option} to skip it.")
    output.done(text, done=yes, records=count, before=plan.before, limited_by=plan.limited_by)


@click.command(cls=Command)
@params.archives_option(required=True, help="Every archive from the log's start. May be repeated.")
@click.option(
    "--complete",
    is_flag=True,
    help="Attest that no worker ran after the last archive was taken. Epochs repeat if one did.",
)
@click.option("--replication", type=click.IntRange(1, 16), default=3, help="Copies of each topic.")
@params.tolerate_option
def restore(
    archives: tuple[Path, ...], complete: bool, replication: int, tolerate: tuple[str, ...]
) -> None:
    """Make the topics in an empty Kafka, and write a cell's log back from its archives.

    It may lack later decisions, so this seals the log with keys.root, and `coordinator recover`
    must follow. With --complete, the cell goes on where it was.
    """
    config = load_config()
    root = None if complete else config.key("root")

    async def work(source: LogSource) -> int:
        async with connect(config) as connection:
            with progress_bar("Restoring") as update:
                return await write_back(config, connection, source, root, replication, update)

    count = LogOptions(archives, False, None, tolerate).run(work)
    then = "Start the workers" if complete else "The log is sealed; run `coordinator recover` next"
    if not complete:
        output.note("If the cell was recovered after this archive, `recover` needs --incarnation.")
    output.done(f"Restored {count:,} records. {then}.", records=count, sealed=not complete)
