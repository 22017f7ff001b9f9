"""Running counts for each replica, pool and workspace."""

from collections import Counter
from dataclasses import dataclass, field

from coordinator.core.queues import Line
from coordinator.core.ranking import Ranking
from coordinator.model.values import SandboxKey
from coordinator.model.words import Cause, Phase


@dataclass(slots=True)
class Load:
    """One replica's sessions."""

    rooms: list[Line]
    """The lines that it can serve."""
    sessions: dict[SandboxKey, None]
    phases: Counter[Phase] = field(default_factory=Counter)
    lines: Counter[Line] = field(default_factory=Counter)
    last_reserved: int = 0
    stalled: bool = False
    """A reservation failed there, and none has been activated since."""


@dataclass(slots=True)
class PoolTally:
    replicas: dict[str, None] = field(default_factory=dict)
    """Those that have not ended."""
    largest: Ranking[str, int] = field(default_factory=Ranking)
    """The available ones, ranked by minus their capacity."""
    capacity: int = 0
    phases: Counter[Phase] = field(default_factory=Counter)
    running: int = 0
    """Sandboxes that should have a session."""
    held_back: int = 0
    """Those among them that wait on their own workspace's quota, and so need no room yet."""
    recovering: int = 0
    balanced_at_ms: int | None = None
    """When a rebalance last found nothing to move."""


@dataclass(slots=True)
class Tenant:
    phases: Counter[Phase] = field(default_factory=Counter)
    waiting: Counter[Cause | None] = field(default_factory=Counter)
    unfinished: dict[SandboxKey, None] = field(default_factory=dict)
    """Those that should run or are suspended."""
    stopped: dict[SandboxKey, None] = field(default_factory=dict)
    sandboxes: int = 0
    """Admitted, and not deleted."""
    sessions: int = 0
    """A recovering sandbox counts too, so that a newcomer cannot take its place in the quota."""
    by_domain: Counter[str | None] = field(default_factory=Counter)
    running: Counter[tuple[str, int]] = field(default_factory=Counter)
    """Those that should have a session, by pool and bucket."""
    by_pool: Counter[str] = field(default_factory=Counter)
    """Those that have a session there, or may get one without a new generation."""
    lines: Counter[Line] = field(default_factory=Counter)
    """The lines in which it has sandboxes waiting."""
