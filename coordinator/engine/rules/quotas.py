"""The limits that keep one workspace from filling every worker's memory. They begin at level 2."""

from coordinator.engine.rules.context import RuleContext, refuse
from coordinator.protocol.enums import Reason
from coordinator.protocol.replies import Refusal

DEFAULT_UNSEEN_REMOVALS = 100_000
DEFAULT_POLICY_BYTES = 256 * 1024 * 1024


def no_room_for_unseen(context: RuleContext, workspace: str) -> Refusal | None:
    """Refuse to remember one more removal of something that was never admitted."""
    state = context.state
    declared = state.workspaces[workspace].terms.quota.unseen_removals
    limit = _limit(context, declared, DEFAULT_UNSEEN_REMOVALS)
    if limit is None or state.tombstones.unseen.get(workspace, 0) < limit:
        return None
    return refuse(
        Reason.QUOTA_EXCEEDED,
        f"it was never admitted, and the workspace has made its {limit} removals of that kind, so "
        "nothing was recorded; an operator can raise quota.unseen_removals",
    )


def no_room_for_policy(
    context: RuleContext, workspace: str, size: int, digest: bytes, replaced: bytes | None
) -> Refusal | None:
    state, users = context.state, context.state.policy_users
    declared = state.workspaces[workspace].terms.quota.policy_bytes
    limit = _limit(context, declared, DEFAULT_POLICY_BYTES)
    if limit is None or (workspace, digest) in users.in_workspace:
        return None
    if replaced is not None and users.in_workspace[workspace, replaced] == 1:
        size -= len(state.policies[replaced])
    if size <= 0 or users.workspace_bytes.get(workspace, 0) + size <= limit:
        return None
    return refuse(
        Reason.QUOTA_EXCEEDED,
        f"the workspace's distinct policies may total {limit} bytes; share documents between "
        "sandboxes, delete some, or have an operator raise quota.policy_bytes",
    )


def _limit(context: RuleContext, declared: int | str | None, default: int) -> int | None:
    # A recovery applies again what may have been acknowledged, so nothing may stand in its way.
    if context.state.level < 2 or context.recovering or isinstance(declared, str):
        return None
    return default if declared is None else declared
