"""The sandboxes that wait for an owner, queued so that workspaces can take turns."""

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
    """What a sandbox needs of a replica. The same replicas can serve all sandboxes of a class."""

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
        self.classes: dict[PlacementClass, dict[str, Queue]] = {}
        """Each class's queues, by workspace, with the one whose turn is next first."""
        self.by_pool: defaultdict[str, dict[PlacementClass, None]] = defaultdict(dict)
        self.dirty: dict[PlacementClass, None] = {}
        """The classes for which something has changed since placement last tried them."""
        self.retries: DeadlineHeap[SandboxKey] = DeadlineHeap()
        """Sandboxes that are backing off, by the time at which they join their queue again."""

    def add(
        self, placement_class: PlacementClass, sandbox: Sandbox, arrival: int | None = None
    ) -> None:
        queues = self.classes.setdefault(placement_class, {})
        name = _queue_name(sandbox)
        if name not in queues:
            queues[name] = Queue()
        queues[name].order.set(sandbox.key, sandbox.version if arrival is None else arrival)
        queues[name].by_reason[sandbox.reason][sandbox.key] = None
        self.by_pool[placement_class.pool][placement_class] = self.dirty[placement_class] = None

    def remove(self, placement_class: PlacementClass, sandbox: Sandbox) -> int | None:
        """Take a sandbox out, and return its place in the order of arrival if it had one."""
        self.retries.set(sandbox.key, None)
        queues, name = self.classes.get(placement_class, {}), _queue_name(sandbox)
        arrival = queues[name].order.ranks.get(sandbox.key) if name in queues else None
        if arrival is not None:
            queues[name].order.set(sandbox.key, None)
            del queues[name].by_reason[sandbox.reason][sandbox.key]
            if not queues[name].order:
                del queues[name]
            if not queues:
                del (
                    self.classes[placement_class],
                    self.by_pool[placement_class.pool][placement_class],
                )
                self.dirty.pop(placement_class, None)
        return arrival

    def mark_dirty(self, placement_class: PlacementClass) -> None:
        if placement_class in self.classes:
            self.dirty[placement_class] = None

    def mark_pool_dirty(self, pool: str) -> None:
        self.dirty.update(self.by_pool[pool])


def _queue_name(sandbox: Sandbox) -> str:
    if not sandbox.recovering:
        return sandbox.key.workspace
    # A failing recovery gets a queue apart from its workspace's, because the session quota can
    # block that one. The names cannot clash, as no workspace id has a space.
    return RECOVERING if sandbox.has_priority else f"{sandbox.key.workspace} retries"
