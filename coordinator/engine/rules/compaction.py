"""Choose the deleted sandboxes whose rows have been kept long enough."""

from collections import defaultdict
from itertools import chain, islice

from coordinator.engine.rules.context import RuleContext
from coordinator.protocol.events import DeletionsCompacted, Event

MAX_ROWS_KEPT = 100_000
"""Beyond this many, the oldest are compacted early, so that a burst of deletions is bounded too."""
ROWS_AT_ONCE = 1024
ROUNDS_PER_RETENTION = 60
"""Rows are compacted in rounds, because Redis must be written again in full if it misses one."""


def due(context: RuleContext) -> list[Event]:
    state, retention_ms = context.state, context.timing.deleted_ms
    recent, cutoff_ms = state.tombstones.recent, context.now.wall_ms - retention_ms
    excess, oldest_ms = len(recent) - MAX_ROWS_KEPT, next(iter(recent.values()), cutoff_ms)
    if excess < ROWS_AT_ONCE and cutoff_ms - oldest_ms <= retention_ms // ROUNDS_PER_RETENTION:
        return []
    chosen: defaultdict[str, list[str]] = defaultdict(list)
    for place, (key, deleted_ms) in enumerate(islice(recent.items(), ROWS_AT_ONCE)):
        if place >= excess and deleted_ms > cutoff_ms:
            break
        if state.sandboxes[key].session is None:
            chosen[key.workspace].append(key.id)
    events: list[Event] = []
    for workspace, ids in chosen.items():
        tenant = state.index.tenants[workspace]
        remaining = next((key.id for key in chain(tenant.unfinished, tenant.stopped)), None)
        events.append(
            DeletionsCompacted(workspace=workspace, sandboxes=tuple(ids), refreshed=remaining)
        )
    return events
