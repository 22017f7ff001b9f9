"""Waiting for a healed cell to settle, with no client's help, and noting where it stands."""

from collections.abc import Callable
from contextlib import suppress

from coordinator.chaos.cast import WORKSPACES
from coordinator.chaos.checker.history import Box, Ending, History
from coordinator.chaos.clients import Clients, plain
from coordinator.errors import Unavailable

LOOKS_PER_LEASE = 8
_MOVING = ("pending", "reserved", "releasing")


async def await_ending(clients: Clients, refresh_spans: Callable[[], object]) -> bool:
    """Whether it settled within the bound."""
    history, clock = clients.history, clients.clock
    history.healed, history.ending = clock.now(), None
    # Whatever passes `check()` after this holds a lease that was issued since the last fault.
    await clock.sleep(history.lease_s)
    while True:
        with suppress(Unavailable):
            history.ending = await look(clients) or history.ending
        refresh_spans()
        if history.ending and _settled(history, history.ending):
            back = [span.since - history.healed for span in history.spans if not span.closed]
            history.recoveries_s.append(max([0, *back]))
            return history.recoveries_s[-1] <= history.recovery_bound_s
        if clock.now() > history.healed + history.recovery_bound_s:
            return False
        await clock.sleep(history.lease_s / LOOKS_PER_LEASE)


async def look(clients: Clients) -> Ending | None:
    """None if the statuses changed while they were being read."""
    projection, reader = clients.connection.projection, next(iter(clients.authorities.values()))
    before = await projection.checkpoint()
    found = {
        Box(name, status.id): status
        for name in WORKSPACES
        for status in await reader.sandboxes(workspace=name)
    }
    after = await projection.checkpoint()
    if not before.ready or before.complete_through != after.complete_through or after.head is None:
        return None
    statuses = {box: plain(status) for box, status in found.items()}
    reasons = {box: status.reason for box, status in found.items()}
    return Ending(clients.clock.now(), after.head, statuses, reasons)


def _settled(history: History, ending: Ending) -> bool:
    statuses = ending.statuses
    active = {(box, status.epoch) for box, status in statuses.items() if status.phase == "active"}
    passing = {(span.box, span.epoch) for span in history.spans if not span.closed}
    return active == passing and not any(status.phase in _MOVING for status in statuses.values())
