"""Running counts for each replica, pool and workspace."""

from collections import defaultdict
from dataclasses import dataclass, field

from coordinator.engine.rules.priority_queues import K, SortedIndex
from coordinator.engine.rules.queues import PlacementClass
from coordinator.engine.rules.rows import Drain
from coordinator.protocol.enums import Cause, Phase
from coordinator.protocol.values import SandboxKey

Counts = defaultdict[K, int]
"""A `Counter` takes three times as long to change."""


def counts() -> Counts[K]:
    return defaultdict(int)


def add_to(table: Counts[K], key: K, amount: int) -> None:
    """Add to a count, and delete its key when the count reaches zero."""
    table[key] += amount
    if not table[key]:
        del table[key]


@dataclass(slots=True)
class ReplicaTally:
    """Counts of one replica's sessions."""

    serves: list[PlacementClass]
    """The placement classes that it can serve."""
    sessions: dict[SandboxKey, None]
    phases: Counts[Phase] = field(default_factory=counts)
    classes: Counts[PlacementClass] = field(default_factory=counts)
    """Its sessions that are neither being released nor planned to be."""
    leaving: dict[SandboxKey, None] = field(default_factory=dict)
    """Its active sessions that have a plan."""
    arriving: dict[SandboxKey, None] = field(default_factory=dict)
    """Other replicas' active sessions that are planned to move to it."""
    preparing: int = 0
    """Those of `leaving` whose successors are not ready yet."""
    planned_for: tuple[bool, Drain | None] | None = None
    """Its availability and its drain, on which plans depend."""
    last_reserved: int = 0
    stalled: bool = False
    """A reservation failed on this replica, and it has activated none since."""

    @property
    def slots_taken(self) -> int:
        return len(self.sessions) + len(self.arriving)


@dataclass(slots=True)
class PoolTally:
    replicas: dict[str, None] = field(default_factory=dict)
    """The replicas that have not ended."""
    largest: SortedIndex[str, int] = field(default_factory=SortedIndex)
    """The available replicas, largest first: each is ranked by minus its capacity."""
    capacity: int = 0
    phases: Counts[Phase] = field(default_factory=counts)
    running: int = 0
    """Sandboxes that should have a session."""
    over_quota: int = 0
    """Those of `running` that wait on their workspace's quota, and so need no room yet."""
    unserved: int = 0
    """Pending sandboxes that no live replica could serve, however much room it had."""
    recovering: int = 0
    """Recoveries that planned moves wait for: those with priority, unless they are unserved."""
    planned: int = 0
    preparing: int = 0
    """Its sessions that have a plan, and those of them whose successors are not ready yet."""
    changed_at_ms: int = 0
    """About when a replica last joined, ended, or held sessions while it drained."""
    drained_at_ms: int | None = None
    """About when a replica last ended after a drain."""
    balanced_at_ms: int | None = None
    """When a rebalance last found nothing to move."""


@dataclass(slots=True)
class WorkspaceTally:
    phases: Counts[Phase] = field(default_factory=counts)
    waiting: Counts[Cause | None] = field(default_factory=counts)
    unfinished: dict[SandboxKey, None] = field(default_factory=dict)
    """The sandboxes that should run or are suspended."""
    stopped: dict[SandboxKey, None] = field(default_factory=dict)
    sandboxes: int = 0
    """The sandboxes that are admitted and not deleted."""
    sessions: int = 0
    """A recovering sandbox counts too, so that a new one cannot take its place in the quota."""
    by_domain: Counts[str | None] = field(default_factory=counts)
    running: Counts[tuple[str, int]] = field(default_factory=counts)
    """The sandboxes that should have a session, by pool and canary bucket."""
    by_pool: Counts[str] = field(default_factory=counts)
    """The sandboxes that have a session in each pool, or may get one without a new generation."""
    classes: Counts[PlacementClass] = field(default_factory=counts)
    """How many of its sandboxes wait in each placement class."""
