"""Compare Redis with a replay of the log, and rebuild Redis from that replay."""

from collections import defaultdict
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from coordinator.engine.log.chain import open_head
from coordinator.engine.rules.state import State
from coordinator.engine.rules.status import replica_status, sandbox_status
from coordinator.errors import Damaged, InvalidInput
from coordinator.ops.audit.scan import LogScan
from coordinator.ops.audit.source import LogSource
from coordinator.protocol.codec import decode, encode
from coordinator.protocol.replies import ReplicaStatus, SandboxStatus
from coordinator.protocol.values import SandboxKey
from coordinator.transport.connection import Connection
from coordinator.transport.ports import (
    HORIZON,
    Checkpoint,
    InPool,
    Projection,
    Write,
    WriteResult,
    scope_of,
)

PAGE = 1000
POLL_S = 0.05
POLICIES_PER_WRITE = 16


class Difference(NamedTuple):
    kind: str
    name: str
    problem: str


async def differences(
    connection: Connection, source: LogSource, scan: LogScan, timeout_s: float
) -> list[Difference]:
    """Return where Redis differs from the log, except in rows that change during the comparison."""
    # Read this first, so that its head cannot be newer than an intact log's end.
    checkpoint = await connection.projection.checkpoint()
    await source.feed(scan)
    scan.finish()
    _require_no_loss(checkpoint, scan)
    checkpoint = await _catch_up(connection, version := scan.state.version, timeout_s)
    found = []
    if not _is_current(checkpoint, version):
        found.append(Difference("redis", "mark", "it is behind the log"))
    state, replicas = scan.state, _replicas(scan.state)
    policies = {
        at for at, doc in _policies(state).items() if await connection.projection.policy(at) != doc
    }
    rows = {key: problem async for key, problem in _sandboxes(connection, state)}
    stored = set((await connection.projection.replicas())[1])

    await source.feed(scan)
    scan.finish()
    state, now = scan.state, _replicas(scan.state)
    for key, problem in rows.items():
        if row := state.sandboxes.get(key):
            unchanged = row.version <= version
        else:
            unchanged = state.tombstones.compacted_at <= version
        if unchanged:
            found.append(Difference("sandbox", "/".join(key), problem))
    for _, digest in policies & {*_policies(state)}:
        found.append(Difference("policy", digest.hex(), "missing or altered"))
    listed = {status.id: status for status in filter(None, map(_read_replica, stored))}
    for name in {*replicas, *listed}:
        busy = state.version > version
        before, after, shown = (_stable_fields(x.get(name), busy) for x in (replicas, now, listed))
        if before == after != shown:
            found.append(Difference("replica", name, "missing, extra or altered"))
    return found


async def repair(
    connection: Connection, redis: Projection, scan: LogScan, timeout_s: float
) -> None:
    """Rewrite Redis from the replayed state. A running leader notices, and finishes the job."""
    state, checkpoint = scan.state, await redis.checkpoint()
    name, seq, after = connection.entropy(8).hex(), scan.chain.end.seq, checkpoint.stamp
    for number, write in enumerate(_writes(state)):
        complete_through = state.version if write.population else None
        stamp, wall_ms = f"{name}.{number}", state.time.wall_ms
        write.after = after
        ready = complete_through is not None
        write.checkpoint = Checkpoint(
            stamp, seq, checkpoint.head, complete_through, ready, wall_ms=wall_ms
        )
        while (result := await redis.write(write)) is not WriteResult.DONE and number == 0:
            write.after = (await redis.checkpoint()).stamp
        if result is not WriteResult.DONE:
            break
        after = stamp
    await _catch_up(connection, state.version, timeout_s)


