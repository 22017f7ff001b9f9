"""Decide an envelope from the reports lane. Its sender is the replica whose key signed it."""

from contextlib import suppress

from coordinator.engine.leader.budget import BatchBudget
from coordinator.engine.leader.results import ExtraNotice, Results
from coordinator.engine.rules import replicas, sessions, upgrades
from coordinator.engine.rules.context import RuleContext, RuleResult, refuse
from coordinator.errors import InvalidInput
from coordinator.protocol.codec import decode
from coordinator.protocol.enums import Cause, Lane, Reason
from coordinator.protocol.frames import Frame
from coordinator.protocol.keys import PublicKey
from coordinator.protocol.levels import LATEST_LEVEL
from coordinator.protocol.records import RequestInfo
from coordinator.protocol.replies import Refusal
from coordinator.protocol.reports import (
    Activate,
    AnyReports,
    FetchPolicy,
    Heartbeat,
    Join,
    Prepared,
    Report,
    Reports,
)
from coordinator.protocol.values import AboutSession


def decide_envelope(
    context: RuleContext, budget: BatchBudget, signer: PublicKey, envelope: Reports, size: int
) -> Results:
    state, sender, results = context.state, signer.id, Results(context.state)

    def notice() -> ExtraNotice:
        pool = row.pool if (row := state.replicas.get(sender)) else None
        extra = ExtraNotice(signer.raw, pool, envelope.ownership_partition)
        return results.notices.setdefault(sender, extra)

    if sender not in state.replicas and sender not in state.ended:
        result = _join(context, signer, envelope)
        if isinstance(result, Refusal):
            results.set_aside.append(Reason(result.reason))
            if budget.may_answer_unknown_sender():
                notice().refusal = result
            return results
        results.emit(result)
    budget.charge(Lane.REPORTS, len(envelope.reports), size)
    for report in envelope.reports:
        if ended := state.ended.get(sender):
            notice().ended = ended
            result = refuse(Reason.REPLICA_ENDED, f"it has ended: {ended}")
        else:
            replica = state.replicas[sender]
            result = replicas.decide_report(context, replica, report)
            if result and isinstance(report, Heartbeat):
                # A renewal is routine, and may wait, unless the replica needs more than that.
                missing = state.latest_directive(replica) > report.applied
                results.urgent |= missing or not (report.leased and replica.responsive)
        if isinstance(result, Refusal):
            _log_refusal(results, sender, report, result)
            if isinstance(report, Activate) and result.reason == Reason.BAD_RECEIPT:
                # Left to its deadline, the status would blame a timeout.
                sandbox = state.sandboxes[report.key]
                results.emit(sessions.end(context, sandbox, Cause.RECEIPT_REFUSED))
        elif isinstance(report, FetchPolicy):
            digest = state.sandboxes[report.key].revision.policy_digest
            if digest and budget.may_send_policy(sender, digest, len(state.policies[digest])):
                notice().policies[digest], results.urgent = state.policies[digest], True
        else:
            results.emit(result)
    return results


def refuse_unreadable(
    context: RuleContext, budget: BatchBudget, frame: Frame, error: InvalidInput
) -> Results:
    """Count an envelope that cannot be read. If it may be a join, tell its sender why."""
    state, results, sender = context.state, Results(context.state), frame.signer.id
    malformed = refuse(Reason.MALFORMED, str(error))
    refusal = upgrades.worker_too_old(frame.v) if frame.v > LATEST_LEVEL else malformed
    results.set_aside.append(Reason(refusal.reason))
    joined = sender in state.replicas or sender in state.ended
    if not joined and budget.may_answer_unknown_sender():
        with suppress(InvalidInput):
            partition = decode(AnyReports, frame.body).ownership_partition
            results.notices[sender] = ExtraNotice(frame.key, None, partition, refusal=refusal)
    return results


def _join(context: RuleContext, signer: PublicKey, envelope: Reports) -> RuleResult:
    for report in envelope.reports:
        if isinstance(report, Join):
            return replicas.join(context, signer, report, envelope.ownership_partition)
    return refuse(Reason.UNKNOWN_REPLICA, "this key has not joined")


def _log_refusal(results: Results, replica: str, report: Report, refusal: Refusal) -> None:
    if isinstance(report, AboutSession) and not isinstance(report, FetchPolicy | Prepared):
        asked = RequestInfo(
            key=replica,
            kind=report.kind,
            workspace=report.workspace,
            sandbox=report.sandbox,
            replica=replica,
            epoch=report.epoch,
        )
        results.log_refusal(asked, refusal)
