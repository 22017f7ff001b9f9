"""Convert between `LeaseRenewed` events and their short form, which is most of an idle log."""

from collections.abc import Iterable, Iterator
from itertools import groupby

from coordinator.engine.rules.evolve.invariants import require
from coordinator.engine.rules.rows import short_id
from coordinator.engine.rules.state import State
from coordinator.protocol.events import Event, LeaseRenewed, LeasesRenewed


def shorten(state: State, events: Iterable[Event]) -> Iterator[Event]:
    """Replace each run of routine renewals with one event. `state` is the one after them."""

    def clock_difference(event: Event) -> int | None:
        if not (isinstance(event, LeaseRenewed) and event.leased):
            return None
        unambiguous = len(state.by_short_id[short_id(event.replica)]) == 1
        return event.deadline_ms - event.renewed_at_ms if unambiguous else None

    for difference, run in groupby(events, clock_difference):
        if difference is None:
            yield from run
            continue
        renewals = [event for event in run if isinstance(event, LeaseRenewed)]
        first_ms = renewals[0].renewed_at_ms
        yield LeasesRenewed(
            deadline_ms=first_ms + difference,
            renewed_at_ms=first_ms,
            renewals=tuple(
                (short_id(one.replica), one.heartbeat, one.renewed_at_ms - first_ms, one.load)
                for one in renewals
            ),
        )


def expand(state: State, event: LeasesRenewed) -> Iterator[LeaseRenewed]:
    for short, heartbeat, later_ms, load in event.renewals:
        replicas = state.by_short_id[short]
        require(len(replicas) == 1, "a renewal could be for either of two replicas")
        yield LeaseRenewed(
            replica=replicas[0],
            heartbeat=heartbeat,
            deadline_ms=event.deadline_ms + later_ms,
            renewed_at_ms=event.renewed_at_ms + later_ms,
            leased=True,
            load=load,
        )
