"""Move healthy sessions off a replica, for a drain or a rebalance.

Both release a session only when another replica has room for it, and both wait while recoveries are
under way, so planned work never competes with a failure.
"""

from collections import Counter
from collections.abc import Iterator

from coordinator.engine.rules import capacity, sessions
from coordinator.engine.rules.context import Emitter, RuleContext
from coordinator.engine.rules.queues import PlacementClass
from coordinator.engine.rules.rows import Drain, Sandbox
from coordinator.protocol.enums import Cause, Phase
from coordinator.protocol.events import Event, PoolRebalanced

MINUTE_MS = 60_000
SESSIONS_TRIED = 64


def start(context: RuleContext, out: Emitter) -> None:
    """Order the release of the sessions that a drain or a rebalance may move now."""
    for replica in list(context.state.index.draining):
        if drain := context.state.replicas[replica].drain:
            for sandbox in _to_drain(context, replica, drain):
                if not out.has_room:
                    return
                out.emit(sessions.end(context, sandbox, Cause.DRAINED))
    for pool in context.state.index.rebalancing:
        if out.has_room:
            out.emit(_rebalance(context, pool))


def next_due_at_ms(context: RuleContext) -> Iterator[int]:
    for pool in context.state.index.rebalancing:
        yield _next_rebalance_ms(context, pool)


def _to_drain(context: RuleContext, replica: str, drain: Drain) -> list[Sandbox]:
    state, load = context.state, context.state.index.loads[replica]
    wanted = drain.batch - load.phases[Phase.RELEASING]
    forced = drain.force_at_ms is not None and drain.force_at_ms <= context.now.connected_ms
    if not forced:
        wanted -= state.index.pools[state.replicas[replica].pool].recovering
    allowed: Counter[PlacementClass] = Counter()
    taken: Counter[PlacementClass] = Counter()
    for placement_class, held in load.classes.items() if wanted > 0 else ():
        group = capacity.contention_group(state, placement_class)
        free = (
            wanted if forced else capacity.free_slots(state, placement_class, wanted) - taken[group]
        )
        allowed[placement_class] = max(min(held, free, wanted - taken.total()), 0)
        taken[group] += allowed[placement_class]
    chosen: list[Sandbox] = []
    for key in load.sessions:
        if len(chosen) == taken.total():
            break
        sandbox = state.sandboxes[key]
        if (
            sandbox.phase is not Phase.RELEASING
            and allowed[placement_class := state.index.class_of(sandbox)]
        ):
            allowed[placement_class] -= 1
            chosen.append(sandbox)
    return chosen


def _next_rebalance_ms(context: RuleContext, name: str) -> int:
    pool, tally = context.state.pools[name], context.state.index.pools[name]
    every_ms = -(-MINUTE_MS // pool.terms.rebalance_per_minute)
    moved_ms = 0 if pool.rebalanced_at_ms is None else pool.rebalanced_at_ms + every_ms
    looked_ms = (
        0 if tally.balanced_at_ms is None else tally.balanced_at_ms + context.timing.heartbeat_ms
    )
    return max(moved_ms, looked_ms)


def _rebalance(context: RuleContext, pool: str) -> list[Event]:
    tally = context.state.index.pools[pool]
    settled = not (tally.recovering or tally.phases[Phase.RELEASING])
    if not settled or context.now.connected_ms < _next_rebalance_ms(context, pool):
        return []
    sandbox = _worth_moving(context, pool)
    if sandbox is None:
        tally.balanced_at_ms = context.now.connected_ms
        return []
    moved = PoolRebalanced(pool=pool, rebalanced_at_ms=context.now.connected_ms)
    return [moved, *sessions.end(context, sandbox, Cause.REBALANCED)]


def _worth_moving(context: RuleContext, pool: str) -> Sandbox | None:
    """Pick a session of the fullest replica, unless moving it would only reverse the imbalance."""
    state, index = context.state, context.state.index

    def share(replica: str, change: int = 0) -> float:
        return (len(index.loads[replica].sessions) + change) / state.replicas[replica].capacity

    fullest = max((replica for _, replica in index.pools[pool].largest), key=share, default=None)
    if fullest is None:
        return None
    for key, _ in zip(index.loads[fullest].sessions, range(SESSIONS_TRIED), strict=False):
        sandbox = state.sandboxes[key]
        room = index.candidates.get(index.class_of(sandbox), ())
        target = next((replica for _, replica in room if replica != fullest), None)
        if target and sandbox.phase is Phase.ACTIVE and share(target, 1) <= share(fullest, -1):
            return sandbox
    return None
