"""Archive the log, and plan to trim only what a verified archive and snapshot both cover."""

from contextlib import aclosing
from pathlib import Path
from typing import NamedTuple

from coordinator.errors import CoordinatorError, Damaged
from coordinator.ops.audit.archive import Archive, Header
from coordinator.ops.audit.source import LogSource, OnProgress
from coordinator.protocol.keys import SigningKey
from coordinator.replay import snapshots
from coordinator.transport.connection import Connection
from coordinator.transport.ports import Topic


class TrimPlan(NamedTuple):
    """The log begins at offset `first`, and the records before offset `before` may go."""

    first: int
    before: int
    limited_by: str


async def extend(connection: Connection, source: LogSource, out: Path, update: OnProgress) -> int:
    """Append Kafka's newer records to `out`. A new `out` starts where the other archives end.

    `out` is then the source's last archive. Returns the number of records added.
    """
    if out.exists():
        source.require_ours(archive := Archive(out))
        archive.check()
        source.archives.append(archive)
    taken_ms = connection.clock.wall_ms()
    first, end = await source.extent()
    start, last = (source.archived.end, source.archived.last) if source.archived else (first, None)
    added = 0
    if not out.exists():
        about = {"cell": connection.cell, "partition": connection.partition}
        header = Header(**about, root=connection.root.raw, first=start, end=start, last=last)
        source.archives.append(Archive.create(out, header))
    with source.archives[-1].appending(taken_ms) as appender:
        async with aclosing(source.pages(start, end)) as pages:
            async for page in pages:
                appender.add(page)
                added += len(page)
                update(added, end - start)
    return added


async def plan_trim(
    connection: Connection,
    source: LogSource,
    cell_key: SigningKey | None,
    save: bool,
    update: OnProgress,
) -> TrimPlan:
    """Verify the archives and the newest snapshot, and return how far the log may be trimmed.

    If the snapshot is older than the archives' end, a current `cell_key` signs a new one. Without
    `save`, plan as if that snapshot had been written.
    """
    archived_to = source.archived.end if source.archived else 0
    await source.extent()
    scan, archives_only = source.new_scan(), source.without_kafka()
    scan.keeps_outcomes = True
    await archives_only.feed(scan, update)
    scan.finish()
    first, _ = await connection.bus.bounds(Topic.LOG, connection.partition)
    # Every reader must be able to start from the snapshot, so its signer must be in snapshot_keys.
    signers = connection.snapshot_keys
    cell_key = cell_key if cell_key and cell_key.public in signers else None
    current = [key for key in signers if key.raw in scan.chain.writers]
    saved = await snapshots.newest(connection, current)
    tip = scan.chain.end
    outdated = tip.seq > (saved.end.seq if saved.tip else 0)
    if outdated and cell_key is not None and cell_key.public.raw in scan.chain.writers:
        if not save:
            return TrimPlan(first, max(first, tip.offset), "the archives")
        await snapshots.save(connection, cell_key, scan.state.copy(), tip)
        saved = await snapshots.newest(connection, [cell_key.public])
    if saved.tip is None:
        raise CoordinatorError(
            "a trim needs a snapshot signed by an unrevoked key in snapshot_keys"
        )
    if saved.end.seq < tip.seq:
        scan = source.new_scan()
        scan.keeps_outcomes = True
    scan.until = lambda seq, _: seq > saved.end.seq
    await source.feed(scan, update)
    scan.finish()
    # A later claim may have changed the term, so only the batch is compared.
    same_tip = scan.chain.end._replace(term=saved.end.term, claim=saved.end.claim) == saved.end
    if not same_tip or scan.state.copy() != saved.state.copy():
        raise Damaged("the snapshot", saved.end.offset, "it is not what the log replays to")
    # Keep the last record that the snapshot and the archives each cover, to match them to the log.
    before, limited_by = min((saved.end.offset, "the snapshot"), (archived_to - 1, "the archives"))
    return TrimPlan(first, max(first, before), limited_by)
