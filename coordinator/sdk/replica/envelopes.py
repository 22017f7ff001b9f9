"""Choose which of a replica's waiting reports go in its next envelope."""

from itertools import islice

from coordinator.protocol.reports import Activate, Explain, Release, Report
from coordinator.protocol.values import MAX_ENVELOPE_MESSAGES, AboutSession

ENVELOPE_BYTES = 128 * 1024


def next_envelope(outbox: dict[object, Report]) -> dict[object, Report]:
    """Return the reports to send. The heartbeat goes first, so no backlog can delay it."""
    chosen: dict[object, Report] = {
        subject: outbox[subject] for subject in ("join", "heartbeat") if subject in outbox
    }
    size = 0
    for subject, report in islice(outbox.items(), MAX_ENVELOPE_MESSAGES - len(chosen)):
        chosen[subject] = report
        if isinstance(report, AboutSession):
            size += len(report.workspace.encode()) + len(report.sandbox.encode())
        if isinstance(report, Activate):
            size += len((report.receipt or "").encode())
        if isinstance(report, Activate | Explain | Release):
            size += len((report.message or "").encode())
        if size > ENVELOPE_BYTES:
            break
    return chosen
