"""The reports that a replica pushes, kept until a directive shows that they have arrived."""

from collections import OrderedDict

from coordinator.protocol.pushes import LONGEST_WAIT_S, PATIENCE_S
from coordinator.protocol.reports import Activate, Report
from coordinator.sdk.replica.envelopes import next_envelope


class PushOutbox:
    """An `Applied` report is not kept, because every heartbeat repeats it."""

    def __init__(self) -> None:
        self.enabled = False
        self.waiting: dict[object, Report] = {}
        self._unanswered: OrderedDict[object, tuple[Report, float]] = OrderedDict()
        """Each with the time at which it was sent."""
        self._timed: Report | None = None
        self._due_at = 0.0

    def take(self, now: float) -> tuple[Report, ...]:
        """Return the next envelope's reports."""
        reports = next_envelope(self.waiting)
        for subject, report in reports.items():
            del self.waiting[subject]
            if isinstance(report, Activate):
                self._unanswered[subject] = report, now
        return tuple(reports.values())

    def withdraw(self, subject: object) -> Report | None:
        sent, _ = self._unanswered.pop(subject, (None, 0))
        return self.waiting.pop(subject, sent)

    def due_at(self, now: float) -> float | None:
        """Return when the oldest unanswered report counts as lost.

        Its time starts when it becomes the oldest, so a short queue that is moving is no loss.
        """
        oldest, sent_at = next(iter(self._unanswered.values()), (None, now))
        if oldest is not self._timed:
            self._timed, self._due_at = oldest, min(now + PATIENCE_S, sent_at + LONGEST_WAIT_S)
        return None if oldest is None else self._due_at

    def give_up(self) -> dict[object, Report]:
        """Return every report that may not have arrived, to be sent through Kafka."""
        left = {subject: sent for subject, (sent, _) in self._unanswered.items()} | self.waiting
        self.enabled, self.waiting, self._unanswered = False, {}, OrderedDict()
        return left
