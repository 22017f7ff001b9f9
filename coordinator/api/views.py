"""Convert rows to what the operator's routes show."""

from coordinator.api.bodies import PoolView, ReplicaView, SandboxView, WorkspaceView
from coordinator.api.service import Caller
from coordinator.engine.rules import rows
from coordinator.engine.rules.status import (
    pool_status,
    replica_status,
    sandbox_status,
    workspace_status,
)
from coordinator.engine.rules.tallies import Counts
from coordinator.protocol.enums import Phase


class Views:
    """It is good until the next `await`."""

    def __init__(self, caller: Caller) -> None:
        self._state, self.now_ms = caller.state, caller.cell.follower.wall_ms()
        self.standings = caller.cell.log_index.standings(caller.state)

    def sandbox(self, row: rows.Sandbox) -> SandboxView:
        standing = self.standings.at(row.key, self.now_ms)
        frozen = standing.why if standing and standing.kind == "frozen" else None
        return SandboxView(**dict(sandbox_status(row)), frozen=frozen)

    def replica(self, row: rows.Replica) -> ReplicaView:
        status = replica_status(row, len(self._state.held[row.id]))
        ends_ms = self.standings.lease_ends_ms(row.id)
        left_ms = max(ends_ms - self.now_ms, 0)
        return ReplicaView(**dict(status), lease_left_ms=left_ms, lease_ends_ms=ends_ms)

    def pool(self, name: str) -> PoolView:
        phases = _by_phase(self._state.index.pools[name].phases)
        return PoolView(**dict(pool_status(self._state, name)), phases=phases)

    def workspace(self, name: str) -> WorkspaceView:
        quota = self._state.workspaces[name].terms.quota
        return WorkspaceView(
            **dict(workspace_status(self._state, name)),
            phases=_by_phase(self._state.index.tenants[name].phases),
            sandbox_quota=quota.sandboxes,
            session_quota=quota.sessions,
        )


def _by_phase(counts: Counts[Phase]) -> dict[str, int]:
    return {phase.value: counts.get(phase, 0) for phase in Phase}
