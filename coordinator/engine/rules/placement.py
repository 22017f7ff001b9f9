"""Choose the replica for a pending sandbox, or the reason why there is none.

The candidates are the available replicas of its pool that support its protocol and, in a per-node
or dedicated pool, are on its node or dedicated to it. A candidate's pressure is the larger of its
share of capacity in use and the load that it reports. The least pressure wins, unless a candidate
that is nearly as good is in a failure domain where the workspace has fewer sessions. After a
planned move, the replica that prepared for the sandbox comes first.

Recoveries go first, unless they keep failing. Then workspaces take turns, and each one's sandboxes
go in order of arrival.
"""

from collections import deque
from itertools import islice

from coordinator.engine.rules import sessions
from coordinator.engine.rules.capacity import acceptable_classes, all_room_is_promised
from coordinator.engine.rules.context import Emitter, RuleContext
from coordinator.engine.rules.queues import ANY_PROTOCOL, RECOVERING, PlacementClass
from coordinator.engine.rules.rows import Sandbox
from coordinator.engine.rules.state import State
from coordinator.protocol.enums import Cause, Phase
from coordinator.protocol.events import Event, SandboxBlocked, SessionReserved
from coordinator.protocol.values import SandboxKey, first_count

MAX_RESERVED = 256
"""The most reservations on one replica. More would miss their activation deadlines."""
CANDIDATES = 16
NEARLY_AS_GOOD = 0.1
BLOCKED_AT_ONCE = 256


def place_pending(context: RuleContext, out: Emitter) -> None:
    """Reserve a session for each pending sandbox that can have one, and say why the rest wait."""
    index, queues = context.state.index, context.state.index.queues
    while (retry := queues.retries.first()) and retry[0] <= context.now.connected_ms:
        sandbox = context.state.sandboxes[retry[1]]
        queues.retries.set(sandbox.key, None)
        queues.add(index.class_of(sandbox), sandbox)
    dirty = list(queues.dirty)
    place_recoveries(context, out)
    for placement_class in dirty:
        _round_robin(context, out, placement_class, list(queues.classes.get(placement_class, ())))
        if not out.has_room:
            return
        queues.dirty.pop(placement_class, None)


def place_recoveries(context: RuleContext, out: Emitter) -> None:
    queues = context.state.index.queues
    for placement_class in list(queues.dirty):
        if RECOVERING in queues.classes.get(placement_class, ()):
            _round_robin(context, out, placement_class, [RECOVERING])


def at_once(context: RuleContext, key: SandboxKey) -> list[Event]:
    """Place this sandbox if nothing is ahead of it, so that its command's reply names its owner."""
    sandbox, index = context.state.sandboxes[key], context.state.index
    if (
        sandbox.session
        or sandbox.goal is not Phase.PENDING
        or sandbox.attempts.retry_at_ms is not None
    ):
        return []
    placement_class = index.class_of(sandbox)
    found = _attempt(context, placement_class, sandbox)
    if isinstance(found, Cause):
        return [] if found is sandbox.reason else [_blocked(key, found)]
    queues = index.queues.classes[placement_class]
    alone = len(queues) == 1 and len(next(iter(queues.values())).order) == 1
    return [found] if found and alone and not index.pools[placement_class.pool].recovering else []


def _round_robin(
    context: RuleContext, out: Emitter, placement_class: PlacementClass, names: list[str]
) -> None:
    """Place the first sandbox of each named queue in turn, until none can be placed."""
    queues, turns = context.state.index.queues.classes.get(placement_class, {}), deque(names)
    while turns and out.has_room:
        name = turns.popleft()
        if name not in queues or (first := queues[name].order.first()) is None:
            continue
        sandbox = context.state.sandboxes[first[1]]
        if cause := context.state.ended_workspaces.get(sandbox.key.workspace):
            # Other workspaces wait behind it only in this queue. `stop_sandboxes` does the rest.
            if name == RECOVERING:
                turns.append(name)
                out.emit([sessions.stopped(sandbox, cause)])
            continue
        found = _attempt(context, placement_class, sandbox)
        if isinstance(found, Cause):
            for reason, keys in list(queues[name].by_reason.items()):
                while reason is not found and keys and out.has_room:
                    out.emit([_blocked(key, found) for key in islice(keys, BLOCKED_AT_ONCE)])
        elif found is not None:
            queues[name] = queues.pop(name)
            turns.append(name)
            out.emit([found])


