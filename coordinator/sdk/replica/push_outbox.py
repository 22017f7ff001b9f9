"""The reports that a replica pushes, kept until a directive shows that they have arrived."""

from coordinator.protocol.reports import Activate, Report
from coordinator.sdk.push_sender import PATIENCE_S
from coordinator.sdk.replica.envelopes import next_envelope


class PushOutbox:
    """An `Applied` report is not kept, because every heartbeat repeats it."""

    def __init__(self) -> None:
        self.enabled = False
        self.waiting: dict[object, Report] = {}
        self._unanswered: dict[object, tuple[Report, float]] = {}

    def take(self, now: float) -> tuple[Report, ...]:
        """Return the next envelope's reports."""
        reports = next_envelope(self.waiting)
        for subject, report in reports.items():
            del self.waiting[subject]
            if isinstance(report, Activate):
                self._unanswered.setdefault(subject, (report, now + PATIENCE_S))
        return tuple(reports.values())

    def withdraw(self, subject: object) -> Report | None:
        sent = self._unanswered.pop(subject, None)
        return self.waiting.pop(subject, sent and sent[0])

    @property
    def due_at(self) -> float | None:
        """When the oldest unanswered report should have had its answer."""
        return next((due for _, due in self._unanswered.values()), None)

    def give_up(self) -> dict[object, Report]:
        """Return every report that may not have arrived, to be sent through Kafka."""
        left = {subject: report for subject, (report, _) in self._unanswered.items()} | self.waiting
        self.enabled, self.waiting, self._unanswered = False, {}, {}
        return left
