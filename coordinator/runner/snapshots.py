"""Keeping snapshots in their topic."""

import asyncio
from collections.abc import Collection
from contextlib import aclosing

from coordinator.core.state import Tables
from coordinator.crypto.keys import PublicKey, SigningKey
from coordinator.errors import InvalidInput, Unavailable
from coordinator.log import snapshot
from coordinator.log.chain import Chain, Tip
from coordinator.model.values import digest_of
from coordinator.runner.site import log
from coordinator.runner.tail import blank_chain, check_anchor, records
from coordinator.transport.connection import Connection
from coordinator.transport.ports import Message, OutOfRange, Topic


def due(tables: Tables, least: int, before: int, after: int) -> bool:
    """Whether a snapshot falls between two counts of the log's changes and batches.

    The places depend on the log alone, so a run of short terms cannot put one off. A snapshot costs
    as much as the state is large, so large ones are further apart.
    """
    spacing = least << ((len(tables.sandboxes) + len(tables.outcomes)) // least).bit_length()
    return before // spacing != after // spacing


async def save(site: Connection, key: SigningKey, tables: Tables, tip: Tip) -> None:
    """Write a snapshot. The older ones are dropped only once it is whole."""
    first = None
    async with site.bus.writer() as writer:
        for data in snapshot.write(tables, tip, key):
            if data is None:
                await asyncio.sleep(0)
                continue
            [offset] = await writer.send([Message(Topic.SNAPSHOTS, site.partition, data)])
            first = offset if first is None else first
    log.info("cell %s: wrote a snapshot at batch %d", site.cell, tip.seq)
    # A worker that slept through a trim of the log must not drop the snapshot that covers it.
    if (await site.bus.bounds(Topic.LOG, site.partition))[0] <= tip.offset:
        await site.bus.trim(Topic.SNAPSHOTS, site.partition, first or 0)


async def load(site: Connection, signers: Collection[PublicKey]) -> Chain:
    """The `newest` snapshot. It is a signed head too, so the log must hold its last batch."""
    chain = await newest(site, signers)
    if chain.tip is not None:
        await check_anchor(site, chain)
        log.info("cell %s: started from the snapshot at batch %d", site.cell, chain.end.seq)
    return chain


async def newest(site: Connection, signers: Collection[PublicKey]) -> Chain:
    """A chain at the newest whole snapshot, or at the start of the log if there is none.

    Only `signers` are believed: whether a key was current is log state, which a snapshot cannot
    prove about itself.
    """
    chain = blank_chain(site)
    chunks: dict[bytes, bytes] = {}
    whole: list[snapshot.Manifest] = []
    try:
        first, end = await site.bus.bounds(Topic.SNAPSHOTS, site.partition)
        async with aclosing(records(site, Topic.SNAPSHOTS, first, end)) as found:
            async for record in found:
                manifest = snapshot.open_manifest(record.value, site.cell, signers)
                if manifest is None:
                    chunks[digest_of(record.value)] = record.value
                elif all(digest in chunks for digest in manifest.chunks):
                    whole.append(manifest)
        if whole:
            chosen = max(whole, key=lambda manifest: manifest.tip.seq)
            for state in snapshot.read(chosen.chunks, chunks):
                chain.state = state
                await asyncio.sleep(0)
            if chain.state.cell != site.cell:
                raise InvalidInput("the snapshot is of another cell")
            chain.resume(chain.state, chosen.tip)
    except OutOfRange:
        raise Unavailable("kafka", "a snapshot was replaced while it was being read") from None
    except InvalidInput as error:
        log.warning("cell %s: %s; reading the log from its start", site.cell, error)
        return blank_chain(site)
    return chain
