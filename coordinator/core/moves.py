"""The only times that a healthy session is taken from its owner: a drain, and a rebalance.

Both release a session only when it has somewhere to go, and both wait while recoveries are under
way, so planned work never competes with a failure.
"""

from collections import Counter
from collections.abc import Iterator

from coordinator.core import capacity, sessions
from coordinator.core.context import Context
from coordinator.core.queues import Line
from coordinator.core.rows import Drain, Sandbox
from coordinator.model.events import Event, PoolRebalanced
from coordinator.model.words import Cause, Phase

MINUTE_MS = 60_000
SESSIONS_TRIED = 64


def due(cx: Context) -> Iterator[list[Event]]:
    """Each list must be applied before the next is asked for."""
    for replica in list(cx.state.index.draining):
        if drain := cx.state.replicas[replica].drain:
            for sandbox in _to_drain(cx, replica, drain):
                yield sessions.end(cx, sandbox, Cause.DRAINED)
    for pool in cx.state.index.rebalancing:
        if events := _rebalance(cx, pool):
            yield events


def next_due_at_ms(cx: Context) -> Iterator[int]:
    for pool in cx.state.index.rebalancing:
        yield _next_rebalance_ms(cx, pool)


def _to_drain(cx: Context, replica: str, drain: Drain) -> list[Sandbox]:
    state, load = cx.state, cx.state.index.loads[replica]
    wanted = drain.batch - load.phases[Phase.RELEASING]
    forced = drain.force_at_ms is not None and drain.force_at_ms <= cx.now.heard_ms
    if not forced:
        wanted -= state.index.pools[state.replicas[replica].pool].recovering
    allowed: Counter[Line] = Counter()
    taken: Counter[Line] = Counter()
    for line, held in load.lines.items() if wanted > 0 else ():
        group = capacity.rivals(state, line)
        free = wanted if forced else capacity.free_slots(state, line, wanted) - taken[group]
        allowed[line] = max(min(held, free, wanted - taken.total()), 0)
        taken[group] += allowed[line]
    chosen: list[Sandbox] = []
    for key in load.sessions:
        if len(chosen) == taken.total():
            break
        sandbox = state.sandboxes[key]
        if sandbox.phase is not Phase.RELEASING and allowed[line := state.index.line_of(sandbox)]:
            allowed[line] -= 1
            chosen.append(sandbox)
    return chosen


def _next_rebalance_ms(cx: Context, name: str) -> int:
    pool, tally = cx.state.pools[name], cx.state.index.pools[name]
    every_ms = -(-MINUTE_MS // pool.terms.rebalance_per_minute)
    moved_ms = 0 if pool.rebalanced_at_ms is None else pool.rebalanced_at_ms + every_ms
    looked_ms = 0 if tally.balanced_at_ms is None else tally.balanced_at_ms + cx.timing.heartbeat_ms
    return max(moved_ms, looked_ms)


def _rebalance(cx: Context, pool: str) -> list[Event]:
    tally = cx.state.index.pools[pool]
    settled = not (tally.recovering or tally.phases[Phase.RELEASING])
    if not settled or cx.now.heard_ms < _next_rebalance_ms(cx, pool):
        return []
    sandbox = _worth_moving(cx, pool)
    if sandbox is None:
        tally.balanced_at_ms = cx.now.heard_ms
        return []
    moved = PoolRebalanced(pool=pool, rebalanced_at_ms=cx.now.heard_ms)
    return [moved, *sessions.end(cx, sandbox, Cause.REBALANCED)]


def _worth_moving(cx: Context, pool: str) -> Sandbox | None:
    """A session of the fullest replica, if moving it would not just reverse the imbalance."""
    state, index = cx.state, cx.state.index

    def share(replica: str, change: int = 0) -> float:
        return (len(index.loads[replica].sessions) + change) / state.replicas[replica].capacity

    fullest = max((replica for _, replica in index.pools[pool].largest), key=share, default=None)
    if fullest is None:
        return None
    for key, _ in zip(index.loads[fullest].sessions, range(SESSIONS_TRIED), strict=False):
        sandbox = state.sandboxes[key]
        room = index.rooms.get(index.line_of(sandbox), ())
        target = next((replica for _, replica in room if replica != fullest), None)
        if target and sandbox.phase is Phase.ACTIVE and share(target, 1) <= share(fullest, -1):
            return sandbox
    return None
