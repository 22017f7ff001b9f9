"""How long and how large each benchmark is."""

from dataclasses import dataclass

from coordinator.protocol.timing import DEFAULT_LEASE_MS


@dataclass(frozen=True)
class Effort:
    runs: int
    seconds: float
    """Of one run."""
    warm_up_s: float
    """Kafka's JVM compiles for this long, and takes a core while it does."""
    failovers: int
    failover_sessions: int
    failover_lease_ms: int
    """Only the wait before a failover is timed depends on it."""
    sizes: tuple[int, ...]
    """Of the cells in the test of scale. A tenth of each is active."""
    fleet: int
    churn_s: float


FULL = Effort(
    runs=5,
    seconds=5,
    warm_up_s=90,
    failovers=3,
    failover_sessions=10_000,
    failover_lease_ms=DEFAULT_LEASE_MS,
    sizes=(10_000, 100_000, 1_000_000),
    fleet=1000,
    churn_s=240,
)
QUICK = Effort(
    runs=3,
    seconds=1,
    warm_up_s=6,
    failovers=1,
    failover_sessions=10_000,
    failover_lease_ms=4000,
    sizes=(2000, 20_000),
    fleet=50,
    churn_s=3,
)
