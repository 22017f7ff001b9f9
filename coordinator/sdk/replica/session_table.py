"""Work out which sessions a replica may act on, from the cell's notices and its own clock.

A handler's run is usable while all of these hold: the lease has not run out, the cell has accepted
the activation, the handler has attached and has acknowledged the latest revision, and no directive
has ended it. Directives apply in order and at once, and never wait for a handler. When the lease
lapses every run ends, or in a pool with outage grace every one that has not attached yet. A later
lease starts new runs at the same epochs. While another process may still act for a run that has
ended, nothing is reported that would let the cell give its sandbox away.
"""

from collections import Counter
from typing import Any, TypedDict, Unpack, assert_never

from coordinator.errors import InvalidInput
from coordinator.protocol import reports as r
from coordinator.protocol.claims import Lease
from coordinator.protocol.codec import checked, printable
from coordinator.protocol.directives import (
    Apply,
    Begin,
    Directive,
    Drop,
    Keep,
    Notice,
    Pinned,
    Prepare,
    Purge,
    Take,
    Terminate,
    Vacate,
)
from coordinator.protocol.enums import Reason, ReplicaState
from coordinator.protocol.frames import Purpose, signed_bytes
from coordinator.protocol.keys import SigningKey
from coordinator.protocol.program_pins import agrees
from coordinator.protocol.replies import Refusal
from coordinator.protocol.timing import MIN_HEARTBEAT_MS
from coordinator.protocol.trust import TrustStore
from coordinator.protocol.values import MAX_MESSAGE_CHARS, SandboxKey
from coordinator.sdk.replica.assignments import Assignment, HandlerRun, names_of
from coordinator.sdk.replica.lease import LeaseTimer
from coordinator.sdk.replica.push_outbox import PushOutbox
from coordinator.sdk.replica.work import WorkTracker

FIRST_HEARTBEAT_S = 0.25
"""The interval between heartbeats until a lease gives the cell's own."""
MAX_DIRECTIVES_AHEAD = 100_000

LAPSED = "the replica's lease ran out"
LATE = "the handler did not attach in time"


class ReleaseDetails(TypedDict, total=False):
    runtime_gone: bool
    message: str | None
    rejected: int
    quiet: int


