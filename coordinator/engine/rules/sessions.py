"""The rules by which a session becomes active, and by which it ends.

A session that was never activated has never passed `check()`, so it can be withdrawn at once. An
active one is released only when its owner confirms, when every lease that could cover it has run
out, or when an operator attests that the owner is dead.

A running sandbox that loses an active owner is recovering: it is frozen, and waits for the next
owner for as long as that takes. Only where an operator has set `recovery_ms` is it stopped instead,
that long after the owner's last renewal. A failed candidate never extends that limit.
"""

from typing import TypedDict

from msgspec.structs import replace

from coordinator.engine.rules.context import RuleContext, RuleResult, refuse
from coordinator.engine.rules.rows import OwnerMessage, Replica, Sandbox
from coordinator.errors import InvalidInput
from coordinator.protocol import reports as r
from coordinator.protocol import tokens
from coordinator.protocol.claims import Receipt
from coordinator.protocol.enums import Cause, Phase, Reason
from coordinator.protocol.events import (
    NO_DEADLINE,
    Event,
    GenerationStopped,
    ProgramPinned,
    ReleaseOrdered,
    RevisionAcknowledged,
    SessionActivated,
    SessionExplained,
    SessionReleased,
)
from coordinator.protocol.keys import PublicKey
from coordinator.protocol.program_pins import agrees
from coordinator.protocol.replies import Refusal
from coordinator.protocol.values import AboutSession

FIRST_RETRY_MS = 100
MAX_RETRY_MS = 30_000

_NOTHING_TO_RECOVER = {
    Cause.SUSPENDED,
    Cause.RESTARTED,
    Cause.REVOKED,
    Cause.DELETED,
    Cause.MIGRATED,
    Cause.WORKSPACE_DELETED,
    Cause.AUTHORITY_REVOKED,
    Cause.RUNTIME_GONE,
    Cause.RECOVERY_FAILED,
}
_FAILURES = {
    Cause.ACTIVATION_TIMED_OUT,
    Cause.REVISION_TIMED_OUT,
    Cause.RECEIPT_REFUSED,
    Cause.HANDED_BACK,
    Cause.POLICY_REJECTED,
}


class Names(TypedDict):
    workspace: str
    sandbox: str
    epoch: int
    replica: str


def names(sandbox: Sandbox) -> Names:
    workspace, sandbox_id = sandbox.key
    replica = sandbox.owned.replica
    return Names(workspace=workspace, sandbox=sandbox_id, epoch=sandbox.epoch, replica=replica)


def end(context: RuleContext, sandbox: Sandbox, cause: Cause) -> list[Event]:
    """Withdraw a reservation, or order the release of an active session."""
    if sandbox.phase is Phase.RESERVED:
        return [released(context, sandbox, cause)]
    if sandbox.phase is Phase.ACTIVE:
        # A later lease is usable only after the drop directive, so it cannot cover this session.
        deadline_ms = context.state.replicas[sandbox.owned.replica].deadline_ms
        return [ReleaseOrdered(**names(sandbox), cause=cause, deadline_ms=deadline_ms)]
    return []


def released(
    context: RuleContext, sandbox: Sandbox, cause: Cause, said: OwnerMessage | None = None
) -> SessionReleased:
    """Release a session whose owner can no longer act, with the back-off for the next attempt."""
    if cause in _NOTHING_TO_RECOVER:
        return SessionReleased(**names(sandbox), cause=cause, message=said.text if said else None)
    session, attempts, connected_ms = sandbox.owned, sandbox.attempts, context.now.connected_ms
    failures, recover_by_ms = attempts.failures, attempts.recover_by_ms
    if session.activated_at_ms is not None:
        recover_by_ms = _recovery_deadline(context, context.state.replicas[session.replica])
        if connected_ms - session.activated_at_ms > context.timing.lease_ms:
            failures = 0
    retry_at_ms = None
    if cause in _FAILURES:
        failures, said = failures + 1, said or sandbox.message
        if failures > 1:  # or a handler that always fails would flood the log
            limited = context.timing.recovery_ms and recover_by_ms not in (None, NO_DEADLINE)
            longest_ms = context.timing.activation_ms if limited else MAX_RETRY_MS
            retry_at_ms = connected_ms + min(FIRST_RETRY_MS << min(failures - 2, 16), longest_ms)
    return SessionReleased(
        **names(sandbox),
        cause=cause,
        failures=failures,
        retry_at_ms=retry_at_ms,
        recover_by_ms=recover_by_ms,
        message=said.text if said else None,
        rejected=True if said and said.rejected else None,
    )


