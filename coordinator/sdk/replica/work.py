"""Follow each handler's work in flight, to release a session between requests and report idleness.

A requested release is made at the first moment with no work. Shortly before a deadline the handler
is told that its move is imminent, so that it can let its work end and start no more.
"""

import math
from collections.abc import Callable, Mapping

from coordinator.protocol.directives import Vacate
from coordinator.protocol.enums import Cause
from coordinator.protocol.reports import Activity
from coordinator.protocol.values import SandboxKey
from coordinator.sdk.replica.assignments import Assignment, HandlerRun, Move, names_of

IMMINENT_S = 10.0
"""A move is imminent for this long before its deadline, or for half of the time if that is less."""
SHORTEST_IDLE_S, LONGEST_IDLE_S = 1.0, 30.0
"""How long a session must be unused before that is reported. It doubles with each report."""


class WorkTracker:
    def __init__(
        self,
        assignments: Mapping[SandboxKey, Assignment],
        send: Callable[[Activity], None],
        release: Callable[[Assignment], None],
        changed: Callable[[HandlerRun], None],
    ) -> None:
        self._assignments, self._send = assignments, send
        self._release, self._changed = release, changed
        self.next_change_at = math.inf
        """When `tick` must next be called."""
        self._now, self._all_imminent_at = 0.0, math.inf

    @property
    def any_requested(self) -> bool:
        return any(each.vacate_for for each in self._assignments.values())

    @property
    def any_in_flight(self) -> bool:
        return any(map(_has_work, self._assignments.values()))

    def tick(self, now: float) -> None:
        self._now = now
        if now >= self.next_change_at:
            self.next_change_at = math.inf
            for assignment in self._assignments.values():
                self._update_move(assignment)

    def stop_within(self, seconds: float, now: float) -> None:
        """Give every session a deadline, because the process is about to stop."""
        self._now = now
        self._all_imminent_at = min(self._all_imminent_at, self._imminent_at(seconds))
        self.next_change_at = min(self.next_change_at, self._all_imminent_at)

    def vacate(self, assignment: Assignment, directive: Vacate) -> None:
        if directive.cause == Cause.SUSPENDED and not assignment.is_idle:
            return self._report(assignment, None)  # the cell has missed the last report
        within_s = math.inf if directive.within_ms is None else directive.within_ms / 1000
        assignment.vacate_for, assignment.imminent_at = directive.cause, self._imminent_at(within_s)
        self._update_move(assignment)
        return self.release_if_quiet(assignment)

    def keep(self, assignment: Assignment) -> None:
        assignment.vacate_for, assignment.imminent_at = None, math.inf
        self._update_move(assignment)

    def attached(self, run: HandlerRun) -> None:
        run.used_at = self._now
        self._update_move(run.assignment)

    def note_use(self, assignment: Assignment) -> None:
        """Report that a session which was reported as idle has work again."""
        if assignment.vacate_for == Cause.SUSPENDED:
            self.keep(assignment)
        self._report(assignment, None)

    def release_if_quiet(self, assignment: Assignment) -> None:
        if assignment.vacate_for and not _has_work(assignment):
            self._release(assignment)

    def report_idle(self) -> None:
        for assignment in self._assignments.values():
            if not assignment.is_idle and (run := assignment.run) and run.attached and not run.busy:
                doublings = min(assignment.activity_reports // 2, 8)
                idle_s = self._now - run.used_at
                if idle_s >= min(SHORTEST_IDLE_S * 2**doublings, LONGEST_IDLE_S):
                    self._report(assignment, int(idle_s * 1000))

    def _report(self, assignment: Assignment, idle_ms: int | None) -> None:
        assignment.is_idle = idle_ms is not None
        number = assignment.activity_reports = assignment.activity_reports + 1
        self._send(Activity(**names_of(assignment.take), number=number, idle_ms=idle_ms))

    def _imminent_at(self, within_s: float) -> float:
        return self._now + max(within_s - IMMINENT_S, within_s / 2)

    def _update_move(self, assignment: Assignment) -> None:
        imminent_at = min(assignment.imminent_at, self._all_imminent_at)
        move: Move | None = "planned" if assignment.vacate_for else None
        if imminent_at <= self._now:
            move = "imminent"
        else:
            self.next_change_at = min(self.next_change_at, imminent_at)
        if (run := assignment.run) and run.move != move:
            run.move = move
            self._changed(run)


def _has_work(assignment: Assignment) -> bool:
    return assignment.run is not None and bool(assignment.run.busy or assignment.run.postponed)
