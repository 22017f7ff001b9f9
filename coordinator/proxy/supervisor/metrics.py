"""Export each workspace's use of this replica, and tell placement how busy the replica is."""

import asyncio
import time
from collections.abc import Callable, Iterable, Mapping
from operator import attrgetter

from opentelemetry.metrics import Observation, get_meter

from coordinator import Replica
from coordinator.proxy.supervisor.throttle import Counted, WorkspaceBudget

LOAD_EVERY_S = 2.0

Workspaces = Mapping[str, WorkspaceBudget]

_COUNTERS: dict[Counted, tuple[str, str]] = {
    "requests": ("", "Requests and tunnels that were allowed"),
    "denials": ("", "Requests and tunnels that were refused"),
    "bytes_sent": ("", "Bytes sent to upstreams"),
    "bytes_received": ("", "Bytes passed on to agents"),
    "queue_delay": ("s", "Time spent waiting for a turn, a rate or a limit"),
}
_GAUGES = {"connections": "Agents' open connections", "sessions": "Sandboxes that it serves"}


def export(workspaces: Workspaces, pool: str) -> None:
    """A workspace's series end with its last session on this replica."""

    def observer(
        read: Callable[[WorkspaceBudget], float],
    ) -> list[Callable[..., Iterable[Observation]]]:
        def observe(_options: object) -> Iterable[Observation]:
            # An autoscaler takes a pod with no series for one that it cannot measure.
            found = {budget.name: read(budget) for budget in list(workspaces.values())} or {"": 0}
            return [Observation(v, {"pool": pool, "workspace": name}) for name, v in found.items()]

        return [observe]

    def counted(name: Counted) -> Callable[[WorkspaceBudget], float]:
        return lambda budget: budget.counts[name]

    meter = get_meter("coordinator.proxy")
    for name, (unit, text) in _COUNTERS.items():
        meter.create_observable_counter(
            f"coordinator.proxy.{name}", observer(counted(name)), unit, text
        )
    for gauge, text in _GAUGES.items():
        meter.create_observable_gauge(
            f"coordinator.proxy.{gauge}", observer(attrgetter(gauge)), "", text
        )


async def report_load(replica: Replica, workspaces: Workspaces, full_at: int) -> None:
    """The load is the larger of two shares: of a core, and of `full_at` connections."""
    while True:
        before = time.process_time()
        await asyncio.sleep(LOAD_EVERY_S)
        connections = sum(budget.connections for budget in list(workspaces.values()))
        load = max((time.process_time() - before) / LOAD_EVERY_S, connections / full_at)
        # Never 1, at which even a recovering sandbox would be turned away.
        replica.report_load(min(load, 0.99))