class SessionTable:
    def __init__(
        self,
        trust: TrustStore,
        key: SigningKey,
        enrolment_key: SigningKey,
        pool: str,
        **about: Any,
    ) -> None:
        """Start with no lease. `about` holds the fields of `Join`."""
        self.trust, self.key, self.id = trust, key, key.public.id
        enrolment = checked(r.Enrolment, replica_key=key.public.raw, pool=pool)
        signed = signed_bytes(enrolment_key, Purpose.ENROLMENT, trust.cell, enrolment)
        self._join = checked(r.Join, **about, enrolment=signed)
        self.lease = LeaseTimer()
        self.heartbeat_s = FIRST_HEARTBEAT_S
        self.applied = 0
        self.load: int | None = None
        self.draining = False
        self.receipts: str | None = None
        self.ready = False
        """The cell knows that this replica holds a lease, and so may give it sessions."""
        self.ended: ReplicaState | None = None
        self.refusal: Refusal | None = None
        self.outbox: dict[object, r.Report] = {}
        """Reports to send. A newer one replaces an older one about the same thing."""
        self.push_outbox = PushOutbox()
        self.changed: dict[HandlerRun, None] = {}
        self._leased = self._running = self._leaving = False
        self._lease_s = 0.0
        self._first_leased_beat: int | None = None
        self._head: bytes | None = None
        self._assignments: dict[SandboxKey, Assignment] = {}
        self._handed_back: dict[SandboxKey, r.Release] = {}
        self._stopping: dict[HandlerRun, int] = {}
        """Each delegated run that has ended, with the last directive that was applied before."""
        self._stopping_keys = Counter[SandboxKey]()
        self._is_applying = False
        self._attach_by: dict[HandlerRun, float] = {}
        self._out_of_order: dict[int, Directive] = {}
        self.to_prepare: list[Prepare] = []
        self.to_terminate: list[Terminate] = []
        self._unconfirmed_pins: dict[tuple[HandlerRun, bytes], r.PinProgram] = {}
        self.reports_activity = False
        self.work = WorkTracker(
            self._assignments, self._send_activity, self._vacate, self.changed.setdefault
        )

    def send_heartbeat(self, now: float) -> None:
        self.tick(now)
        if self._leaving:
            if not self._stopping:
                self.outbox["leave"] = r.Leave()
            return
        if self._head is None:
            self.outbox["join"] = self._join
        number = self.lease.send_heartbeat(now)
        if self._leased and self._first_leased_beat is None:
            self._first_leased_beat = number
        self.outbox["heartbeat"] = r.Heartbeat(
            number=number,
            applied=self._confirmed,
            leased=self._leased,
            head=self._head,
            load=self.load,
            draining=self.draining or None,
        )
        for key in self._handed_back:  # repeated until a directive confirms it
            self._send_release(key)
        self._send_pins()
        if self.reports_activity and self.is_at_level_2:
            self.work.report_idle()

    def tick(self, now: float) -> None:
        self.work.tick(now)
        if self._running and now >= self.lease.grace_until:
            self._stop_all(LAPSED)
        elif self._leased and now >= self.lease.until:
            self._leased = False
            # grace covers only the sessions that have attached
            for assignment in self._assignments.values():
                if assignment.run is not None and not assignment.run.attached:
                    self._close(assignment, LAPSED)
        # To the cell a restarted run is still active, so only this deadline can free its session.
        while self._attach_by and next(iter(self._attach_by.values())) <= now:
            self._give_back(next(iter(self._attach_by)).assignment, LATE, message=LATE)

    @property
    def leased(self) -> bool:
        return self._leased

    @property
    def sessions(self) -> int:
        return len(self._assignments)

    def receive(self, notice: Notice, now: float) -> None:
        """Apply a notice whose signature has been verified. Notices may repeat, in any order."""
        if notice.replica != self.id or self.ended:
            return
        self.tick(now)
        if notice.refusal is not None and notice.refusal.reason == Reason.LIMIT_REACHED:
            self.refusal = notice.refusal  # a place may come free, so it keeps asking
        elif notice.ended or notice.refusal:
            self.ended, self.refusal = notice.ended or ReplicaState.EXPIRED, notice.refusal
            self._stop_all(f"the replica has ended: {self.ended}")
        if self.ended or self._leaving:
            return
        for directive in notice.directives:
            if self.applied < directive.number <= self.applied + MAX_DIRECTIVES_AHEAD:
                self._out_of_order[directive.number] = directive
            elif isinstance(directive, Drop) and directive.number <= self.applied:
                # A new leader repeats it, if the confirmation was pushed to the old one.
                self.outbox["applied"] = r.Applied(number=self._confirmed)
        while following := self._out_of_order.pop(self.applied + 1, None):
            self.applied, self._is_applying = self.applied + 1, True
            self._apply(following)
            self._is_applying = False
        if notice.lease is not None:
            self._offer(notice.lease)
        answered = self.lease.use(self.applied, gap=bool(self._out_of_order))
        self.ready = self.ready or 0 < (self._first_leased_beat or 0) <= answered
        if not self._leased and now < self.lease.until:
            self._leased = self._running = True
            for assignment in self._assignments.values():
                if assignment.run is None:
                    run = self._open(assignment)
                    self._attach_by[run] = now + self._lease_s
            for assignment in list(self._assignments.values()):
                self.work.release_if_quiet(assignment)
            self.send_heartbeat(now)

    def request_activation(
        self, run: HandlerRun, receipt: str | None, message: str | None = None
    ) -> None:
        take, line = run.assignment.take, self._as_line(message)
        report = checked(r.Activate, **names_of(take), receipt=receipt, message=line)
        self.outbox.pop(("explain", take.key), None)  # so that any later one follows this report
        outbox = self.outbox if run.assignment.explained else self._fastest_outbox()
        outbox["activate", take.key], run.assignment.message = report, line

    def explain(self, run: HandlerRun, message: str | None) -> None:
        take, line = run.assignment.take, self._as_line(message)
        if run.ended is None and line != run.assignment.message:
            run.assignment.message, run.assignment.explained = line, True
            if activation := self.push_outbox.withdraw(("activate", take.key)):
                self.outbox["activate", take.key] = activation
            self.outbox["explain", take.key] = r.Explain(**names_of(take), message=line)

    def attach(self, run: HandlerRun) -> None:
        """Note that the handler has reached the runtime that the activation is for."""
        run.attached = True
        self._attach_by.pop(run, None)
        self.work.attached(run)
        self._refresh(run)

    def acknowledge(self, run: HandlerRun, revision: int) -> None:
        run.loaded = max(run.loaded, revision)
        self._refresh(run)

    def pin_program(self, run: HandlerRun, pin: bytes) -> None:
        if (run, pin) not in self._unconfirmed_pins:
            report = r.PinProgram(**names_of(run.assignment.take), pin=pin)
            self._unconfirmed_pins[run, pin] = self.outbox["pin", report.key, pin] = report

    def _send_pins(self) -> None:
        for (run, pin), report in list(self._unconfirmed_pins.items()):
            if run.ended is None and agrees(run.assignment.program_pins, pin) is None:
                self.outbox["pin", report.key, pin] = report
            else:
                del self._unconfirmed_pins[run, pin]

    def ask_for_policy(self, about: Take | Prepare) -> None:
        self.outbox["policy", about.key] = r.FetchPolicy(**names_of(about))

    def prepared(self, directive: Prepare) -> None:
        self.outbox["prepared", directive.key] = r.Prepared(**names_of(directive))

    def hand_back(self, run: HandlerRun, now: float, **details: Unpack[ReleaseDetails]) -> None:
        self.tick(now)  # a handler that stopped because the lease lapsed keeps its session
        if run.ended is None:
            self._give_back(run.assignment, "the handler gave the session back", **details)

    def _vacate(self, assignment: Assignment) -> None:
        if assignment.run is not None:
            assignment.run.cause = assignment.vacate_for
        why = f"the session ended: {assignment.vacate_for}"
        self._give_back(assignment, why, quiet=assignment.activity_reports)

    def _send_activity(self, report: r.Activity) -> None:
        self.outbox["activity", report.key] = report

    def _give_back(
        self, assignment: Assignment, why: str, **details: Unpack[ReleaseDetails]
    ) -> None:
        take, line = assignment.take, self._as_line(details.get("message"))
        self._close(self._assignments.pop(take.key), why)
        self._handed_back[take.key] = r.Release(
            **names_of(take),
            runtime_gone=details.get("runtime_gone", False),
            message=line,
            rejected=details.get("rejected") if line else None,
            quiet=details.get("quiet"),
        )
        self._send_release(take.key)

    def _send_release(self, key: SandboxKey) -> None:
        if key not in self._stopping_keys:
            self.outbox["release", key] = self._handed_back[key]

    def stopped(self, run: HandlerRun, now: float) -> None:
        """Note that no other process can act for a run now, and report what waited for that."""
        before, run.is_delegated = self._confirmed, False
        if self._stopping.pop(run, None) is None:
            return
        self._stopping_keys[key := run.assignment.take.key] -= 1
        if not self._stopping_keys[key]:
            del self._stopping_keys[key]
        if self._leaving:
            self.send_heartbeat(now)
        if self._confirmed > before:
            self._fastest_outbox()["applied"] = r.Applied(number=self._confirmed)
        if key in self._handed_back:
            self._send_release(key)

    @property
    def _confirmed(self) -> int:
        """The last directive that the cell may be told has taken effect."""
        return next(iter(self._stopping.values()), self.applied)

    @property
    def is_at_level_2(self) -> bool:
        return (self.trust.level or 1) >= 2

    def _as_line(self, message: str | None) -> str | None:
        """Make a message one short line. A cell at level 1 takes none."""
        if not (message and self.is_at_level_2):
            return None
        return printable(message[:MAX_MESSAGE_CHARS])[:MAX_MESSAGE_CHARS]

    def leave(self, now: float) -> None:
        self._leaving = True
        self._stop_all("the replica is leaving")
        self.send_heartbeat(now)

    def death_notice(self) -> bytes:
        """Sign the report that this replica has died. Only what has seen that may send it."""
        died = r.Leave(died=True if self.is_at_level_2 else None)
        body = r.Reports(ownership_partition=0, reports=(died,))
        return signed_bytes(self.key, Purpose.REPORTS, self.trust.cell, body)

    def _offer(self, token: str) -> None:
        try:
            lease = self.trust.token(Lease, token)
        except InvalidInput:
            return
        if lease.replica == self.id:
            self.lease.offer(lease)
            self.heartbeat_s = max(lease.heartbeat_ms, MIN_HEARTBEAT_MS) / 1000
            self._head, self.receipts = lease.head, lease.receipts
            self._lease_s = lease.length_ms / 1000

    def _apply(self, directive: Directive) -> None:
        match directive:
            case Take(key=key, revision=revision):
                if earlier := self._assignments.get(key):  # no later directive could end its run
                    self._close(earlier, "the cell has assigned the sandbox again")
                taken = Assignment(
                    directive, revision, directive.grant, revision.number, directive.labels
                )
                taken.program_pins = directive.program_pins or b""
                self._assignments[key] = taken
                if self._leased:
                    self._open(taken)
            case Begin():
                if assignment := self._assignments.get(directive.key):
                    assignment.begin = directive
                    self.push_outbox.withdraw(("activate", directive.key))
                    self._refresh(assignment.run)
            case Apply():
                if assignment := self._assignments.get(directive.key):
                    assignment.revision, assignment.grant = directive.revision, directive.grant
                    assignment.labels = directive.labels
                    self._refresh(assignment.run)
            case Prepare():
                self.to_prepare.append(directive)
            case Vacate():
                if assignment := self._assignments.get(directive.key):
                    self.work.vacate(assignment, directive)
                self.outbox["applied"] = r.Applied(number=self._confirmed)
            case Keep():
                if assignment := self._assignments.get(directive.key):
                    self.work.keep(assignment)
            case Pinned():
                if assignment := self._assignments.get(directive.key):
                    assignment.program_pins += directive.pin
                    self._refresh(assignment.run)
            case Terminate():
                self.to_terminate.append(directive)
            case Drop():
                self._handed_back.pop(directive.key, None)
                self._drop(directive.key, directive.cause)
                self._fastest_outbox()["applied"] = r.Applied(number=self._confirmed)
            case Purge(workspace=workspace):
                for key in [key for key in self._assignments if key.workspace == workspace]:
                    self._drop(key, directive.cause)
            case _:
                assert_never(directive)

    def _fastest_outbox(self) -> dict[object, r.Report]:
        return self.push_outbox.waiting if self.push_outbox.enabled else self.outbox

    def _drop(self, key: SandboxKey, cause: str) -> None:
        if assignment := self._assignments.pop(key, None):
            if assignment.run is not None:
                assignment.run.cause = cause
            self._close(assignment, f"the session ended: {cause}")

    def _open(self, assignment: Assignment) -> HandlerRun:
        run = assignment.run = HandlerRun(assignment)
        self.changed[run] = None
        return run

    def _refresh(self, run: HandlerRun | None) -> None:
        if run is None or run.ended is not None:
            return
        assignment = run.assignment
        current = run.attached and run.loaded == assignment.revision.number
        run.usable = current and assignment.begin is not None
        self.changed[run] = None
        if run.attached and run.loaded > assignment.acknowledged:
            assignment.acknowledged = run.loaded
            report = r.Acknowledge(**names_of(assignment.take), revision=run.loaded)
            self.outbox["acknowledge", assignment.take.key] = report

    def _close(self, assignment: Assignment, why: str) -> None:
        run, assignment.run = assignment.run, None
        key = assignment.take.key
        for kind in ("activate", "policy"):
            self.outbox.pop((kind, key), None)
        self.push_outbox.withdraw(("activate", key))
        if run is not None:
            run.usable, run.ended = False, why
            if run.is_delegated:
                self._stopping[run] = self.applied - self._is_applying
                self._stopping_keys[key] += 1
            self._attach_by.pop(run, None)
            self.changed[run] = None

    def _stop_all(self, why: str) -> None:
        self._leased = self._running = False
        for assignment in self._assignments.values():
            self._close(assignment, why)
