"""Keeping snapshots in their topic."""

import asyncio
from collections.abc import Collection
from contextlib import aclosing

from coordinator.engine.log import snapshot
from coordinator.engine.log.chain import Chain, Tip
from coordinator.engine.rules.state import Tables
from coordinator.errors import InvalidInput, Unavailable
from coordinator.protocol.keys import PublicKey, SigningKey
from coordinator.protocol.values import digest_of
from coordinator.replay.log_reader import check_anchor, empty_chain, log, records
from coordinator.transport.connection import Connection
from coordinator.transport.ports import Message, OutOfRange, Topic


def due(tables: Tables, least: int, before: int, after: int) -> bool:
    """Whether a snapshot falls between two counts of the log's changes and batches.

    The places depend on the log alone, so a run of short terms cannot put one off. A snapshot costs
    as much as the state is large, so large ones are further apart.
    """
    spacing = least << ((len(tables.sandboxes) + len(tables.outcomes)) // least).bit_length()
    return before // spacing != after // spacing


async def save(context: Connection, key: SigningKey, tables: Tables, tip: Tip) -> None:
    """Write a snapshot. The older ones are dropped only once it is whole."""
    first = None
    async with context.bus.writer() as writer:
        for data in snapshot.write(tables, tip, key):
            if data is None:
                await asyncio.sleep(0)
                continue
            [offset] = await writer.send([Message(Topic.SNAPSHOTS, context.partition, data)])
            first = offset if first is None else first
    log.info("cell %s: wrote a snapshot at batch %d", context.cell, tip.seq)
    # A worker that slept through a trim of the log must not drop the snapshot that covers it.
    if (await context.bus.bounds(Topic.LOG, context.partition))[0] <= tip.offset:
        await context.bus.trim(Topic.SNAPSHOTS, context.partition, first or 0)


async def load(context: Connection, signers: Collection[PublicKey]) -> Chain:
    """The `newest` snapshot. It is a signed head too, so the log must hold its last batch."""
    chain = await newest(context, signers)
    if chain.tip is not None:
        await check_anchor(context, chain)
        log.info("cell %s: started from the snapshot at batch %d", context.cell, chain.end.seq)
    return chain


async def newest(context: Connection, signers: Collection[PublicKey]) -> Chain:
    """A chain at the newest whole snapshot, or at the start of the log if there is none.

    Only `signers` are believed: whether a key was current is log state, which a snapshot cannot
    prove about itself.
    """
    chain = empty_chain(context)
    chunks: dict[bytes, bytes] = {}
    whole: list[snapshot.Manifest] = []
    try:
        first, end = await context.bus.bounds(Topic.SNAPSHOTS, context.partition)
        async with aclosing(records(context, Topic.SNAPSHOTS, first, end)) as found:
            async for record in found:
                manifest = snapshot.open_manifest(record.value, context.cell, signers)
                if manifest is None:
                    chunks[digest_of(record.value)] = record.value
                elif all(digest in chunks for digest in manifest.chunks):
                    whole.append(manifest)
        if whole:
            chosen = max(whole, key=lambda manifest: manifest.tip.seq)
            for state in snapshot.read(chosen.chunks, chunks):
                chain.state = state
                await asyncio.sleep(0)
            if chain.state.cell != context.cell:
                raise InvalidInput("the snapshot is of another cell")
            chain.resume(chain.state, chosen.tip)
    except OutOfRange:
        raise Unavailable("kafka", "a snapshot was replaced while it was being read") from None
    except InvalidInput as error:
        log.warning("cell %s: %s; reading the log from its start", context.cell, error)
        return empty_chain(context)
    return chain
