"""What happens because time has passed.

Leases run on cell time. A replica is expired only while the cell can hear, since otherwise its
heartbeats may be waiting unread. The other timers run on heard time, and so pause by themselves.
"""

from collections.abc import Hashable, Iterator
from typing import TypeVar

from coordinator.engine.rules import placement, planned_moves, sessions, tenants
from coordinator.engine.rules.context import RuleContext
from coordinator.engine.rules.priority_queues import DeadlineHeap, SortedIndex
from coordinator.engine.rules.rows import Sandbox
from coordinator.engine.rules.state import State
from coordinator.protocol.enums import Cause, Phase, ReplicaState
from coordinator.protocol.events import Event, ReplicaEnded, ReplicaFellSilent
from coordinator.protocol.timing import Timing

K = TypeVar("K", bound=Hashable)

_CAUSE_OF_ENDING = {
    ReplicaState.EVICTED: Cause.REPLICA_EVICTED,
    ReplicaState.EXPIRED: Cause.REPLICA_EXPIRED,
    ReplicaState.DEAD: Cause.REPLICA_DEAD,
    ReplicaState.LEFT: Cause.REPLICA_LEFT,
}


def due(context: RuleContext, hearing: bool) -> Iterator[list[Event]]:
    """All that is due now. Each list must be applied before the next is asked for."""
    index, now = context.state.index, context.now
    if hearing:
        for replica in _passed(index.lease_ends, now.cell_ms):
            yield [ReplicaEnded(replica=replica, standing=ReplicaState.EXPIRED, deadline_ms=0)]
    for replica in _passed(index.last_heard, now.heard_ms - context.timing.silence_ms):
        yield [ReplicaFellSilent(replica=replica)]
    for count, key in enumerate(_passed(index.releases, now.cell_ms), 1):
        yield _let_go(context, context.state.sandboxes[key])
        if count % placement.MAX_RESERVED == 0:  # so the new owners work while the rest are let go
            yield from placement.recoveries(context)
    if context.timing.recovery_ms is not None:  # a limit that another worker logged is not enough
        for key in _passed(index.recovery_deadlines, now.heard_ms):
            sandbox, cause = context.state.sandboxes[key], Cause.RECOVERY_FAILED
            yield [*sessions.end(context, sandbox, cause), sessions.stopped(sandbox, cause)]
    for key in _passed(index.deadlines, now.heard_ms):
        yield _missed_deadline(context, context.state.sandboxes[key])
    yield from placement.due(context)
    yield from planned_moves.due(context)
    yield from tenants.tidy(context)  # last, so that ending a large workspace delays no other


def any_running(state: State, timing: Timing) -> bool:
    """Say whether anything could become due with no further message."""
    index = state.index
    limited = timing.recovery_ms is not None and index.recovery_deadlines
    return bool(index.lease_ends or index.releases or index.deadlines or index.ending or limited)


def next_due_in_ms(context: RuleContext, hearing: bool) -> int | None:
    """How long until `due` has something new, if no message comes."""
    index, now = context.state.index, context.now
    timers: list[tuple[tuple[int, object] | None, int]] = [(index.releases.first(), now.cell_ms)]
    waits = []
    if hearing:
        timers.append((index.lease_ends.first(), now.cell_ms))
        timers.append((index.deadlines.first(), now.heard_ms))
        timers.append((index.queues.retries.first(), now.heard_ms))
        if context.timing.recovery_ms is not None:
            timers.append((index.recovery_deadlines.first(), now.heard_ms))
        waits = [
            at_ms - now.heard_ms
            for at_ms in planned_moves.next_due_at_ms(context)
            if at_ms > now.heard_ms
        ]
    waits += [first[0] - now_ms for first, now_ms in timers if first]
    return min(waits, default=None)


def _passed(timers: SortedIndex[K, int] | DeadlineHeap[K], now_ms: int) -> Iterator[K]:
    while (first := timers.first()) and first[0] <= now_ms:
        yield first[1]


def _let_go(context: RuleContext, sandbox: Sandbox) -> list[Event]:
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
