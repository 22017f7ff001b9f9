"""The sandboxes that wait for an owner, grouped so that tenants can take turns."""

from collections import defaultdict
from typing import NamedTuple

from coordinator.engine.rules.priority_queues import DeadlineHeap
from coordinator.engine.rules.rows import Sandbox
from coordinator.protocol.enums import Cause
from coordinator.protocol.values import SandboxKey

ANY_PROTOCOL = 0
RECOVERING = ""
"""Names the one queue of recoveries that have priority, which is served before the workspaces'."""


class PlacementClass(NamedTuple):
    """Sandboxes that the same replicas can serve."""

    pool: str
    place: str | SandboxKey | None
    """A node, a dedicated replica's sandbox, or None for anywhere in the pool."""
    protocol: int


class Queue:
    def __init__(self) -> None:
        self.order: DeadlineHeap[SandboxKey] = DeadlineHeap()
        self.by_reason: defaultdict[Cause | None, dict[SandboxKey, None]] = defaultdict(dict)


class Queues:
    def __init__(self) -> None:
        self.lines: dict[PlacementClass, dict[str, Queue]] = {}
        """Each line's queues, by workspace, with the one whose turn is next first."""
        self.by_pool: defaultdict[str, dict[PlacementClass, None]] = defaultdict(dict)
        self.awake: dict[PlacementClass, None] = {}
        """Lines for which something has changed since they were last tried."""
        self.retries: DeadlineHeap[SandboxKey] = DeadlineHeap()
        """Sandboxes that are backing off. They join their line when that time comes."""

    def add(self, line: PlacementClass, sandbox: Sandbox, ticket: int | None = None) -> None:
        queues = self.lines.setdefault(line, {})
        name = _queue_name(sandbox)
        if name not in queues:
            queues[name] = Queue()
        queues[name].order.set(sandbox.key, sandbox.version if ticket is None else ticket)
        queues[name].by_reason[sandbox.reason][sandbox.key] = None
        self.by_pool[line.pool][line] = self.awake[line] = None

    def remove(self, line: PlacementClass, sandbox: Sandbox) -> int | None:
        """Returns its place in the order of arrival, if it had one."""
        self.retries.set(sandbox.key, None)
        queues, name = self.lines.get(line, {}), _queue_name(sandbox)
        ticket = queues[name].order.ranks.get(sandbox.key) if name in queues else None
        if ticket is not None:
            queues[name].order.set(sandbox.key, None)
            del queues[name].by_reason[sandbox.reason][sandbox.key]
            if not queues[name].order:
                del queues[name]
            if not queues:
                del self.lines[line], self.by_pool[line.pool][line]
                self.awake.pop(line, None)
        return ticket

    def wake(self, line: PlacementClass) -> None:
        if line in self.lines:
            self.awake[line] = None

    def wake_pool(self, pool: str) -> None:
        self.awake.update(self.by_pool[pool])

    def length(self, line: PlacementClass) -> int:
        return sum(len(queue.order) for queue in self.lines.get(line, {}).values())


def _queue_name(sandbox: Sandbox) -> str:
    if not sandbox.recovering:
        return sandbox.key.workspace
    # Apart from the workspace's own queue, whose first sandbox may be held back by the quota.
    # No workspace id has a space.
    return RECOVERING if sandbox.has_priority else f"{sandbox.key.workspace} retries"
