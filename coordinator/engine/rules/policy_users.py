"""Count the sandboxes that use each policy document, in all, in each pool and in each workspace."""

from coordinator.engine.rules.tallies import Counts, add_to, counts


class PolicyUsers:
    def __init__(self) -> None:
        self.in_cell: Counts[bytes] = counts()
        self.in_pool: Counts[tuple[str, bytes]] = counts()
        self.in_workspace: Counts[tuple[str, bytes]] = counts()
        self.workspace_bytes: Counts[str] = counts()
        """The size of each workspace's distinct documents."""

    def change(self, digest: bytes, size: int, pool: str, workspace: str, sign: int) -> bool:
        """Count one more or one fewer user. Return whether it is the pool's first or last."""
        add_to(self.in_cell, digest, sign)
        add_to(self.in_pool, (pool, digest), sign)
        add_to(self.in_workspace, (workspace, digest), sign)
        at_the_edge = 1 if sign > 0 else 0
        if self.in_workspace.get((workspace, digest), 0) == at_the_edge:
            add_to(self.workspace_bytes, workspace, sign * size)
        return self.in_pool.get((pool, digest), 0) == at_the_edge