def _recovery_deadline(context: RuleContext, owner: Replica) -> int:
    if context.timing.recovery_ms is None:
        return NO_DEADLINE
    # A lease from before the timings were shortened must not use up the whole limit.
    earliest_ms = context.now.connected_ms - context.timing.lease_ms - context.timing.drift_ms
    return max(owner.renewed_at_ms, earliest_ms) + context.timing.recovery_ms


def stopped(sandbox: Sandbox, cause: Cause) -> GenerationStopped:
    workspace, sandbox_id = sandbox.key
    return GenerationStopped(
        workspace=workspace, sandbox=sandbox_id, generation=sandbox.generation or "", cause=cause
    )


def held(context: RuleContext, replica: Replica, report: AboutSession) -> Sandbox | Refusal:
    """Return the sandbox if the report comes from its current session, or else a refusal."""
    sandbox = context.state.sandboxes.get(report.key)
    session = sandbox.session if sandbox else None
    if sandbox and session and (session.replica, sandbox.epoch) == (replica.id, report.epoch):
        return sandbox
    return refuse(Reason.STALE_EPOCH, f"this replica does not hold epoch {report.epoch}")


def activate(context: RuleContext, sandbox: Sandbox, report: r.Activate) -> RuleResult:
    if sandbox.phase is not Phase.RESERVED or report.workspace in context.state.ended_workspaces:
        return []
    nonce = None
    if sandbox.admitted.receipts:
        try:
            nonce = _receipt(context, sandbox, report.receipt).nonce
        except InvalidInput as error:
            return refuse(Reason.BAD_RECEIPT, str(error))
    activated = SessionActivated(
        **names(sandbox),
        activated_at_ms=context.now.connected_ms,
        nonce=nonce,
        message=report.message,
    )
    return [activated]


def explain(sandbox: Sandbox, report: r.Explain) -> RuleResult:
    same = report.message == (sandbox.message.text if sandbox.message else None)
    if same or sandbox.phase is Phase.RELEASING:
        return []
    return [SessionExplained(**names(sandbox), message=report.message)]


def pin_program(sandbox: Sandbox, report: r.PinProgram) -> RuleResult:
    """A session that is being released may be of the generation before."""
    if sandbox.phase is not Phase.ACTIVE or agrees(sandbox.program_pins, report.pin) is not None:
        return []
    return [ProgramPinned(**names(sandbox), pin=report.pin)]


def _receipt(context: RuleContext, sandbox: Sandbox, token: str | None) -> Receipt:
    if token is None or sandbox.runtime_key is None:
        raise InvalidInput("this pool requires the runtime's receipt")
    if (key := PublicKey(sandbox.runtime_key)).id in context.state.revoked_keys:
        raise InvalidInput("the runtime's key was revoked")
    receipt = tokens.verify(Receipt, token, key)
    session = (
        context.state.cell,
        *sandbox.key,
        sandbox.generation,
        sandbox.epoch,
        sandbox.owned.replica,
    )
    if receipt.session() != session:
        raise InvalidInput("the receipt is for another grant")
    return receipt


def acknowledge(context: RuleContext, sandbox: Sandbox, report: r.Acknowledge) -> RuleResult:
    revision = sandbox.revision
    if sandbox.phase is not Phase.ACTIVE or report.revision <= sandbox.owned.acknowledged:
        return []
    if report.revision > revision.number:
        return refuse(Reason.STALE_REVISION, f"the current revision is number {revision.number}")
    if report.revision < revision.number:  # the owner is making progress, so it gets more time
        by_ms = context.now.connected_ms + context.timing.lease_ms
        return [
            RevisionAcknowledged(
                **names(sandbox), revision=report.revision, acknowledge_by_ms=by_ms
            )
        ]
    return [
        RevisionAcknowledged(
            **names(sandbox), revision=revision.number, policy_revision=revision.policy_revision
        )
    ]


def release(context: RuleContext, sandbox: Sandbox, report: r.Release) -> RuleResult:
    if sandbox.phase is Phase.RELEASING:
        ordered = released(context, sandbox, sandbox.cause or Cause.HANDED_BACK)
        return [replace(ordered, handed_back=True)]
    said = None if report.message is None else OwnerMessage(report.message)
    if report.runtime_gone:
        gone = Cause.RUNTIME_GONE
        return [released(context, sandbox, gone, said), stopped(sandbox, gone)]
    if said is None or report.rejected is None:
        return [released(context, sandbox, Cause.HANDED_BACK, said)]
    if report.rejected != sandbox.revision.number:  # a newer revision has replaced that one
        return [released(context, sandbox, Cause.HANDED_BACK)]
    return [released(context, sandbox, Cause.POLICY_REJECTED, said._replace(rejected=True))]
