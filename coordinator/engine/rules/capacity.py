"""Count free session slots, less those that moving or recovering sandboxes will need."""

from itertools import islice

from coordinator.engine.rules.queues import ANY_PROTOCOL, RECOVERING, PlacementClass
from coordinator.engine.rules.state import State


def acceptable_classes(state: State, placement_class: PlacementClass) -> list[PlacementClass]:
    """Return the classes whose replicas may serve this class, in order of preference."""
    if state.pools[placement_class.pool].terms.remote_fallback:
        return [placement_class, placement_class._replace(place=None)]
    return [placement_class]


def contention_group(state: State, placement_class: PlacementClass) -> PlacementClass:
    """Return a value that is equal for all classes that could compete for one replica."""
    return acceptable_classes(state, placement_class)[-1]._replace(protocol=ANY_PROTOCOL)


def free_slots(state: State, placement_class: PlacementClass, enough: int) -> int:
    """Count, up to `enough`, the slots that no moving or recovering sandbox may need."""
    index, group = state.index, contention_group(state, placement_class)
    free = -sum(
        count for other, count in index.moving.items() if contention_group(state, other) == group
    )
    if group.place is None:
        free -= index.pools[placement_class.pool].recovering
    elif recovering := index.queues.classes.get(placement_class, {}).get(RECOVERING):
        free -= len(recovering.order)
    for _, replica in index.candidates.get(acceptable_classes(state, placement_class)[-1], ()):
        free += state.replicas[replica].capacity - index.loads[replica].slots_taken
        if free >= enough:
            break
    return min(free, enough)


def all_room_is_promised(state: State, placement_class: PlacementClass) -> bool:
    """Say whether a new sandbox could take a slot that a drained or moved session will need."""
    group = contention_group(state, placement_class)
    contested = (other for other in state.index.moving if contention_group(state, other) == group)
    return any(free_slots(state, other, 1) < 1 for other in contested)


def spare(state: State, pool: str) -> int:
    """Count the slots that would be free if the pool lost as many replicas as its failure
    budget."""
    tally, budget = state.index.pools[pool], state.pools[pool].terms.failure_budget
    lost = -sum(rank for rank, _ in islice(tally.largest, budget))
    return tally.capacity - lost - (tally.running - tally.over_quota)
