"""What happens because time has passed.

Leases run on cell time. A replica is expired only while the cell can hear, since otherwise its
heartbeats may be waiting unread. The other timers run on heard time, and so pause by themselves.
"""

from collections.abc import Hashable, Iterator
from typing import TypeVar

from coordinator.core import moves, placement, sessions, tenants
from coordinator.core.context import Context
from coordinator.core.ranking import Agenda, Ranking
from coordinator.core.rows import Sandbox
from coordinator.core.state import State
from coordinator.model.events import Event, ReplicaEnded, ReplicaFellSilent
from coordinator.model.timing import Timing
from coordinator.model.words import Cause, Phase, Standing

K = TypeVar("K", bound=Hashable)

_CAUSE_OF_ENDING = {
    Standing.EVICTED: Cause.REPLICA_EVICTED,
    Standing.EXPIRED: Cause.REPLICA_EXPIRED,
    Standing.DEAD: Cause.REPLICA_DEAD,
    Standing.LEFT: Cause.REPLICA_LEFT,
}


def due(cx: Context, hearing: bool) -> Iterator[list[Event]]:
    """All that is due now. Each list must be applied before the next is asked for."""
    index, now = cx.state.index, cx.now
    if hearing:
        for replica in _passed(index.lease_ends, now.cell_ms):
            yield [ReplicaEnded(replica=replica, standing=Standing.EXPIRED, deadline_ms=0)]
    for replica in _passed(index.last_heard, now.heard_ms - cx.timing.silence_ms):
        yield [ReplicaFellSilent(replica=replica)]
    for count, key in enumerate(_passed(index.releases, now.cell_ms), 1):
        yield _let_go(cx, cx.state.sandboxes[key])
        if count % placement.MAX_RESERVED == 0:  # so the new owners work while the rest are let go
            yield from placement.recoveries(cx)
    if cx.timing.recovery_ms is not None:  # a limit that another worker logged is not enough
        for key in _passed(index.recovery_deadlines, now.heard_ms):
            sandbox, cause = cx.state.sandboxes[key], Cause.RECOVERY_FAILED
            yield [*sessions.end(cx, sandbox, cause), sessions.stopped(sandbox, cause)]
    for key in _passed(index.deadlines, now.heard_ms):
        yield _missed_deadline(cx, cx.state.sandboxes[key])
    yield from placement.due(cx)
    yield from moves.due(cx)
    yield from tenants.tidy(cx)  # last, so that ending a large workspace delays no other


def any_running(state: State, timing: Timing) -> bool:
    """Say whether anything could become due with no further message."""
    index = state.index
    limited = timing.recovery_ms is not None and index.recovery_deadlines
    return bool(index.lease_ends or index.releases or index.deadlines or index.ending or limited)


def next_due_in_ms(cx: Context, hearing: bool) -> int | None:
    """How long until `due` has something new, if no message comes."""
    index, now = cx.state.index, cx.now
    timers: list[tuple[tuple[int, object] | None, int]] = [(index.releases.first(), now.cell_ms)]
    waits = []
    if hearing:
        timers.append((index.lease_ends.first(), now.cell_ms))
        timers.append((index.deadlines.first(), now.heard_ms))
        timers.append((index.queues.retries.first(), now.heard_ms))
        if cx.timing.recovery_ms is not None:
            timers.append((index.recovery_deadlines.first(), now.heard_ms))
        waits = [at_ms - now.heard_ms for at_ms in moves.next_due_at_ms(cx) if at_ms > now.heard_ms]
    waits += [first[0] - now_ms for first, now_ms in timers if first]
    return min(waits, default=None)


def _passed(timers: Ranking[K, int] | Agenda[K], now_ms: int) -> Iterator[K]:
    while (first := timers.first()) and first[0] <= now_ms:
        yield first[1]


def _let_go(cx: Context, sandbox: Sandbox) -> list[Event]:
    if sandbox.phase is Phase.RELEASING:
        return [sessions.released(cx, sandbox, sandbox.cause or Cause.HANDED_BACK)]
    owner = cx.state.replicas[sandbox.owned.replica]
    cause = _CAUSE_OF_ENDING[cx.state.ended[owner.id]]
    if owner.deadline_ms > cx.now.cell_ms:
        return sessions.end(cx, sandbox, cause)
    return [sessions.released(cx, sandbox, cause)]


def _missed_deadline(cx: Context, sandbox: Sandbox) -> list[Event]:
    if sandbox.phase is Phase.RESERVED:
        return sessions.end(cx, sandbox, Cause.ACTIVATION_TIMED_OUT)
    return sessions.end(cx, sandbox, Cause.REVISION_TIMED_OUT)
