"""`audit verify`, `head` and `diff`."""

import asyncio
from collections.abc import Collection, Sequence
from contextlib import aclosing
from pathlib import Path
from typing import Any

import click

from coordinator.cli import output, params
from coordinator.cli.audit.sources import LogOptions, kafka_of, progress_bar
from coordinator.cli.base import Command
from coordinator.cli.execution import load_config, run_async, timeout_option
from coordinator.errors import Damaged, Unavailable
from coordinator.files import write_durably
from coordinator.ops import signed_heads
from coordinator.ops.audit import diff as comparison
from coordinator.ops.audit.source import LogSource
from coordinator.ops.audit.verify import HEAD_FILE, HeadCheck, check_heads, summarize
from coordinator.ops.signed_heads import HeadFile, HeadsFound, collect_heads
from coordinator.protocol.codec import printable
from coordinator.replay import snapshots
from coordinator.transport.connection import connect
from coordinator.transport.redis.writer import RedisProjection

LISTED = 20


@click.command(cls=Command)
@params.log_options
@click.option("--head", "head_file", type=click.Path(path_type=Path), help="From `audit head`.")
def verify(head_file: Path | None, **origin: Any) -> int:
    """Check every signature, the chain and the guarantees, and name the first bad offset.

    To find a cut tail, it compares the log with the signed heads in Redis, heartbeats and
    snapshots, and with --head. It says which of those it could check.
    """

    async def work(source: LogSource) -> dict[str, Any]:
        return await verify_log(source, source.tolerated, await _signed_heads(source, head_file))

    try:
        found = LogOptions(**origin).run(work)
    except Damaged as damage:  # an archive failed its checksums, so nothing was read
        found = {"ok": False, "events": 0, "first_bad_offset": damage.offset}
        found["problem"] = str(damage)
    if output.wants_json():
        output.print_json(found)
    else:
        print_summary(found)
    return 0 if found["ok"] else 1


async def _signed_heads(source: LogSource, head_file: Path | None) -> list[HeadsFound]:
    given = [HeadsFound(HEAD_FILE, (HeadFile.read(head_file, source.cell),))] if head_file else []
    if (connection := source.connection) is None:
        why = "an archive may be older than the cell; --live reads on into Kafka"
        return [*given, *(HeadsFound(name, failure=why) for name in signed_heads.SOURCES)]
    collecting = (collect_heads(connection, name) for name in signed_heads.SOURCES)
    return given + await asyncio.gather(*collecting)


async def verify_log(
    source: LogSource, tolerated: Collection[str], collected: Sequence[HeadsFound] = ()
) -> dict[str, Any]:
    scan = source.new_scan()
    scan.seek(each.head for source_heads in collected for each in source_heads.heads)
    try:
        with progress_bar("Verifying") as update:
            await source.feed(scan, update)
        scan.finish()
    except Damaged as damage:
        why = "the log breaks before its end"
        unchecked = [HeadCheck(found.source, "unchecked", why) for found in collected]
        return summarize(scan, damage, tolerated, unchecked)
    cell_keys = source.connection.snapshot_keys if source.connection else ()
    checks = [check_heads(scan, found, cell_keys) for found in collected]
    return summarize(scan, None, tolerated, checks)


def print_summary(found: dict[str, Any]) -> None:
    for note in found.get("skipped_records", [])[:LISTED]:
        click.echo(f"Skipped offset {note['offset']}: {note['why']}")
    for note in found.get("recoveries", []):
        click.echo(printable(f"Recovered after offset {note['offset']}: {note['why']}"))
    if count := found.get("records_past_a_break"):
        click.echo(f"{count:,} records lie past a break, and were not read.")
    for check in found.get("heads", []):
        click.echo(printable("Head from {source}, {status}: {detail}.".format_map(check)))
    if not found["ok"]:
        click.echo(printable(f"FAILED at offset {found['first_bad_offset']}: {found['problem']}"))
        return
    counts = "{events:,} events in {batches:,} batches, with {skipped:,} records skipped"
    click.echo(f"Verified {counts.format_map(found)}, up to batch {found['seq']}.")
    if found["heads"] and not found["head_checked"]:
        click.echo("A cut tail would not show, as no signed head was checked; see --head.")


@click.command(cls=Command)
@click.option(
    "--out", type=params.out_file, required=True, help="Store it away from Kafka and Redis."
)
def head(out: Path) -> None:
    """Save the latest signed head, from Redis or else from the replicas' heartbeats."""

    async def latest() -> HeadFile:
        async with connect(load_config()) as connection:
            sources = signed_heads.REDIS, signed_heads.HEARTBEATS
            collected = await asyncio.gather(*(collect_heads(connection, name) for name in sources))
            known = {key.raw for key in connection.snapshot_keys}
        heads = [each for source_heads in collected for each in source_heads.heads]
        if not heads:
            failures = [source_heads.failure for source_heads in collected if source_heads.failure]
            causes = ["neither Redis nor any heartbeat gave a signed head", *failures]
            raise Unavailable("redis", "; ".join(causes))
        newest = max(heads, key=lambda each: (each.signer in known, each.head.seq))
        return HeadFile.of(newest.frame, connection.cell)

    found = run_async(latest())
    write_durably(out, f"{found.model_dump_json()}\n".encode())
    output.done(f"{out} holds the signed head of batch {found.seq}.", seq=found.seq, out=str(out))


@click.command(cls=Command)
@params.archives_option(
    help="Of what was trimmed. Without any, a trimmed log starts from a snapshot."
)
@params.tolerate_option
@click.option("--repair", is_flag=True, help="Rebuild Redis. Lookups wait meanwhile.")
@timeout_option
def diff(
    archives: tuple[Path, ...], tolerate: tuple[str, ...], repair: bool, timeout: float
) -> int:
    """Compare Redis with a replay of the log. A difference that remains exits 1."""

    async def compare(source: LogSource) -> tuple[list[Any], list[Any]]:
        connection, scan = kafka_of(source), source.new_scan()
        if (await source.extent())[0] > 0:
            scan.resume(await snapshots.newest(connection, connection.snapshot_keys))
        with progress_bar("Reading the log") as update:
            await source.feed(scan, update)
        found = await comparison.differences(connection, source, scan, timeout / 5)
        if not repair:
            return found, found
        async with aclosing(RedisProjection(load_config().redis, connection.cell)) as redis:
            await comparison.repair(connection, redis, scan, timeout)
        return found, await comparison.differences(connection, source, scan, timeout)

    found, left = LogOptions(archives, True, None, tolerate).run(compare)
    if output.wants_json():
        listed = [difference._asdict() for difference in found]
        output.print_json({"ok": not left, "differences": listed, "repaired": repair and not left})
        return 1 if left else 0
    if found:
        output.print_table(["kind", "name", "problem"], (d._asdict() for d in found[:LISTED]))
    success = "Redis is rebuilt, and equals the log." if repair else "Redis equals the log."
    click.echo(f"{len(left):,} differences remain; see --repair." if left else success)
    return 1 if left else 0
