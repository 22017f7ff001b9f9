"""Decide an envelope from the reports lane. Its sender is the replica whose key signed it."""

from coordinator.engine.leader.budget import BatchBudget
from coordinator.engine.leader.results import ExtraNotice, Results
from coordinator.engine.rules import replicas, sessions
from coordinator.engine.rules.context import RuleContext, RuleResult, refuse
from coordinator.protocol.enums import Cause, Lane, Reason
from coordinator.protocol.keys import PublicKey
from coordinator.protocol.records import RequestInfo
from coordinator.protocol.replies import Refusal
from coordinator.protocol.reports import Activate, FetchPolicy, Join, Report, Reports
from coordinator.protocol.values import AboutSession


def decide_envelope(
    context: RuleContext, budget: BatchBudget, signer: PublicKey, envelope: Reports, size: int
) -> Results:
    state, sender, results = context.state, signer.id, Results(context.state)

    def notice() -> ExtraNotice:
        return results.notices.setdefault(sender, ExtraNotice(envelope.ownership_partition))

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
            result = replicas.decide_report(context, state.replicas[sender], report)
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


def _join(context: RuleContext, signer: PublicKey, envelope: Reports) -> RuleResult:
    for report in envelope.reports:
        if isinstance(report, Join):
            return replicas.join(context, signer, report, envelope.ownership_partition)
    return refuse(Reason.UNKNOWN_REPLICA, "this key has not joined")


def _log_refusal(results: Results, replica: str, report: Report, refusal: Refusal) -> None:
    if isinstance(report, AboutSession) and not isinstance(report, FetchPolicy):
        asked = RequestInfo(
            key=replica,
            kind=report.kind,
            workspace=report.workspace,
            sandbox=report.sandbox,
            replica=replica,
            epoch=report.epoch,
        )
        results.log_refusal(asked, refusal)
