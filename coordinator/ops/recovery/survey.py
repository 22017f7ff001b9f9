"""Find the latest state that survives of a cell, and any evidence that records were lost."""

import zlib
from collections.abc import AsyncGenerator, Collection
from contextlib import aclosing, suppress
from dataclasses import replace
from typing import NamedTuple

from coordinator.engine.log.chain import Chain, ChainBroken
from coordinator.errors import InvalidInput, Unavailable
from coordinator.ops.signed_heads import HEARTBEATS, REDIS, collect_heads
from coordinator.protocol import tokens
from coordinator.protocol.claims import Certificate, Lease
from coordinator.protocol.directives import Notice
from coordinator.protocol.enums import Lane
from coordinator.protocol.frames import Purpose
from coordinator.protocol.keys import PublicKey
from coordinator.protocol.records import Position
from coordinator.protocol.trust import TrustStore
from coordinator.replay import log_reader, snapshots
from coordinator.replay.incarnations import IncarnationFinder
from coordinator.transport.connection import Connection
from coordinator.transport.ports import Record, Topic

NOTICES_SEARCHED = 500


class Survey(NamedTuple):
    chain: Chain
    """The log as far as the surviving records and snapshots reach."""
    damage: str | None
    highest_incarnation: int
    longest_lease_ms: int = 0
    """The longest lease, with its outage grace, that is still on the ownership topic."""


async def survey(connection: Connection, cell_keys: Collection[PublicKey]) -> Survey:
    # Collect the heads first, so that none can be newer than an intact log's end.
    redis = await collect_heads(connection, REDIS)  # a recovery must work even if Redis is down
    heartbeats = await collect_heads(connection, HEARTBEATS)
    if heartbeats.failure is not None:
        raise Unavailable("kafka", heartbeats.failure)
    saved = await snapshots.newest(connection, cell_keys)
    surveyed = await _read_from(connection, saved)
    if surveyed.damage is not None and saved.tip is not None:
        # Try without the snapshot too, and use whichever reaches the later batch.
        unaided = await _read_from(connection, log_reader.empty_chain(connection))
        if unaided.chain.tip is not None and unaided.chain.end.seq > surveyed.chain.end.seq:
            surveyed = unaided._replace(damage=surveyed.damage)
    chain, damage, highest, _ = surveyed
    trusted = chain.writers | {key.raw for key in cell_keys}
    heads = [each.head for each in (*redis.heads, *heartbeats.heads) if each.signer in trusted]
    if lacking := [head.seq for head in heads if chain.lacks(head)]:
        damage = damage or f"a signed head names batch {max(lacking)}, which the log lacks"
    if chain.tip is None:
        damage = damage or "the log has no first record signed by root_key"
    leases = await _recent_leases(connection, chain)
    named = [head.incarnation for head in heads] + [incarnation for incarnation, _ in leases]
    longest_ms = max((lease.length_ms + lease.grace_ms for _, lease in leases), default=0)
    return Survey(chain, damage, max([highest, *named]), longest_ms)


async def unread(
    connection: Connection, lane: Lane, read: Position
) -> AsyncGenerator[Record, None]:
    """Yield a lane's records after `read`, or all of them if the topic has been recreated."""
    topic = Topic(lane)
    start, end = await connection.bus.bounds(topic, connection.partition)
    if start < read.offset <= end:
        previous = log_reader.records(connection, topic, read.offset - 1, read.offset)
        last = [record async for record in previous]
        if last and zlib.crc32(last[0].value) == read.checksum:
            start = read.offset
    async with aclosing(log_reader.records(connection, topic, start, end)) as found:
        async for record in found:
            yield record


async def _read_from(connection: Connection, chain: Chain) -> Survey:
    while True:
        try:
            await log_reader.require_tip_in_log(connection, chain)
            await log_reader.replay(connection, chain)
        except ChainBroken as broken:
            search = IncarnationFinder(connection, broken)
            if (later := await search.look()) is None:
                return Survey(chain, broken.why, search.highest_incarnation)
            chain = later
        else:
            return Survey(chain, None, chain.state.incarnation)


async def _recent_leases(connection: Connection, chain: Chain) -> list[tuple[int, Lease]]:
    """Return recent leases with their incarnations, from any cell key that a root certified."""
    leases = []
    for partition in range(await connection.bus.partitions(Topic.OWNERSHIP)):
        first, end = await connection.bus.bounds(Topic.OWNERSHIP, partition)
        there, start = replace(connection, partition=partition), max(first, end - NOTICES_SEARCHED)
        async for record in log_reader.records(there, Topic.OWNERSHIP, start, end):
            # A new store each time, as one that has seen a newer certificate refuses older ones.
            trust = TrustStore(map(PublicKey, chain.roots), connection.cell)
            with suppress(InvalidInput):
                notice = trust.open(Notice, Purpose.NOTICE, record.value)
                incarnation = tokens.unverified(Certificate, notice.certificate)[1].incarnation
                leases.append((incarnation, trust.token(Lease, notice.lease or "")))
    return leases
