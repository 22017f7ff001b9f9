"""Answering the reports lane. A replica is whoever holds the key that signed the envelope."""

from coordinator.engine.leader.batch import POLICY_BYTES, OpenBatch
from coordinator.engine.rules import replicas, sessions
from coordinator.engine.rules.context import RuleContext, RuleResult, refuse
from coordinator.errors import InvalidInput
from coordinator.protocol.enums import Cause, Lane, Reason
from coordinator.protocol.frames import Frame
from coordinator.protocol.records import RequestInfo
from coordinator.protocol.replies import Refusal
from coordinator.protocol.reports import Activate, FetchPolicy, Heartbeat, Join, Report, Reports
from coordinator.protocol.values import MAX_ENVELOPE_BYTES, AboutSession


def open_reports(frame: Frame, size: int) -> Reports | Reason:
    if size > MAX_ENVELOPE_BYTES:
        return Reason.OVERSIZED
    try:
        return frame.read(Reports)
    except InvalidInput:
        return Reason.MALFORMED


def heads_in(envelope: Reports) -> list[bytes]:
    return [r.head for r in envelope.reports if isinstance(r, Heartbeat) and r.head is not None]


def receive(
    context: RuleContext, draft: OpenBatch, frame: Frame, envelope: Reports, size: int
) -> None:
    state, sender, partition = context.state, frame.signer.id, envelope.ownership_partition
    if sender not in state.replicas and sender not in state.ended:
        join = next((report for report in envelope.reports if isinstance(report, Join)), None)
        if join is None:
            verdict: RuleResult = refuse(Reason.UNKNOWN_REPLICA, "this key has not joined")
        else:
            verdict = replicas.join(context, frame.signer, join, partition)
        if isinstance(verdict, Refusal):
            draft.set_aside[Reason(verdict.reason)] += 1
            if draft.may_answer_a_stranger():
                draft.aside(sender, partition).refusal = verdict
            return
        draft.happen(verdict)
    draft.begin_envelope(Lane.REPORTS, len(envelope.reports), size)
    for report in envelope.reports:
        if standing := state.ended.get(sender):
            draft.aside(sender, partition).ended = standing
            _audit(draft, sender, report, refuse(Reason.REPLICA_ENDED, f"it has ended: {standing}"))
            continue
        verdict = replicas.hear(context, state.replicas[sender], report)
        if isinstance(verdict, Refusal):
            _audit(draft, sender, report, verdict)
            if isinstance(report, Activate) and verdict.reason == Reason.BAD_RECEIPT:
                # Left to its deadline, the status would blame a timeout.
                draft.happen(
                    sessions.end(context, state.sandboxes[report.key], Cause.RECEIPT_REFUSED)
                )
        elif isinstance(report, FetchPolicy):
            if digest := state.sandboxes[report.key].revision.policy_digest:
                _send_policy(draft, sender, partition, digest, state.policies[digest])
        else:
            draft.happen(verdict)


def _send_policy(
    draft: OpenBatch, replica: str, partition: int, digest: bytes, policy: bytes
) -> None:
    policies = draft.aside(replica, partition).policies
    if digest not in policies and draft.policy_bytes < POLICY_BYTES:
        policies[digest] = policy
        draft.policy_bytes += len(policy)
        draft.urgent = True


def _audit(draft: OpenBatch, replica: str, report: Report, refusal: Refusal) -> None:
    if isinstance(report, AboutSession) and not isinstance(report, FetchPolicy):
        asked = RequestInfo(
            key=replica,
            kind=report.kind,
            workspace=report.workspace,
            sandbox=report.sandbox,
            replica=replica,
            epoch=report.epoch,
        )
        draft.audit(asked, refusal)
