"""How long and how large each benchmark is."""

from dataclasses import dataclass

from coordinator.protocol.timing import DEFAULT_LEASE_MS


@dataclass(frozen=True)
class Sizes:
    runs: int
    seconds: float
    """The length of one run."""
    warm_up_s: float
    """Kafka's JVM compiles for this long, and takes a core while it does."""
    failovers: int
    failover_sessions: int
    failover_lease_ms: int
    """Affects only the wait before a failover starts to be timed."""
    cell_sizes: tuple[int, ...]
    """The sandboxes in each cell of the scale benchmark. A tenth of each is active."""
    fleet: int
    deletions: int
    sandboxes_per_cell: int
    """When cells and workers are added together."""


FULL = Sizes(
    runs=5,
    seconds=5,
    warm_up_s=90,
    failovers=3,
    failover_sessions=10_000,
    failover_lease_ms=DEFAULT_LEASE_MS,
    cell_sizes=(10_000, 100_000, 1_000_000),
    fleet=1000,
    deletions=2_000_000,
    sandboxes_per_cell=50_000,
)
QUICK = Sizes(
    runs=3,
    seconds=1,
    warm_up_s=6,
    failovers=1,
    failover_sessions=10_000,
    failover_lease_ms=4000,
    cell_sizes=(2000, 20_000),
    fleet=50,
    deletions=5000,
    sandboxes_per_cell=2000,
)
