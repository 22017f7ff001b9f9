"""Rows as their users see them."""

from coordinator.core.rows import Replica, Sandbox
from coordinator.model.replies import ReplicaStatus, SandboxStatus
from coordinator.model.words import Cause, Phase, Standing


def sandbox_status(sandbox: Sandbox) -> SandboxStatus:
    session, admission, phase = sandbox.session, sandbox.admission, sandbox.phase
    reason = sandbox.cause
    if phase is Phase.PENDING and sandbox.search.retry_at_ms is None:
        reason = Cause.WAITING_FOR_CAPACITY
    return SandboxStatus(
        id=sandbox.key.id,
        workspace=sandbox.key.workspace,
        generation=sandbox.generation,
        phase=phase,
        owner=session.replica_name if session else None,
        epoch=sandbox.epoch,
        policy_revision=sandbox.revision.policy_revision,
        reason=reason.value if reason else None,
        owner_id=session.replica if session else None,
        pool=admission.pool if admission else None,
        receipts_waived=admission is not None and not admission.receipts,
        applied_policy_revision=sandbox.applied_policy_revision,
        acknowledged=phase is Phase.ACTIVE
        and sandbox.owned.acknowledged == sandbox.revision.number,
        version=sandbox.version,
    )


def replica_status(replica: Replica, sessions: int) -> ReplicaStatus:
    if replica.ended:
        standing = replica.ended
    elif replica.draining:
        standing = Standing.DRAINING if sessions else Standing.DRAINED
    else:
        standing = Standing.LIVE if replica.responsive else Standing.SILENT
    return ReplicaStatus(
        id=replica.id,
        name=replica.name,
        pool=replica.pool,
        state=standing.value,
        sessions=sessions,
        capacity=replica.capacity,
    )
