"""Make the events that are due because time has passed.

Leases run on cell time. A replica is expired only while the leader is connected, since otherwise
its heartbeats may be waiting unread. The other timers run on connected time, so they pause during
an outage.
"""

from collections.abc import Hashable, Iterator
from typing import TypeVar

from coordinator.engine.rules import (
    idleness,
    placement,
    planned_moves,
    planned_releases,
    sessions,
    tenants,
)
from coordinator.engine.rules.context import Emitter, RuleContext
from coordinator.engine.rules.priority_queues import DeadlineHeap, SortedIndex
from coordinator.engine.rules.rows import Sandbox
from coordinator.engine.rules.state import State
from coordinator.engine.rules.terminations import end_generation
from coordinator.protocol.enums import Cause, Phase, ReplicaState
from coordinator.protocol.events import Event, ReplicaEnded, ReplicaFellSilent
from coordinator.protocol.timing import Timing

K = TypeVar("K", bound=Hashable)

RELEASES_PER_ROUND = 64
_CAUSE_OF_ENDING = {
    ReplicaState.EVICTED: Cause.REPLICA_EVICTED,
    ReplicaState.EXPIRED: Cause.REPLICA_EXPIRED,
    ReplicaState.DEAD: Cause.REPLICA_DEAD,
    ReplicaState.LEFT: Cause.REPLICA_LEFT,
}


def run_due(context: RuleContext, connected: bool, limit: int) -> list[Event]:
    """Decide and apply what is due now, until about `limit` events, and return those events."""
    state, index, now = context.state, context.state.index, context.now
    out = Emitter(state, limit)
    if connected:
        for replica in _passed(out, index.lease_ends, now.cell_ms):
            out.emit([ReplicaEnded(replica=replica, standing=ReplicaState.EXPIRED, deadline_ms=0)])
    for replica in _passed(out, index.last_renewals, now.connected_ms - context.timing.silence_ms):
        out.emit([ReplicaFellSilent(replica=replica)])
    for count, key in enumerate(_passed(out, index.releases, now.cell_ms), 1):
        out.emit(_release(context, state.sandboxes[key]))
        if count % RELEASES_PER_ROUND == 0:  # new owners attach while the rest are released
            placement.place_recoveries(context, out)
    # a deadline in the log applies only while the limit is set
    if context.timing.recovery_ms is not None:
        for key in _passed(out, index.recovery_deadlines, now.connected_ms):
            sandbox, cause = state.sandboxes[key], Cause.RECOVERY_FAILED
            out.emit([*end_generation(context, sandbox, cause), sessions.stopped(sandbox, cause)])
    for key in _passed(out, index.deadlines, now.connected_ms):
        out.emit(_missed_deadline(context, state.sandboxes[key]))
    for key in _passed(out, index.plans, now.connected_ms):
        out.emit(planned_releases.when_due(context, state.sandboxes[key]))
    for key in _passed(out, index.idle_limits, now.wall_ms):
        out.emit(idleness.advice(context, state.sandboxes[key]))
    # Ended workspaces go last, so that stopping a large one delays no other.
    for step in (placement.place_pending, planned_moves.start, tenants.stop_sandboxes):
        if out.has_room:
            step(context, out)
    return out.events


def any_running(state: State, timing: Timing) -> bool:
    """Say whether anything could become due with no further message."""
    index = state.index
    limited = timing.recovery_ms is not None and index.recovery_deadlines
    return bool(index.lease_ends or index.releases or index.deadlines or index.ending or limited)


def next_due_in_ms(context: RuleContext, connected: bool) -> int | None:
    """Return how long until `run_due` has something to do, if no message comes."""
    index, now = context.state.index, context.now
    timers: list[tuple[tuple[int, object] | None, int]] = [(index.releases.first(), now.cell_ms)]
    timers.append((index.idle_limits.first(), now.wall_ms))
    waits = []
    if connected:
        timers.append((index.plans.first(), now.connected_ms))
        timers.append((index.lease_ends.first(), now.cell_ms))
        timers.append((index.deadlines.first(), now.connected_ms))
        timers.append((index.queues.retries.first(), now.connected_ms))
        if context.timing.recovery_ms is not None:
            timers.append((index.recovery_deadlines.first(), now.connected_ms))
        waits = [
            at_ms - now.connected_ms
            for at_ms in planned_moves.next_due_at_ms(context)
            if at_ms > now.connected_ms
        ]
    waits += [first[0] - now_ms for first, now_ms in timers if first]
    return min(waits, default=None)


def _passed(
    out: Emitter, timers: SortedIndex[K, int] | DeadlineHeap[K], now_ms: int
) -> Iterator[K]:
    """Yield the earliest timer while it is due. The caller's events must move or remove it."""
    while out.has_room and (first := timers.first()) and first[0] <= now_ms:
        yield first[1]


def _release(context: RuleContext, sandbox: Sandbox) -> list[Event]:
    if sandbox.phase is Phase.RELEASING:
        return [sessions.released(context, sandbox, sandbox.cause or Cause.HANDED_BACK)]
    owner = context.state.replicas[sandbox.owned.replica]
    cause = _CAUSE_OF_ENDING[context.state.ended[owner.id]]
    if owner.deadline_ms > context.now.cell_ms:
        return sessions.end(context, sandbox, cause)
    return [sessions.released(context, sandbox, cause)]


def _missed_deadline(context: RuleContext, sandbox: Sandbox) -> list[Event]:
    if sandbox.phase is Phase.RESERVED:
        return sessions.end(context, sandbox, Cause.ACTIVATION_TIMED_OUT)
    return sessions.end(context, sandbox, Cause.REVISION_TIMED_OUT)
