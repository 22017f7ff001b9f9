"""Check which workspaces a pool may serve. The shared placements differ only in these rules."""

from collections import defaultdict
from collections.abc import Mapping

from coordinator.engine.rules.rows import Workspace
from coordinator.engine.rules.state import State
from coordinator.protocol.declaration import AuthorityTerms, Placement, PoolTerms


def first_out_of_scope(
    state: State,
    pools: Mapping[str, PoolTerms],
    authorities: Mapping[str, AuthorityTerms],
    workspaces: Mapping[str, Workspace],
) -> tuple[str, str] | None:
    """Return the first of these live workspaces that one of its pools may not serve, and why."""
    tenants: defaultdict[str, list[str]] = defaultdict(list)
    for name, workspace in workspaces.items():
        bound = {workspace.terms.pool, workspace.canary_pool or workspace.terms.pool}
        # A pool still serves a workspace for as long as a sandbox of it could run there.
        lingering = {pool for pool, count in state.index.tenants[name].by_pool.items() if count}
        authority = workspace.terms.authority
        for pool in sorted(bound | lingering):
            tenants[pool].append(name)
            group = authorities[authority].group
            if why := _why_not(pools[pool], tenants[pool], authority, group):
                return name, f"pool {pool} {why}"
    return None


def _why_not(pool: PoolTerms, tenants: list[str], authority: str, group: str | None) -> str | None:
    if pool.placement is Placement.BROKER and authority != pool.broker:
        return f"serves only broker {pool.broker}, not authority {authority}"
    if pool.placement is Placement.GATEWAY_GROUP and group != pool.group:
        return f"serves only gateway group {pool.group}, which authority {authority} is not in"
    if len(tenants) == 1 or pool.placement is Placement.DEDICATED:
        return None
    if pool.placement is Placement.WORKSPACE:
        return f"serves one workspace, so it cannot serve both {tenants[0]} and {tenants[-1]}"
    if not pool.accept_cross_workspace:
        both = f"{tenants[0]} and {tenants[-1]}"
        return f"would hold {both} in one process; set accept_cross_workspace to allow that"
    return None
