"""Finding out what is left of a cell, and what shows that something is missing."""

import zlib
from collections.abc import AsyncGenerator, Collection
from contextlib import aclosing, suppress
from dataclasses import replace
from typing import NamedTuple

from coordinator.crypto import tokens
from coordinator.crypto.frames import Frame, Purpose
from coordinator.crypto.keys import PublicKey
from coordinator.crypto.trust import Trust
from coordinator.errors import InvalidInput, Unavailable
from coordinator.leader.reports import heads_in
from coordinator.log.chain import Break, Chain, open_head
from coordinator.model.claims import Certificate, Lease
from coordinator.model.codec import decode
from coordinator.model.directives import Notice
from coordinator.model.records import Head, Position
from coordinator.model.reports import Reports
from coordinator.model.words import Lane
from coordinator.runner import snapshots, tail
from coordinator.runner.sequels import Search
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


async def survey(via: Connection, cell_keys: Collection[PublicKey]) -> Remains:
    # Heads are collected first, so that an honest one is never beyond the log's end.
    shown = await signed_heads(via)
    saved = await snapshots.newest(via, cell_keys)
    remains = await _read_from(via, saved)
    if remains.damage is not None and saved.tip is not None:
        # The snapshot may be all that is out of place, or may know more than the log still does.
        unaided = await _read_from(via, tail.blank_chain(via))
        if unaided.chain.tip is not None and unaided.chain.end.seq > remains.chain.end.seq:
            remains = unaided._replace(damage=remains.damage)
    chain, damage, highest, _ = remains
    believed = chain.writers | {key.raw for key in cell_keys}
    heads: list[Head] = [h for data in shown if (h := open_head(data, via.cell, believed))]
    if lacking := [head.seq for head in heads if chain.lacks(head)]:
        damage = damage or f"a signed head names batch {max(lacking)}, which the log lacks"
    if chain.tip is None:
        damage = damage or "the log has no first record signed by root_key"
    leases = await _recent_leases(via, chain)
    named = [head.incarnation for head in heads] + [incarnation for incarnation, _ in leases]
    longest_ms = max((lease.length_ms + lease.grace_ms for _, lease in leases), default=0)
    return Remains(chain, damage, max([highest, *named]), longest_ms)


async def unread(via: Connection, lane: Lane, read: Position) -> AsyncGenerator[Record, None]:
    """Those after a position, or all of them if the topic is no longer the one that was read."""
    topic = Topic(lane)
    start, end = await via.bus.bounds(topic, via.partition)
    if start < read.offset <= end:
        last = [record async for record in tail.records(via, topic, read.offset - 1, read.offset)]
        if last and zlib.crc32(last[0].value) == read.checksum:
            start = read.offset
    async with aclosing(tail.records(via, topic, start, end)) as found:
        async for record in found:
            yield record


async def _read_from(via: Connection, chain: Chain) -> Remains:
    while True:
        try:
            await tail.check_anchor(via, chain)
            await tail.replay(via, chain)
        except Break as broken:
            search = Search(via, broken)
            if (later := await search.look()) is None:
                return Remains(chain, broken.why, search.highest_incarnation)
            chain = later
        else:
            return Remains(chain, None, chain.state.incarnation)


async def signed_heads(via: Connection) -> set[bytes]:
    heads: set[bytes] = set()
    with suppress(Unavailable):  # it is one witness among several
        heads.update(filter(None, [(await via.lookups.mark()).head]))
    first, end = await via.bus.bounds(Topic.REPORTS, via.partition)
    async for record in tail.records(via, Topic.REPORTS, max(first, end - REPORTS_SEARCHED), end):
        with suppress(InvalidInput):
            heads.update(heads_in(decode(Frame, record.value).read(Reports))[-1:])
    return heads


async def _recent_leases(via: Connection, chain: Chain) -> list[tuple[int, Lease]]:
    """Each with its incarnation. A root vouches for these, whichever cell key signed them."""
    leases = []
    for partition in range(await via.bus.partitions(Topic.OWNERSHIP)):
        first, end = await via.bus.bounds(Topic.OWNERSHIP, partition)
        there, start = replace(via, partition=partition), max(first, end - NOTICES_SEARCHED)
        async for record in tail.records(there, Topic.OWNERSHIP, start, end):
            trust = Trust(map(PublicKey, chain.roots), via.cell)  # afresh, so that no floor applies
            with suppress(InvalidInput):
                notice = trust.open(Notice, Purpose.NOTICE, record.value)
                incarnation = tokens.unverified(Certificate, notice.certificate)[1].incarnation
                leases.append((incarnation, trust.token(Lease, notice.lease or "")))
    return leases
