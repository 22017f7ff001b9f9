"""Running counts for each replica, pool and workspace."""

from collections import defaultdict
from dataclasses import dataclass, field

from coordinator.engine.rules.priority_queues import K, SortedIndex
from coordinator.engine.rules.queues import PlacementClass
from coordinator.protocol.enums import Cause, Phase
from coordinator.protocol.values import SandboxKey

Counts = defaultdict[K, int]
"""A `Counter` takes three times as long to change."""


def counts() -> Counts[K]:
    return defaultdict(int)


def add_to(table: Counts[K], key: K, amount: int) -> None:
    """For a table whose keys come and go."""
    table[key] += amount
    if not table[key]:
        del table[key]


@dataclass(slots=True)
class ReplicaTally:
    """One replica's sessions."""

    rooms: list[PlacementClass]
    """The lines that it can serve."""
    sessions: dict[SandboxKey, None]
    phases: Counts[Phase] = field(default_factory=counts)
    lines: Counts[PlacementClass] = field(default_factory=counts)
    last_reserved: int = 0
    stalled: bool = False
    """A reservation failed there, and none has been activated since."""


@dataclass(slots=True)
class PoolTally:
    replicas: dict[str, None] = field(default_factory=dict)
    """Those that have not ended."""
    largest: SortedIndex[str, int] = field(default_factory=SortedIndex)
    """The available ones, ranked by minus their capacity."""
    capacity: int = 0
    phases: Counts[Phase] = field(default_factory=counts)
    running: int = 0
    """Sandboxes that should have a session."""
    held_back: int = 0
    """Those among them that wait on their own workspace's quota, and so need no room yet."""
    unserved: int = 0
    """Pending sandboxes that no live replica could serve, however much room it had."""
    recovering: int = 0
    """Recoveries that planned moves wait for: those with priority, unless they are unserved."""
    balanced_at_ms: int | None = None
    """When a rebalance last found nothing to move."""


@dataclass(slots=True)
class WorkspaceTally:
    phases: Counts[Phase] = field(default_factory=counts)
    waiting: Counts[Cause | None] = field(default_factory=counts)
    unfinished: dict[SandboxKey, None] = field(default_factory=dict)
    """Those that should run or are suspended."""
    stopped: dict[SandboxKey, None] = field(default_factory=dict)
    sandboxes: int = 0
    """Admitted, and not deleted."""
    sessions: int = 0
    """A recovering sandbox counts too, so that a newcomer cannot take its place in the quota."""
    by_domain: Counts[str | None] = field(default_factory=counts)
    running: Counts[tuple[str, int]] = field(default_factory=counts)
    """Those that should have a session, by pool and bucket."""
    by_pool: Counts[str] = field(default_factory=counts)
    """Those that have a session there, or may get one without a new generation."""
    lines: Counts[PlacementClass] = field(default_factory=counts)
    """The lines in which it has sandboxes waiting."""
