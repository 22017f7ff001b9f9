"""Comparing Redis with a replay of the log, and rewriting it from one."""

from collections import defaultdict
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from coordinator.audit.reading import Reading
from coordinator.audit.source import Source
from coordinator.core.state import State
from coordinator.core.status import replica_status, sandbox_status
from coordinator.errors import Damaged, InvalidInput
from coordinator.log.chain import open_head
from coordinator.model.codec import decode, encode
from coordinator.model.replies import ReplicaStatus, SandboxStatus
from coordinator.model.values import SandboxKey
from coordinator.transport.connection import Connection
from coordinator.transport.ports import Mark, Projection, Write, Written

PAGE = 1000
POLL_S = 0.05
POLICIES_PER_WRITE = 16


class Difference(NamedTuple):
    kind: str
    name: str
    problem: str


async def differences(
    via: Connection, source: Source, reading: Reading, patience_s: float
) -> list[Difference]:
    """Whatever the cell changes meanwhile is left out."""
    mark = await via.lookups.mark()  # first, so that an honest head is never beyond the log's end
    await source.feed(reading)
    reading.finish()
    _require_no_loss(mark, reading)
    mark = await _catch_up(via, version := reading.state.version, patience_s)
    found = [] if _holds(mark, version) else [Difference("redis", "mark", "it is behind the log")]
    state, replicas = reading.state, _replicas(reading.state)
    policies = {d for d, doc in list(state.policies.items()) if await via.lookups.policy(d) != doc}
    rows = {key: problem async for key, problem in _sandboxes(via, state)}
    stored = set((await via.lookups.replicas())[1])

    await source.feed(reading)
    reading.finish()
    state, now = reading.state, _replicas(reading.state)
    for key, problem in rows.items():
        if key not in state.sandboxes or state.sandboxes[key].version <= version:
            found.append(Difference("sandbox", "/".join(key), problem))
    found += [
        Difference("policy", d.hex(), "missing or altered") for d in policies & {*state.policies}
    ]
    listed = {status.id: status for status in filter(None, map(_read_replica, stored))}
    for name in {*replicas, *listed}:
        before, after, shown = (
            _steady(x.get(name), state.version > version) for x in (replicas, now, listed)
        )
        if before == after != shown:
            found.append(Difference("replica", name, "missing, extra or altered"))
    return found


async def repair(via: Connection, redis: Projection, reading: Reading, patience_s: float) -> None:
    """A leading worker finds that Redis is not as it left it, and takes the rebuilding over."""
    state, mark = reading.state, await redis.mark()
    name, seq, after = via.entropy(8).hex(), reading.chain.end.seq, mark.stamp
    for number, write in enumerate(_writes(state)):
        whole = state.version if write.population else None
        stamp, wall_ms = f"{name}.{number}", state.time.wall_ms
        write.after = after
        write.mark = Mark(stamp, seq, mark.head, whole, whole is not None, wall_ms=wall_ms)
        while (result := await redis.write(write)) is not Written.DONE and number == 0:
            write.after = (await redis.mark()).stamp
        if result is not Written.DONE:
            break
        after = stamp
    await _catch_up(via, state.version, patience_s)


def _writes(state: State) -> Iterator[Write]:
    yield Write(clear=list(state.workspaces), restart=True)
    policies, rows = iter(state.policies.items()), iter(state.sandboxes.values())
    while documents := list(islice(policies, POLICIES_PER_WRITE)):
        yield Write(policies=dict(documents))
    while some := list(islice(rows, PAGE)):
        yield Write(sandboxes=[(*r.key, r.version, encode(sandbox_status(r))) for r in some])
    replicas = {name: encode(status) for name, status in _replicas(state).items()}
    population = {workspace: state.population[workspace] for workspace in state.workspaces}
    yield Write(replicas=dict(replicas), population=population)


async def _sandboxes(via: Connection, state: State) -> AsyncIterator[tuple[SandboxKey, str]]:
    logged: defaultdict[str, list[str]] = defaultdict(list)
    for key in state.sandboxes:
        logged[key.workspace].append(key.id)
    for workspace in state.workspaces:
        versions, after = dict[str, int](), 0
        while page := (await via.lookups.changed(workspace, after, PAGE))[1]:
            versions.update(page)
            after = page[-1][1]
        names = await via.lookups.ids(workspace) | {*versions}
        names.update(logged[workspace])
        remaining = iter(sorted(names))
        while some := list(islice(remaining, PAGE)):
            _, stored = await via.lookups.sandboxes(workspace, some)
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


def _steady(status: ReplicaStatus | None, busy: bool) -> ReplicaStatus | None:
    """Its load can change at every heartbeat, and in a busy cell its sessions can come and go."""
    return status and status.model_copy(update={"load": None, **({"sessions": 0} if busy else {})})


def _holds(mark: Mark, version: int) -> bool:
    return mark.ready and (mark.whole or 0) >= version


async def _catch_up(via: Connection, version: int, patience_s: float) -> Mark:
    give_up = via.clock.now() + patience_s
    while not _holds(mark := await via.lookups.mark(), version) and via.clock.now() < give_up:
        await via.clock.sleep(POLL_S)
    return mark


def _require_no_loss(mark: Mark, reading: Reading) -> None:
    """Redis may be the only witness of a lost tail, and must not be overwritten then."""
    head = open_head(mark.head, reading.chain.cell, reading.chain.writers)
    if head is not None and reading.chain.lacks(head):
        raise Damaged("the log", reading.offset, f"Redis has a signed head for batch {head.seq}")
