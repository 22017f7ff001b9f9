"""Finding out what is left of a cell, and what shows that something is missing."""

import zlib
from collections.abc import AsyncGenerator, Collection
from contextlib import aclosing, suppress
from dataclasses import replace
from typing import NamedTuple

from coordinator.engine.log.chain import Chain, ChainBroken, open_head
from coordinator.errors import InvalidInput, Unavailable
from coordinator.protocol import tokens
from coordinator.protocol.claims import Certificate, Lease
from coordinator.protocol.codec import decode
from coordinator.protocol.directives import Notice
from coordinator.protocol.enums import Lane
from coordinator.protocol.frames import Frame, Purpose
from coordinator.protocol.keys import PublicKey
from coordinator.protocol.records import Head, Position
from coordinator.protocol.reports import Reports
from coordinator.protocol.trust import TrustStore
from coordinator.replay import log_reader, snapshots
from coordinator.replay.incarnations import IncarnationFinder
from coordinator.transport.connection import Connection
from coordinator.transport.ports import Record, Topic

REPORTS_SEARCHED = 2000
NOTICES_SEARCHED = 500


class Remains(NamedTuple):
    chain: Chain
    """As far as anything that survives can take it."""
    damage: str | None
    highest_incarnation: int
    longest_lease_ms: int = 0
    """With its grace, among the leases that are still on the ownership topic."""


async def survey(connection: Connection, cell_keys: Collection[PublicKey]) -> Remains:
    # Heads are collected first, so that an honest one is never beyond the log's end.
    shown = await signed_heads(connection)
    saved = await snapshots.newest(connection, cell_keys)
    remains = await _read_from(connection, saved)
    if remains.damage is not None and saved.tip is not None:
        # The snapshot may be all that is out of place, or may know more than the log still does.
        unaided = await _read_from(connection, log_reader.empty_chain(connection))
        if unaided.chain.tip is not None and unaided.chain.end.seq > remains.chain.end.seq:
            remains = unaided._replace(damage=remains.damage)
    chain, damage, highest, _ = remains
    believed = chain.writers | {key.raw for key in cell_keys}
    heads: list[Head] = [h for data in shown if (h := open_head(data, connection.cell, believed))]
    if lacking := [head.seq for head in heads if chain.lacks(head)]:
        damage = damage or f"a signed head names batch {max(lacking)}, which the log lacks"
    if chain.tip is None:
        damage = damage or "the log has no first record signed by root_key"
    leases = await _recent_leases(connection, chain)
    named = [head.incarnation for head in heads] + [incarnation for incarnation, _ in leases]
    longest_ms = max((lease.length_ms + lease.grace_ms for _, lease in leases), default=0)
    return Remains(chain, damage, max([highest, *named]), longest_ms)


async def unread(
    connection: Connection, lane: Lane, read: Position
) -> AsyncGenerator[Record, None]:
    """Those after a position, or all of them if the topic is no longer the one that was read."""
    topic = Topic(lane)
    start, end = await connection.bus.bounds(topic, connection.partition)
    if start < read.offset <= end:
        last = [
            record
            async for record in log_reader.records(connection, topic, read.offset - 1, read.offset)
        ]
        if last and zlib.crc32(last[0].value) == read.checksum:
            start = read.offset
    async with aclosing(log_reader.records(connection, topic, start, end)) as found:
        async for record in found:
            yield record


async def _read_from(connection: Connection, chain: Chain) -> Remains:
    while True:
        try:
            await log_reader.check_anchor(connection, chain)
            await log_reader.replay(connection, chain)
        except ChainBroken as broken:
            search = IncarnationFinder(connection, broken)
            if (later := await search.look()) is None:
                return Remains(chain, broken.why, search.highest_incarnation)
            chain = later
        else:
            return Remains(chain, None, chain.state.incarnation)


async def signed_heads(connection: Connection) -> set[bytes]:
    heads: set[bytes] = set()
    with suppress(Unavailable):  # it is one witness among several
        heads.update(filter(None, [(await connection.projection.checkpoint()).head]))
    first, end = await connection.bus.bounds(Topic.REPORTS, connection.partition)
    async for record in log_reader.records(
        connection, Topic.REPORTS, max(first, end - REPORTS_SEARCHED), end
    ):
        with suppress(InvalidInput):
            heads.update(filter(None, [decode(Frame, record.value).read(Reports).latest_head()]))
    return heads


async def _recent_leases(connection: Connection, chain: Chain) -> list[tuple[int, Lease]]:
    """Each with its incarnation. A root vouches for these, whichever cell key signed them."""
    leases = []
    for partition in range(await connection.bus.partitions(Topic.OWNERSHIP)):
        first, end = await connection.bus.bounds(Topic.OWNERSHIP, partition)
        there, start = replace(connection, partition=partition), max(first, end - NOTICES_SEARCHED)
        async for record in log_reader.records(there, Topic.OWNERSHIP, start, end):
            trust = TrustStore(
                map(PublicKey, chain.roots), connection.cell
            )  # afresh, so that no floor applies
            with suppress(InvalidInput):
                notice = trust.open(Notice, Purpose.NOTICE, record.value)
                incarnation = tokens.unverified(Certificate, notice.certificate)[1].incarnation
                leases.append((incarnation, trust.token(Lease, notice.lease or "")))
    return leases
