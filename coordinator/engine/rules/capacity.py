"""How much room there is, once what has been promised is set aside."""

from itertools import islice

from coordinator.engine.rules.queues import ANY_PROTOCOL, RECOVERING, PlacementClass
from coordinator.engine.rules.state import State


def rooms_for(state: State, line: PlacementClass) -> list[PlacementClass]:
    """Where a line's sandboxes may go, in order of preference."""
    if state.pools[line.pool].terms.remote_fallback:
        return [line, line._replace(place=None)]
    return [line]


def rivals(state: State, line: PlacementClass) -> PlacementClass:
    """The same value for all lines that could compete for one replica."""
    return rooms_for(state, line)[-1]._replace(protocol=ANY_PROTOCOL)


def free_slots(state: State, line: PlacementClass, enough: int) -> int:
    """Room for this line that no moving or recovering sandbox may need, counted up to `enough`."""
    index, group = state.index, rivals(state, line)
    free = -sum(count for other, count in index.moving.items() if rivals(state, other) == group)
    if group.place is None:
        free -= index.pools[line.pool].recovering
    elif recovering := index.queues.lines.get(line, {}).get(RECOVERING):
        free -= len(recovering.order)
    for _, replica in index.rooms.get(rooms_for(state, line)[-1], ()):
        free += state.replicas[replica].capacity - len(index.loads[replica].sessions)
        if free >= enough:
            break
    return min(free, enough)


def promised_away(state: State, line: PlacementClass) -> bool:
    """Whether a newcomer could take the slot for which a healthy session is being released."""
    group = rivals(state, line)
    contested = (other for other in state.index.moving if rivals(state, other) == group)
    return any(free_slots(state, other, 1) < 1 for other in contested)


def spare(state: State, pool: str) -> int:
    """Room that would be left if the pool lost as many replicas as its failure budget."""
    tally, budget = state.index.pools[pool], state.pools[pool].terms.failure_budget
    lost = -sum(rank for rank, _ in islice(tally.largest, budget))
    return tally.capacity - lost - (tally.running - tally.held_back)
