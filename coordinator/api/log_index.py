"""Index what the API needs besides the state: recent events, and sandbox ids in order."""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from itertools import islice, takewhile
from typing import NamedTuple

from sortedcontainers import SortedSet

from coordinator.api.bodies import EventView
from coordinator.engine.log.chain import Chain
from coordinator.engine.rules.state import State
from coordinator.protocol import events as e
from coordinator.protocol.records import Batch, RequestInfo
from coordinator.protocol.values import SandboxKey

EVENTS_KEPT = 100_000
_PER_BATCH = 2**20
_OMITTED = (
    *(e.LeaseRenewed, e.LeasesRenewed, e.DirectivesApplied),
    *(e.PolicyStored, e.DeletionsCompacted),
)


class RecentEvent(NamedTuple):
    id: int
    """Made of the batch's number and the event's position, so every API process agrees on it."""
    time_ms: int
    event: e.Event
    actor: str | None = None
    actor_reason: str | None = None

    def view(self, state: State) -> EventView:
        named = ("workspace", "sandbox", "generation", "epoch", "replica", "pool", "message")
        fields = {name: getattr(self.event, name, None) for name in named}
        replica = state.replicas.get(fields["replica"] or "")
        cause = getattr(self.event, "cause", None) or getattr(self.event, "standing", None)
        return EventView.model_validate(
            {"id": str(self.id), "time_ms": self.time_ms, "kind": self.event.kind, **fields}
            | {"replica_name": replica and replica.name, "cause": cause and str(cause)}
            | {"actor": self.actor, "actor_reason": self.actor_reason}
        )


def _said(asked: RequestInfo | None) -> tuple[str | None, str | None]:
    return (asked.actor, asked.reason) if asked else (None, None)


def cursor_after(seq: int) -> int:
    return (seq + 1) * _PER_BATCH - 1


class LogIndex:
    def __init__(self) -> None:
        self._entries: list[RecentEvent] = []
        self._oldest_cursor: int | None = None
        self._keys: SortedSet | None = None
        self._incarnation = 0

    def add(self, chain: Chain, batch: Batch) -> None:
        self._reset_after_recovery(chain.state)
        if self._oldest_cursor is None:
            self._oldest_cursor = cursor_after(batch.seq - 1)
        events = ((event, each.asked) for each in batch.decisions for event in each.events)
        self._entries += [
            RecentEvent(batch.seq * _PER_BATCH + place, batch.time.wall_ms, event, *_said(asked))
            for place, (event, asked) in enumerate(events)
            if not isinstance(event, _OMITTED)
        ]
        if len(self._entries) > EVENTS_KEPT * 1.25:
            self._oldest_cursor = self._entries[-EVENTS_KEPT - 1].id
            del self._entries[:-EVENTS_KEPT]
        if self._keys is not None:
            for key in chain.touched.sandboxes:
                (self._keys.add if key in chain.state.sandboxes else self._keys.discard)(key)

    def holds(self, chain: Chain, cursor: int) -> bool:
        """Return whether every event after `cursor` is still held."""
        self._reset_after_recovery(chain.state)
        end = cursor_after(chain.end.seq)
        return (end if self._oldest_cursor is None else self._oldest_cursor) <= cursor <= end

    def after(
        self, cursor: int, wanted: Callable[[e.Event], bool], limit: int
    ) -> list[RecentEvent]:
        start = bisect_right(self._entries, cursor, key=lambda entry: entry.id)
        later = (self._entries[place] for place in range(start, len(self._entries)))
        return list(islice((entry for entry in later if wanted(entry.event)), limit))

    def latest(self, wanted: Callable[[e.Event], bool], limit: int) -> list[RecentEvent]:
        return list(islice((x for x in reversed(self._entries) if wanted(x.event)), limit))[::-1]

    def all(self) -> list[RecentEvent]:
        return list(self._entries)

    def keys_from(self, state: State, first: SandboxKey, inclusive: bool) -> Iterator[SandboxKey]:
        """Iterate over one workspace's ids in order. Consume it before the next `await`."""
        self._reset_after_recovery(state)
        if self._keys is None:
            self._keys = SortedSet(state.sandboxes)
        ordered = self._keys.irange(first, inclusive=(inclusive, True))
        return takewhile(lambda key: key.workspace == first.workspace, ordered)

    def _reset_after_recovery(self, state: State) -> None:
        """Drop everything after a recovery, which changes rows without events."""
        if state.incarnation != self._incarnation:
            self._entries, self._oldest_cursor, self._keys = [], None, None
            self._incarnation = state.incarnation