def _blocked(key: SandboxKey, cause: Cause) -> SandboxBlocked:
    return SandboxBlocked(workspace=key.workspace, sandbox=key.id, cause=cause)


def _attempt(
    context: RuleContext, placement_class: PlacementClass, sandbox: Sandbox
) -> SessionReserved | Cause | None:
    """Return a reservation, the reason why the sandbox must wait, or None to try again soon.

    None means that there is room, but earlier reservations or moves must finish first.
    """
    state, workspace = context.state, sandbox.key.workspace
    tenant, quota = state.index.tenants[workspace], state.workspaces[workspace].terms.quota.sessions
    if quota is not None and tenant.sessions >= quota and not sandbox.recovering:
        return Cause.SESSION_QUOTA
    acceptable = acceptable_classes(state, placement_class)
    if state.index.candidates.keys().isdisjoint(acceptable):
        return _why_not(state, acceptable[-1])
    if (
        state.index.moving
        and not sandbox.has_priority
        and all_room_is_promised(state, placement_class)
    ):
        return None
    replica = _choose(state, acceptable, sandbox)
    if replica is None:
        return None
    return SessionReserved(
        workspace=workspace,
        sandbox=sandbox.key.id,
        epoch=max(sandbox.epoch, first_count(state.incarnation)) + 1,
        replica=replica,
        activate_by_ms=context.now.connected_ms + context.timing.activation_ms,
    )


def _why_not(state: State, placement_class: PlacementClass) -> Cause:
    index = state.index
    if placement_class in index.members:
        return Cause.WAITING_FOR_CAPACITY
    if placement_class._replace(protocol=ANY_PROTOCOL) in index.members:
        return Cause.NO_COMPATIBLE_REPLICA
    return (
        Cause.NO_LOCAL_REPLICA if index.pools[placement_class.pool].replicas else Cause.NO_REPLICAS
    )


def _choose(state: State, acceptable: list[PlacementClass], sandbox: Sandbox) -> str | None:
    index, prepared = state.index, sandbox.attempts.prefer
    last_resorts: list[tuple[bool, int, str]] = []
    for each in acceptable:
        if prepared and each in index.candidates and index.candidates[each].rank(prepared):
            return prepared if index.loads[prepared].phases[Phase.RESERVED] < MAX_RESERVED else None
        best: list[tuple[float, str]] = []
        for (pressure, _, last_used), replica in index.candidates.get(each, ()):
            if best and (len(best) == CANDIDATES or pressure > best[0][0] + NEARLY_AS_GOOD):
                break
            load, avoided = index.loads[replica], replica == sandbox.attempts.avoid
            if load.phases[Phase.RESERVED] >= MAX_RESERVED:
                if not (best or load.stalled):
                    return None  # waiting for the best replica keeps the spread even
            elif avoided or (load.stalled and sandbox.attempts.failures):
                # A replica that activates nothing stays least loaded, so would get every retry.
                last_resorts.append((avoided, last_used, replica))
            elif best or (state.replicas[replica].domain and sandbox.cause is not Cause.REBALANCED):
                best.append((pressure, replica))
            else:
                return replica
        if best:
            held = index.tenants[sandbox.key.workspace].by_domain
            return min(best, key=lambda choice: held[state.replicas[choice[1]].domain])[1]
    return min(last_resorts)[2] if last_resorts else None
