"""Index what the API needs besides the state: recent events and standings, and ids in order."""

from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice, takewhile
from typing import NamedTuple

from sortedcontainers import SortedSet

from coordinator.api.bodies import EventView
from coordinator.engine.log.chain import Chain
from coordinator.engine.rules.state import State
from coordinator.ops.timeline.standings import Period, Standings
from coordinator.protocol import events as e
from coordinator.protocol.records import Batch, RequestInfo
from coordinator.protocol.values import SandboxKey

EVENTS_KEPT = PERIODS_KEPT = 100_000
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
    key: str | None = None
    actor: str | None = None
    actor_reason: str | None = None

    def view(self, state: State) -> EventView:
        named = ("workspace", "sandbox", "generation", "epoch", "replica", "pool", "message")
        fields = {name: getattr(self.event, name, None) for name in named}
        replica = state.replicas.get(fields["replica"] or "")
        cause = getattr(self.event, "cause", None) or getattr(self.event, "standing", None)
        key = state.keys.get(self.key or "")
        return EventView.model_validate(
            {"id": str(self.id), "time_ms": self.time_ms, "kind": self.event.kind, **fields}
            | {"replica_name": replica and replica.name, "cause": cause and str(cause)}
            | {"asked_by": f"{key.role} {key.holder}" if key else self.key and f"key {self.key}"}
            | {"actor": self.actor, "actor_reason": self.actor_reason}
        )


def events_of(batch: Batch) -> list[RecentEvent]:
    events = ((event, each.asked) for each in batch.decisions for event in each.events)
    return [
        RecentEvent(batch.seq * _PER_BATCH + place, batch.time.wall_ms, event, *_said(asked))
        for place, (event, asked) in enumerate(events)
        if not isinstance(event, _OMITTED)
    ]


def _said(asked: RequestInfo | None) -> tuple[str | None, str | None, str | None]:
    return (asked.key, asked.actor, asked.reason) if asked else (None, None, None)


def cursor_after(seq: int) -> int:
    return (seq + 1) * _PER_BATCH - 1


class LogIndex:
    def __init__(self) -> None:
        self._entries: list[RecentEvent] = []
        self._oldest_cursor: int | None = None
        self._keys: SortedSet | None = None
        self._state: State | None = None
        self._standings, self._periods, self._began_ms = Standings(), deque[Period](), 0

    def add(self, chain: Chain, batch: Batch) -> None:
        self._follow(chain.state)
        if self._oldest_cursor is None:
            self._oldest_cursor = cursor_after(batch.seq - 1)
        self._entries += events_of(batch)
        self._standings.update(chain.state, chain.touched.sandboxes, chain.touched.replicas)
        if len(self._entries) > EVENTS_KEPT * 1.25:
            self._oldest_cursor = self._entries[-EVENTS_KEPT - 1].id
            del self._entries[:-EVENTS_KEPT]
        if self._keys is not None:
            for key in chain.touched.sandboxes:
                (self._keys.add if key in chain.state.sandboxes else self._keys.discard)(key)

    def holds(self, chain: Chain, cursor: int) -> bool:
        """Return whether every event after `cursor` is still held."""
        self._follow(chain.state)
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

    def standings(self, state: State) -> Standings:
        self._follow(state)
        return self._standings

    def periods(self, state: State) -> tuple[int, list[Period]]:
        """Return the time since which it holds every period that has ended, and those periods."""
        self._follow(state)
        is_full = len(self._periods) == PERIODS_KEPT
        oldest_event_ms = self._entries[0].time_ms if len(self._entries) >= EVENTS_KEPT else 0
        from_ms = self._periods[0].until_ms if is_full else self._began_ms
        return max(from_ms, oldest_event_ms), list(self._periods)

    def keys_from(self, state: State, first: SandboxKey, inclusive: bool) -> Iterator[SandboxKey]:
        """Iterate over one workspace's ids in order. Consume it before the next `await`."""
        self._follow(state)
        if self._keys is None:
            self._keys = SortedSet(state.sandboxes)
        ordered = self._keys.irange(first, inclusive=(inclusive, True))
        return takewhile(lambda key: key.workspace == first.workspace, ordered)

    def _follow(self, state: State) -> None:
        """Start again with each new state, since a snapshot or a recovery brings no events."""
        if state is not self._state:
            self._state, self._entries, self._oldest_cursor, self._keys = state, [], None, None
            self._periods, self._began_ms = deque(maxlen=PERIODS_KEPT), state.time.wall_ms
            self._standings = Standings(self._periods.append)
            self._standings.reset(state)
