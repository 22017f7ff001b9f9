"""End a workspace or an authority, or send a percentage of a workspace to another pool.

Ending a workspace gives each of its replicas one directive, so the bound on revocation holds
however many sessions it has. Its sandboxes' rows are updated afterwards, a batch at a time.
"""

from collections import Counter
from itertools import islice

from coordinator.engine.rules import capacity, removals, sessions
from coordinator.engine.rules.context import Emitter, RuleContext, RuleResult, refuse
from coordinator.engine.rules.rows import Workspace
from coordinator.engine.rules.scopes import first_out_of_scope
from coordinator.engine.rules.terminations import end_generation
from coordinator.protocol import events as e
from coordinator.protocol.commands import SetCanary
from coordinator.protocol.enums import Cause, Reason, Role

STOPPED_AT_ONCE = 1024


def delete_workspace(context: RuleContext, workspace: str) -> list[e.Event]:
    """Delete a workspace, even an unknown one, because this can overtake its declaration."""
    if context.state.ended_workspaces.get(workspace) is Cause.WORKSPACE_DELETED:
        return []
    return [e.WorkspaceEnded(workspace=workspace, cause=Cause.WORKSPACE_DELETED)]


def revoke_authority(context: RuleContext, authority: str) -> list[e.Event]:
    state = context.state
    if authority in state.revoked_authorities:
        return []
    keys = [
        i for i, key in state.keys.items() if (key.role, key.holder) == (Role.AUTHORITY, authority)
    ]
    return [
        e.AuthorityRevoked(authority=authority),
        *(e.KeyRevoked(key=key) for key in keys),
        *(
            e.WorkspaceEnded(workspace=name, cause=Cause.AUTHORITY_REVOKED)
            for name, workspace in state.workspaces.items()
            if workspace.terms.authority == authority and name not in state.ended_workspaces
        ),
    ]


def stop_sandboxes(context: RuleContext, out: Emitter) -> None:
    """Stop the sandboxes of ended workspaces, or delete those of deleted ones."""
    state = context.state
    for workspace in list(state.index.ending):
        tenant, cause = state.index.tenants[workspace], state.ended_workspaces[workspace]
        deleted = cause is Cause.WORKSPACE_DELETED
        for left in (tenant.unfinished, tenant.stopped) if deleted else (tenant.unfinished,):
            while left:
                for key in list(islice(left, STOPPED_AT_ONCE)):
                    sandbox = state.sandboxes[key]
                    gone = removals.deleted(key, cause)
                    final = gone if deleted else sessions.stopped(sandbox, cause)
                    out.emit([*end_generation(context, sandbox, cause), final])
                    if not out.has_room:
                        return
        del state.index.ending[workspace]


def set_canary(context: RuleContext, command: SetCanary) -> RuleResult:
    state = context.state
    old = state.workspaces.get(command.workspace)
    if old is None or command.workspace in state.ended_workspaces:
        return refuse(Reason.UNKNOWN_NAME, "no such workspace is live")
    if command.pool is not None and command.pool not in state.pools:
        return refuse(Reason.UNKNOWN_NAME, f"pool {command.pool} is not declared")
    if command.pool == old.terms.pool:
        return refuse(Reason.WRONG_PLACEMENT, f"pool {command.pool} is the workspace's own")
    new = Workspace(old.terms, command.pool, command.percent if command.pool else 0)
    if command.pool is not None:
        pools = {name: pool.terms for name, pool in state.pools.items()}
        workspaces = {**state.live_workspaces(), command.workspace: new}
        if problem := first_out_of_scope(state, pools, state.authorities, workspaces):
            return refuse(Reason.WRONG_PLACEMENT, problem[1])
    arriving: Counter[str] = Counter()
    for (pool, bucket), count in state.index.tenants[command.workspace].running.items():
        if new.pool_of(bucket) != pool:
            arriving[new.pool_of(bucket)] += count
    for pool, count in arriving.items():
        if count and count > (room := capacity.spare(state, pool)):
            detail = f"{count} running sandboxes would move to pool {pool}"
            return refuse(Reason.NO_CAPACITY, f"{detail}, which has room for {max(room, 0)}")
    if new == old:
        return []
    return [
        e.CanarySet(workspace=command.workspace, pool=new.canary_pool, percent=new.canary_percent)
    ]
