"""Wait for a cell to recover after the faults, with no more commands, and read its final state."""

from collections.abc import Callable
from contextlib import suppress

from coordinator.chaos.checker.history import FinalState, History, SandboxRef
from coordinator.chaos.clients import Clients, to_status
from coordinator.chaos.tenants import WORKSPACES
from coordinator.errors import Unavailable

POLLS_PER_LEASE = 8
_MOVING = ("pending", "reserved", "releasing")


async def await_recovery(clients: Clients, refresh_spans: Callable[[], object]) -> bool:
    """Wait until the cell has settled, and return whether it did so within the bound."""
    history, clock = clients.history, clients.clock
    history.healed, history.final_state = clock.now(), None
    # Whatever passes `check()` after this holds a lease that was issued since the last fault.
    await clock.sleep(history.lease_s)
    while True:
        with suppress(Unavailable):
            history.final_state = await read_final_state(clients) or history.final_state
        refresh_spans()
        if history.final_state and _settled(history, history.final_state):
            back = [span.since - history.healed for span in history.spans if not span.closed]
            history.recoveries_s.append(max([0, *back]))
            return history.recoveries_s[-1] <= history.recovery_bound_s
        if clock.now() > history.healed + history.recovery_bound_s:
            return False
        await clock.sleep(history.lease_s / POLLS_PER_LEASE)


async def read_final_state(clients: Clients) -> FinalState | None:
    """Read every status from Redis. Return None if they changed during the read."""
    projection, reader = clients.connection.projection, next(iter(clients.authorities.values()))
    before = await projection.checkpoint()
    found = {
        SandboxRef(name, status.id): status
        for name in WORKSPACES
        for status in await reader.sandboxes(workspace=name)
    }
    after = await projection.checkpoint()
    if not before.ready or before.complete_through != after.complete_through or after.head is None:
        return None
    statuses = {sandbox: to_status(status) for sandbox, status in found.items()}
    reasons = {sandbox: status.reason for sandbox, status in found.items()}
    rejected = frozenset(sandbox for sandbox, status in found.items() if status.rejected)
    return FinalState(clients.clock.now(), after.head, statuses, reasons, rejected)


def _settled(history: History, final_state: FinalState) -> bool:
    statuses = {k: one for k, one in final_state.statuses.items() if k not in final_state.rejected}
    active = {(ref, status.epoch) for ref, status in statuses.items() if status.phase == "active"}
    passing = {(span.sandbox, span.epoch) for span in history.spans if not span.closed}
    is_spreading = bool(history.deploys) and "rebalanced" in final_state.reasons.values()
    is_moving = is_spreading or any(status.phase in _MOVING for status in statuses.values())
    return active == passing and not is_moving