def _writes(state: State) -> Iterator[Write]:
    yield Write(clear=list(state.workspaces), restart=list(state.pools))
    policies, rows = iter(_policies(state).items()), iter(state.sandboxes.values())
    while documents := list(islice(policies, POLICIES_PER_WRITE)):
        yield Write(policies=dict(documents))
    while some := list(islice(rows, PAGE)):
        yield Write(sandboxes=[(*r.key, r.version, encode(sandbox_status(r))) for r in some])
    replicas = {name: encode(status) for name, status in _replicas(state).items()}
    horizons = state.tombstones.horizons
    markers = [(workspace, HORIZON, version, b"") for workspace, version in horizons.items()]
    population = {name: state.population[name] + (name in horizons) for name in state.workspaces}
    yield Write(sandboxes=markers, replicas=dict(replicas), population=population)


def _policies(state: State) -> dict[InPool[bytes], bytes]:
    used = state.policy_users.in_pool
    return {(scope_of(pool, state.level), d): state.policies[d] for pool, d in used}


async def _sandboxes(connection: Connection, state: State) -> AsyncIterator[tuple[SandboxKey, str]]:
    logged: defaultdict[str, list[str]] = defaultdict(list)
    for key in state.sandboxes:
        logged[key.workspace].append(key.id)
    for workspace in state.workspaces:
        versions, after = dict[str, int](), 0
        while page := (await connection.projection.changed(workspace, after, PAGE))[1]:
            versions.update(page)
            after = page[-1][1]
        names = await connection.projection.ids(workspace) | {*versions}
        names.update(logged[workspace])
        if versions.get(HORIZON) != state.tombstones.horizons.get(workspace):
            yield SandboxKey(workspace, HORIZON), "the version of its last compacted row is wrong"
        remaining = iter(sorted(names - {HORIZON}))
        while some := list(islice(remaining, PAGE)):
            _, stored = await connection.projection.sandboxes(workspace, some)
            for name, data in zip(some, stored, strict=True):
                key = SandboxKey(workspace, name)
                if problem := _compare(state, key, data, versions.get(name)):
                    yield key, problem


def _compare(state: State, key: SandboxKey, data: bytes | None, version: int | None) -> str | None:
    if (row := state.sandboxes.get(key)) is None:
        return "the log has no such sandbox"
    if data is None:
        return "missing"
    try:
        stored, logged = dict(decode(SandboxStatus, data)), dict(sandbox_status(row))
    except InvalidInput:
        return "unreadable"
    wrong = [
        f"{name} is {stored[name]}, not {x}" for name, x in logged.items() if stored[name] != x
    ]
    return "; ".join(wrong) or (None if version == row.version else "missing from the watch index")


def _replicas(state: State) -> dict[str, ReplicaStatus]:
    return {name: replica_status(r, len(state.held[name])) for name, r in state.replicas.items()}


def _read_replica(data: bytes) -> ReplicaStatus | None:
    with suppress(InvalidInput):
        return decode(ReplicaStatus, data)
    return None


def _stable_fields(status: ReplicaStatus | None, busy: bool) -> ReplicaStatus | None:
    """Blank the fields that change too often to compare: the load and, if `busy`, the sessions."""
    return status and status.model_copy(update={"load": None, **({"sessions": 0} if busy else {})})


def _is_current(checkpoint: Checkpoint, version: int) -> bool:
    return checkpoint.ready and (checkpoint.complete_through or 0) >= version


async def _catch_up(connection: Connection, version: int, timeout_s: float) -> Checkpoint:
    give_up = connection.clock.now() + timeout_s
    while (
        not _is_current(checkpoint := await connection.projection.checkpoint(), version)
        and connection.clock.now() < give_up
    ):
        await connection.clock.sleep(POLL_S)
    return checkpoint


def _require_no_loss(checkpoint: Checkpoint, scan: LogScan) -> None:
    """Raise `Damaged` if Redis has proof that the log lost a batch. A repair would erase it."""
    head = open_head(checkpoint.head, scan.chain.cell, scan.chain.writers)
    if head is not None and scan.chain.lacks(head):
        raise Damaged("the log", scan.offset, f"Redis has a signed head for batch {head.seq}")
