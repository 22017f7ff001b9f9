"""Choose the healthy sessions to move, for a drain, a rebalance, or the end of a deploy.

Each moves a session only when another replica has room for it, and waits while recoveries are under
way, so planned work never competes with a failure.
"""

from collections import Counter
from collections.abc import Iterator
from itertools import islice

from coordinator.engine.rules import capacity, planned_releases
from coordinator.engine.rules.context import Emitter, RuleContext
from coordinator.engine.rules.queues import RECOVERING, PlacementClass
from coordinator.engine.rules.rows import Drain, Sandbox
from coordinator.engine.rules.state import State
from coordinator.protocol.enums import Cause, Phase
from coordinator.protocol.events import Event, PoolRebalanced

MINUTE_MS = 60_000
SESSIONS_TRIED = 64
REPLICAS_TRIED = 64
DIRECTIVES_SEEN = 2048
SPREAD_BATCH = 4
DEPLOY_MS = 10 * MINUTE_MS
"""For this long after a drained replica has ended, its pool's sessions are spread again."""


def start(context: RuleContext, out: Emitter) -> None:
    """Begin the moves that may begin now."""
    state = context.state
    draining = dict.fromkeys(state.replicas[each].pool for each in state.index.draining)
    for pool in draining | state.index.spreading | state.index.rebalancing:
        if state.index.pools[pool].planned and state.index.pools[pool].recovering:
            _free_slots_for_recoveries(state, out, pool)
    for replica in list(state.index.draining):
        if drain := state.replicas[replica].drain:
            for sandbox in _to_drain(context, replica, drain):
                if not out.has_room:
                    return
                to = _successor(state, sandbox)
                out.emit(planned_releases.move(context, sandbox, Cause.DRAINED, to))
    for pool in list(state.index.spreading):
        _spread(context, out, pool)
    for pool in state.index.rebalancing:
        if out.has_room:
            out.emit(_rebalance(context, pool))


def next_due_at_ms(context: RuleContext) -> Iterator[int]:
    for pool in context.state.index.rebalancing:
        yield _next_rebalance_ms(context, pool)
    for pool in context.state.index.spreading:
        yield _next_spread_ms(context, pool)


def _free_slots_for_recoveries(state: State, out: Emitter, pool: str) -> None:
    """Cancel plans that hold the only slots which a sandbox with no owner could have."""
    index = state.index
    for placement_class in index.queues.by_pool[pool]:
        waiting = index.queues.classes[placement_class].get(RECOVERING)
        acceptable = capacity.acceptable_classes(state, placement_class)
        if waiting and index.candidates.keys().isdisjoint(acceptable):
            replicas = index.members.get(acceptable[-1], ())
            promised = (key for each in replicas for key in index.loads[each].arriving)
            for key in list(islice(promised, min(len(waiting.order), SESSIONS_TRIED))):
                out.emit([planned_releases.cancel(state.sandboxes[key])])


def _to_drain(context: RuleContext, replica: str, drain: Drain) -> list[Sandbox]:
    """A session that its owner has kept when asked is busy, and holds up no other."""
    state, load = context.state, context.state.index.loads[replica]
    latest = islice(reversed(state.directives[replica]), DIRECTIVES_SEEN) if load.leaving else ()
    unanswered = sum(each.kind == "vacate" and each.sandbox.key in load.leaving for each in latest)
    wanted = drain.batch - load.phases[Phase.RELEASING] - load.preparing - unanswered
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
        stays = sandbox.phase is not Phase.RELEASING and key not in load.leaving
        if stays and allowed[placement_class := state.index.class_of(sandbox)]:
            allowed[placement_class] -= 1
            chosen.append(sandbox)
    return chosen


def _share(state: State, replica: str, change: int = 0) -> float:
    """Return the share of its capacity that a replica will use once the planned moves are made."""
    load = state.index.loads[replica]
    return (load.slots_taken - len(load.leaving) + change) / state.replicas[replica].capacity


def _successor(state: State, sandbox: Sandbox) -> str | None:
    """Choose the emptiest replica. Of equals, the newest is the last that a deploy will stop."""

    def rank(replica: str) -> tuple[float, int]:
        return _share(state, replica, 1), -state.replicas[replica].joined_at_ms

    for each in capacity.acceptable_classes(state, state.index.class_of(sandbox)):
        room = islice(state.index.candidates.get(each, ()), REPLICAS_TRIED)
        if others := [replica for _, replica in room if replica != sandbox.owned.replica]:
            return min(others, key=rank)
    return None


def _next_look_ms(context: RuleContext, pool: str) -> int:
    looked_ms = context.state.index.pools[pool].balanced_at_ms
    return 0 if looked_ms is None else looked_ms + context.timing.heartbeat_ms


def _next_spread_ms(context: RuleContext, pool: str) -> int:
    """Wait for a lease with no change of replicas. A move in mid-deploy would be made twice."""
    changed_ms = context.state.index.pools[pool].changed_at_ms
    return max(changed_ms + context.timing.lease_ms, _next_look_ms(context, pool))


def _spread(context: RuleContext, out: Emitter, pool: str) -> None:
    state, index, now_ms = context.state, context.state.index, context.now.connected_ms
    tally = index.pools[pool]
    too_late = now_ms > (tally.drained_at_ms or 0) + DEPLOY_MS
    if too_late or state.level < 2 or state.pools[pool].terms.local:
        del index.spreading[pool]
        return
    if any(state.held[each] for each in index.draining if each in tally.replicas):
        tally.changed_at_ms = now_ms
    if now_ms < _next_spread_ms(context, pool):
        return
    while out.has_room and tally.preparing + tally.recovering < SPREAD_BATCH:
        if events := _even_out(context, pool):
            out.emit(events)
            continue
        tally.balanced_at_ms = now_ms
        settled = all(state.replicas[each].responsive for each in tally.replicas)
        if settled and not (tally.planned or tally.recovering):
            del index.spreading[pool]
        return


def _next_rebalance_ms(context: RuleContext, name: str) -> int:
    pool = context.state.pools[name]
    every_ms = -(-MINUTE_MS // pool.terms.rebalance_per_minute)
    moved_ms = 0 if pool.rebalanced_at_ms is None else pool.rebalanced_at_ms + every_ms
    return max(moved_ms, _next_look_ms(context, name))


def _rebalance(context: RuleContext, pool: str) -> list[Event]:
    tally = context.state.index.pools[pool]
    settled = not (tally.recovering or tally.preparing or tally.phases[Phase.RELEASING])
    if not settled or context.now.connected_ms < _next_rebalance_ms(context, pool):
        return []
    if not (events := _even_out(context, pool)):
        tally.balanced_at_ms = context.now.connected_ms
        return []
    return [PoolRebalanced(pool=pool, rebalanced_at_ms=context.now.connected_ms), *events]


def _even_out(context: RuleContext, pool: str) -> list[Event]:
    """Move a session of the fullest replica, unless that would only reverse the imbalance."""
    state, index = context.state, context.state.index
    available = (replica for _, replica in index.pools[pool].largest)
    if (fullest := max(available, key=lambda each: _share(state, each), default=None)) is None:
        return []
    load = index.loads[fullest]
    for key in islice((key for key in load.sessions if key not in load.leaving), SESSIONS_TRIED):
        sandbox = state.sandboxes[key]
        to = _successor(state, sandbox) if sandbox.phase is Phase.ACTIVE else None
        if to and _share(state, to, 1) <= _share(state, fullest, -1):
            return planned_releases.move(context, sandbox, Cause.REBALANCED, to)
    return []
