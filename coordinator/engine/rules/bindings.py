"""Choose the pool for a new generation. The workspace decides it, and the caller cannot."""

from coordinator.engine.rules import capacity
from coordinator.engine.rules.context import RuleContext, refuse
from coordinator.engine.rules.rows import bucket_of
from coordinator.engine.rules.state import State
from coordinator.protocol.declaration import Placement
from coordinator.protocol.enums import Reason
from coordinator.protocol.events import Binding
from coordinator.protocol.keys import key_id
from coordinator.protocol.replies import Refusal
from coordinator.protocol.values import SandboxKey

KEY_REVOKED = refuse(Reason.KEY_REVOKED, "that runtime key was revoked")


def pool_for(state: State, key: SandboxKey) -> str:
    return state.workspaces[key.workspace].pool_of(bucket_of(key.id))


def bind(
    context: RuleContext,
    key: SandboxKey,
    runtime_key: bytes | None,
    node: str | None,
    protocol: int,
) -> Binding | Refusal:
    workspace, name = context.state.workspaces[key.workspace].terms, pool_for(context.state, key)
    pool = context.state.pools[name].terms
    if pool.receipts == "required" and runtime_key is None:
        detail = f"pool {name} requires receipts, so give the runtime's public key"
        return refuse(Reason.RUNTIME_KEY_REQUIRED, detail)
    if runtime_key is not None and key_id(runtime_key) in context.state.revoked_keys:
        return KEY_REVOKED
    if pool.placement is Placement.NODE and node is None:
        return refuse(
            Reason.WRONG_PLACEMENT, f"pool {name} is per node, so give the sandbox's node"
        )
    return Binding(
        authority=workspace.authority,
        namespace_uid=workspace.namespace_uid,
        pool=name,
        receipts=pool.receipts == "required",
        protocol=protocol,
        node=node,
    )


def no_room_to_admit(context: RuleContext, workspace: str, binding: Binding) -> Refusal | None:
    state = context.state
    quota = state.workspaces[workspace].terms.quota.sandboxes
    if quota is not None and state.index.tenants[workspace].sandboxes >= quota:
        detail = f"the workspace may have {quota} sandboxes; delete one to admit another"
        return refuse(Reason.QUOTA_EXCEEDED, detail)
    pool = state.pools[binding.pool].terms
    if pool.when_short == "refuse" and capacity.spare(state, binding.pool) < 1:
        detail = (
            f"pool {binding.pool} has no room beyond its failure budget of {pool.failure_budget}"
        )
        return refuse(Reason.NO_CAPACITY, detail)
    return None


def no_room_to_move(context: RuleContext, key: SandboxKey, binding: Binding) -> Refusal | None:
    """Refuse a migration that would stop a running sandbox and leave it waiting for room."""
    placement_class = context.state.index.placement_class(
        binding.pool, key, binding.node, binding.protocol
    )
    if capacity.free_slots(context.state, placement_class, 1) < 1:
        return refuse(Reason.NO_CAPACITY, f"no replica of pool {binding.pool} has room for it")
    return None
