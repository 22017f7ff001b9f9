"""Which replica gets a pending sandbox, or why none does.

The candidates are the available replicas of its pool that speak its protocol and, where the pool is
per node or dedicated, are in its place. The one under least pressure gets it, unless one that is
nearly as good is in a failure domain where the workspace has fewer sessions. Recoveries go first,
unless they keep failing. Then workspaces take turns, each one's sandboxes in order of arrival.
"""

from collections import deque
from collections.abc import Iterator
from itertools import islice

from coordinator.engine.rules import sessions
from coordinator.engine.rules.capacity import promised_away, rooms_for
from coordinator.engine.rules.context import RuleContext
from coordinator.engine.rules.queues import ANY_PROTOCOL, RECOVERING, PlacementClass
from coordinator.engine.rules.rows import Sandbox
from coordinator.engine.rules.state import State
from coordinator.protocol.enums import Cause, Phase
from coordinator.protocol.events import Event, SandboxBlocked, SessionReserved
from coordinator.protocol.values import SandboxKey, first_count

MAX_RESERVED = 256
"""For each replica. More at once would miss their activation deadlines, and start again."""
CANDIDATES = 16
NEARLY_AS_GOOD = 0.1
EXPLAINED_AT_ONCE = 256


def due(context: RuleContext) -> Iterator[list[Event]]:
    """Each list must be applied before the next is asked for."""
    index, queues = context.state.index, context.state.index.queues
    while (retry := queues.retries.first()) and retry[0] <= context.now.heard_ms:
        sandbox = context.state.sandboxes[retry[1]]
        queues.retries.set(sandbox.key, None)
        queues.add(index.line_of(sandbox), sandbox)
    awake = list(queues.awake)
    yield from recoveries(context)
    for line in awake:
        yield from _take_turns(context, line, list(queues.lines.get(line, ())))
        queues.awake.pop(line, None)


def recoveries(context: RuleContext) -> Iterator[list[Event]]:
    queues = context.state.index.queues
    for line in list(queues.awake):
        if RECOVERING in queues.lines.get(line, ()):
            yield from _take_turns(context, line, [RECOVERING])


def at_once(context: RuleContext, key: SandboxKey) -> list[Event]:
    """Place this sandbox if nothing is ahead of it, so that its command's reply names its owner."""
    sandbox, index = context.state.sandboxes[key], context.state.index
    if sandbox.phase is not Phase.PENDING or sandbox.attempts.retry_at_ms is not None:
        return []
    line = index.line_of(sandbox)
    found = _attempt(context, line, sandbox)
    if isinstance(found, Cause):
        return [] if found is sandbox.reason else [_blocked(key, found)]
    queues = index.queues.lines[line]
    alone = len(queues) == 1 and index.queues.length(line) == 1
    return [found] if found and alone and not index.pools[line.pool].recovering else []


def _take_turns(
    context: RuleContext, line: PlacementClass, names: list[str]
) -> Iterator[list[Event]]:
    queues, turns = context.state.index.queues.lines.get(line, {}), deque(names)
    while turns:
        name = turns.popleft()
        if name not in queues or (first := queues[name].order.first()) is None:
            continue
        sandbox = context.state.sandboxes[first[1]]
        if cause := context.state.ended_workspaces.get(sandbox.key.workspace):
            if name == RECOVERING:  # others wait behind it; the rest are left to `tenants.tidy`
                turns.append(name)
                yield [sessions.stopped(sandbox, cause)]
            continue
        found = _attempt(context, line, sandbox)
        if isinstance(found, Cause):
            for reason, keys in list(queues[name].by_reason.items()):
                while reason is not found and keys:
                    yield [_blocked(key, found) for key in islice(keys, EXPLAINED_AT_ONCE)]
        elif found is not None:
            queues[name] = queues.pop(name)
            turns.append(name)
            yield [found]


def _blocked(key: SandboxKey, cause: Cause) -> SandboxBlocked:
    return SandboxBlocked(workspace=key.workspace, sandbox=key.id, cause=cause)


def _attempt(
    context: RuleContext, line: PlacementClass, sandbox: Sandbox
) -> SessionReserved | Cause | None:
    """None means that there is room, but earlier reservations or moves must finish first."""
    state, workspace = context.state, sandbox.key.workspace
    tenant, quota = state.index.tenants[workspace], state.workspaces[workspace].terms.quota.sessions
    if quota is not None and tenant.sessions >= quota and not sandbox.recovering:
        return Cause.SESSION_QUOTA
    rooms = rooms_for(state, line)
    if not any(room in state.index.rooms for room in rooms):
        return _why_not(state, rooms[-1])
    if state.index.moving and not sandbox.has_priority and promised_away(state, line):
        return None
    replica = _choose(state, rooms, sandbox)
    if replica is None:
        return None
    return SessionReserved(
        workspace=workspace,
        sandbox=sandbox.key.id,
        epoch=max(sandbox.epoch, first_count(state.incarnation)) + 1,
        replica=replica,
        activate_by_ms=context.now.heard_ms + context.timing.activation_ms,
    )


def _why_not(state: State, line: PlacementClass) -> Cause:
    index = state.index
    if line in index.members:
        return Cause.WAITING_FOR_CAPACITY
    if line._replace(protocol=ANY_PROTOCOL) in index.members:
        return Cause.NO_COMPATIBLE_REPLICA
    return Cause.NO_LOCAL_REPLICA if index.pools[line.pool].replicas else Cause.NO_REPLICAS


def _choose(state: State, rooms: list[PlacementClass], sandbox: Sandbox) -> str | None:
    index = state.index
    last_resorts: list[tuple[bool, int, str]] = []
    for room in rooms:
        best: list[tuple[float, str]] = []
        for (pressure, _, turn), replica in index.rooms.get(room, ()):
            if best and (len(best) == CANDIDATES or pressure > best[0][0] + NEARLY_AS_GOOD):
                break
            load, avoided = index.loads[replica], replica == sandbox.attempts.avoid
            if load.phases[Phase.RESERVED] >= MAX_RESERVED:
                if not (best or load.stalled):
                    return None  # waiting for it keeps the spread even
            elif avoided or (load.stalled and sandbox.attempts.failures):
                # One that activates nothing stays the least loaded, and would get every retry.
                last_resorts.append((avoided, turn, replica))
            elif best or (state.replicas[replica].domain and sandbox.cause is not Cause.REBALANCED):
                best.append((pressure, replica))
            else:
                return replica
        if best:
            held = index.tenants[sandbox.key.workspace].by_domain
            return min(best, key=lambda choice: held[state.replicas[choice[1]].domain])[1]
    return min(last_resorts)[2] if last_resorts else None
