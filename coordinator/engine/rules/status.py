"""Convert rows to the statuses that users see."""

from collections.abc import Iterable
from heapq import nsmallest

from msgspec import Struct

from coordinator.engine.rules.capacity import spare
from coordinator.engine.rules.rows import Replica, Sandbox
from coordinator.engine.rules.state import State
from coordinator.protocol.codec import decode, pack
from coordinator.protocol.enums import Cause, Phase, ReplicaState
from coordinator.protocol.keys import PublicKey
from coordinator.protocol.replies import (
    CellStatus,
    KeyStatus,
    PoolStatus,
    ReplicaStatus,
    SandboxStatus,
    WorkspaceStatus,
)

ENTRIES_PER_PAGE = 1000
_ACTIVE = Phase.ACTIVE


class StatusFields(Struct, kw_only=True, omit_defaults=True, gc=False):
    """A `SandboxStatus` to be encoded, which is built in a tenth of the model's time."""

    id: str
    workspace: str
    generation: str | None = None
    phase: Phase
    owner: str | None = None
    epoch: int
    policy_revision: int
    reason: Cause | None = None
    owner_id: str | None = None
    pool: str | None = None
    receipts_waived: bool
    applied_policy_revision: int | None = None
    recovering: bool
    acknowledged: bool
    version: int
    message: str | None = None
    since_ms: int | None = None
    owner_address: str | None = None
    runtime_address: str | None = None
    rejected: bool = False
    labels: dict[str, str] | None = None
    idle_since_ms: int | None = None
    suspend_after_idle: int | None = None
    suspend_advised: bool = False


def sandbox_status(sandbox: Sandbox) -> SandboxStatus:
    return decode(SandboxStatus, encode_status(sandbox))


def encode_status(sandbox: Sandbox) -> bytes:
    return pack(status_fields(sandbox))


def status_fields(sandbox: Sandbox) -> StatusFields:
    (workspace, name), admission, revision = sandbox.key, sandbox.admission, sandbox.revision
    status = StatusFields(
        id=name,
        workspace=workspace,
        generation=sandbox.generation,
        phase=sandbox.goal,
        epoch=sandbox.epoch,
        policy_revision=revision.policy_revision,
        reason=sandbox.reason,
        pool=admission.pool if admission else None,
        receipts_waived=admission is not None and not admission.receipts,
        applied_policy_revision=sandbox.applied_policy_revision,
        recovering=sandbox.attempts.recover_by_ms is not None,
        acknowledged=False,
        version=sandbox.version,
        since_ms=sandbox.since_ms,
        runtime_address=sandbox.runtime_address,
        suspend_after_idle=sandbox.suspend_after_idle,
    )
    if session := sandbox.session:
        status.phase, status.owner_address = session.phase, session.replica_address
        status.owner, status.owner_id = session.replica_name, session.replica
        status.acknowledged = session.phase is _ACTIVE and session.acknowledged == revision.number
        if activity := session.activity:
            status.idle_since_ms = activity.idle_since_ms
            status.suspend_advised = activity.advised_s is not None
    if sandbox.message:
        status.message, status.rejected = sandbox.message
    if sandbox.labels:
        status.labels = dict(sandbox.labels)
    return status


def replica_status(replica: Replica, sessions: int) -> ReplicaStatus:
    if replica.ended:
        standing = replica.ended
    elif replica.drain:
        standing = ReplicaState.DRAINING if sessions else ReplicaState.DRAINED
    elif replica.cordoned:
        standing = ReplicaState.CORDONED
    else:
        standing = ReplicaState.LIVE if replica.responsive else ReplicaState.SILENT
    return ReplicaStatus(
        id=replica.id,
        name=replica.name,
        pool=replica.pool,
        state=standing.value,
        sessions=sessions,
        capacity=replica.capacity,
        load=replica.load,
        domain=replica.domain,
        node=replica.node,
        address=replica.address,
    )


def pool_status(state: State, name: str) -> PoolStatus:
    terms, tally, room = state.pools[name].terms, state.index.pools[name], spare(state, name)
    # A dedicated pool with standbys needs two replicas for each sandbox.
    short = room < (tally.running if terms.standby else 0)
    unserved = tally.unserved or (tally.phases[Phase.PENDING] and not tally.capacity)
    return PoolStatus(
        name=name,
        placement=terms.placement.value,
        health="degraded" if short or unserved else "ok",
        replicas=len(tally.replicas),
        capacity=tally.capacity,
        sessions=sum(tally.phases[p] for p in (Phase.RESERVED, Phase.ACTIVE, Phase.RELEASING)),
        pending=tally.phases[Phase.PENDING],
        spare=room,
    )


def workspace_status(state: State, name: str) -> WorkspaceStatus:
    workspace, tenant = state.workspaces[name], state.index.tenants[name]
    return WorkspaceStatus(
        id=name,
        state=str(state.ended_workspaces.get(name, "live")),
        authority=workspace.terms.authority,
        pool=workspace.terms.pool,
        canary_pool=workspace.canary_pool,
        canary_percent=workspace.canary_percent,
        sandboxes=tenant.sandboxes,
        sessions=tenant.sessions,
    )


def key_status(state: State, name: str) -> KeyStatus:
    key = state.keys[name]
    text = str(PublicKey(key.raw))
    return KeyStatus(id=name, role=key.role.value, holder=key.holder, key=text, serial=key.serial)


def cell_status(
    state: State, after: tuple[str, str] | None = None
) -> tuple[CellStatus, tuple[str, str] | None]:
    """Return the page of keys, pools and workspaces after `after`, and where the next begins.

    At level 1 there is one page, because a client of that level would not ask for another.
    """
    tables: dict[str, Iterable[str]]
    tables = {"key": state.keys, "pool": state.pools, "workspace": state.workspaces}
    start = after or ("", "")
    later = [(kind, name) for kind in tables for name in tables[kind] if (kind, name) > start]
    page = nsmallest(ENTRIES_PER_PAGE if state.level >= 2 else len(later), later)
    status = CellStatus(
        pools=tuple(pool_status(state, name) for kind, name in page if kind == "pool"),
        workspaces=tuple(workspace_status(state, n) for kind, n in page if kind == "workspace"),
        keys=tuple(key_status(state, name) for kind, name in page if kind == "key"),
    )
    return status, page[-1] if len(page) < len(later) else None
