"""Save snapshots to their topic, and load the newest."""

import asyncio
from collections.abc import Collection
from contextlib import aclosing

from coordinator.engine.log import snapshot
from coordinator.engine.log.chain import Chain, Tip
from coordinator.engine.rules.state import Tables
from coordinator.errors import InvalidInput, Unavailable
from coordinator.protocol.keys import PublicKey, SigningKey
from coordinator.protocol.values import digest_of
from coordinator.replay.log_reader import empty_chain, records, require_tip_in_log
from coordinator.transport.connection import Connection
from coordinator.transport.ports import Message, OutOfRange, Topic


def due(tables: Tables, least: int, before: int, after: int) -> bool:
    """Say whether a snapshot is due between two counts of the log's changes and batches.

    The points depend on the log alone, so a run of short terms cannot put a snapshot off. Its cost
    grows with the state, so a large state's snapshots are further apart.
    """
    spacing = least << ((len(tables.sandboxes) + len(tables.outcomes)) // least).bit_length()
    return before // spacing != after // spacing


async def save(connection: Connection, key: SigningKey, tables: Tables, tip: Tip) -> None:
    """Write a snapshot, and then drop the older ones."""
    first = None
    async with connection.bus.writer() as writer:
        for data in snapshot.write(tables, tip, key):
            if data is None:
                await asyncio.sleep(0)
                continue
            [offset] = await writer.send([Message(Topic.SNAPSHOTS, connection.partition, data)])
            first = offset if first is None else first
    connection.log.info("wrote a snapshot at batch %d", tip.seq)
    # A worker that was paused during a trim of the log must not drop the snapshot that covers it.
    if (await connection.bus.bounds(Topic.LOG, connection.partition))[0] <= tip.offset:
        await connection.bus.trim(Topic.SNAPSHOTS, connection.partition, first or 0)


async def load(connection: Connection, signers: Collection[PublicKey]) -> Chain:
    """Load the newest snapshot, and halt unless the log holds the batch at which it ends."""
    chain = await newest(connection, signers)
    if chain.tip is not None:
        await require_tip_in_log(connection, chain)
        connection.log.info(
            "started from the snapshot at batch %d",
            chain.end.seq,
            extra={"event": "snapshot_loaded"},
        )
    return chain


async def newest(connection: Connection, signers: Collection[PublicKey]) -> Chain:
    """Return a chain at the newest complete snapshot, or at the log's start if there is none.

    Only `signers` are trusted. Whether a key was current is part of the state, so a snapshot cannot
    prove that about its own signer.
    """
    chain = empty_chain(connection)
    chunks: dict[bytes, bytes] = {}
    complete: list[snapshot.Manifest] = []
    try:
        first, end = await connection.bus.bounds(Topic.SNAPSHOTS, connection.partition)
        async with aclosing(records(connection, Topic.SNAPSHOTS, first, end)) as found:
            async for record in found:
                manifest = snapshot.open_manifest(record.value, connection.cell, signers)
                if manifest is None:
                    chunks[digest_of(record.value)] = record.value
                elif all(digest in chunks for digest in manifest.chunks):
                    complete.append(manifest)
        if complete:
            chosen = max(complete, key=lambda manifest: manifest.tip.seq)
            pages = snapshot.read_pages(chosen.chunks, chunks)
            chain.state = snapshot.load_tables(next(pages))
            for page in pages:
                snapshot.load_page(chain.state, page)
                await asyncio.sleep(0)
            if chain.state.cell != connection.cell:
                raise InvalidInput("the snapshot is of another cell")
            chain.resume(chain.state, chosen.tip)
    except OutOfRange:
        raise Unavailable("kafka", "a snapshot was replaced while it was being read") from None
    except InvalidInput as error:
        connection.log.warning("%s; reading the log from its start", error)
        return empty_chain(connection)
    return chain
