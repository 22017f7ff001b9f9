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
from coordinator.protocol.levels import FIRST_LEVEL, LATEST_LEVEL
from coordinator.protocol.records import Position
from coordinator.protocol.trust import TrustStore
from coordinator.replay import log_reader, snapshots
from coordinator.replay.incarnations import IncarnationFinder
from coordinator.transport.connection import Connection
from coordinator.transport.ports import AnyTopic, Record, Topic

NOTICES_SEARCHED = 500


class Survey(NamedTuple):
    chain: Chain
    """The log as far as the surviving records and snapshots reach."""
    damage: str | None
    highest_incarnation: int
    longest_lease_ms: int = 0
    """The longest lease, with its outage grace, that is still on an ownership topic."""
    level: int = FIRST_LEVEL
    """The highest format level that the cell is known to have reached."""


class _SeenLease(NamedTuple):
    incarnation: int
    length_ms: int
    level: int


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
    chain, damage, highest, *_ = surveyed
    trusted = chain.writers | {key.raw for key in cell_keys}
    signed = [each for each in (*redis.heads, *heartbeats.heads) if each.signer in trusted]
    heads = [each.head for each in signed]
    if lacking := [head.seq for head in heads if chain.lacks(head)]:
        damage = damage or f"a signed head names batch {max(lacking)}, which the log lacks"
    if chain.tip is None:
        damage = damage or "the log has no first record signed by root_key"
    leases = await _recent_leases(connection, chain)
    named = [head.incarnation for head in heads] + [each.incarnation for each in leases]
    longest_ms = max((each.length_ms for each in leases), default=0)
    levels = [each.level for each in signed] + [each.level for each in leases]
    # With no trace of the cell, it starts again as a new one would.
    level = max([*levels, *([chain.state.level] if chain.tip else [])], default=LATEST_LEVEL)
    return Survey(chain, damage, max([highest, *named]), longest_ms, level)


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


async def _recent_leases(connection: Connection, chain: Chain) -> list[_SeenLease]:
    """Return recent leases from any cell key that a root certified, each with its outage grace."""
    leases = []
    async for record in _recent_notices(connection):
        # A new store each time, as one that has seen a newer certificate refuses older ones.
        trust = TrustStore(map(PublicKey, chain.roots), connection.cell)
        with suppress(InvalidInput):
            notice = trust.open(Notice, Purpose.NOTICE, record.value)
            incarnation = tokens.unverified(Certificate, notice.certificate)[1].incarnation
            lease = trust.token(Lease, notice.lease or "")
            level = trust.level or FIRST_LEVEL
            leases.append(_SeenLease(incarnation, lease.length_ms + lease.grace_ms, level))
    return leases


async def _recent_notices(connection: Connection) -> AsyncGenerator[Record, None]:
    bus = connection.bus
    topics: list[AnyTopic] = [Topic.OWNERSHIP, *await bus.pool_topics(connection.cell)]
    for topic in topics:
        for partition in range(await bus.partitions(topic)):
            first, end = await bus.bounds(topic, partition)
            there = replace(connection, partition=partition)
            start = max(first, end - NOTICES_SEARCHED)
            async for record in log_reader.records(there, topic, start, end):
                yield record
