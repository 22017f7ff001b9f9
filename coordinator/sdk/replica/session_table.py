"""What one replica may act on, worked out from the cell's notices and its own clock.

A tenure is one run of a handler. It is usable while all of these hold: the lease has not run out,
the cell has accepted the activation, the handler has attached and has acknowledged the latest
revision, and no directive has ended it. Directives apply in order and at once, and never wait for a
handler. When the lease lapses every tenure ends, or in a pool with outage grace every one that is
not yet attached. A later lease opens new ones at the same epochs.
"""

from dataclasses import dataclass
from typing import Any, TypedDict

from coordinator.errors import InvalidInput
from coordinator.protocol import reports as r
from coordinator.protocol.claims import Lease
from coordinator.protocol.codec import checked
from coordinator.protocol.directives import Apply, Begin, Directive, Drop, Notice, Purge, Take
from coordinator.protocol.enums import Reason, ReplicaState
from coordinator.protocol.frames import Purpose, signed_bytes
from coordinator.protocol.keys import SigningKey
from coordinator.protocol.replies import Refusal
from coordinator.protocol.timing import MIN_HEARTBEAT_MS
from coordinator.protocol.trust import TrustStore
from coordinator.protocol.values import Revision, SandboxKey
from coordinator.sdk.replica.lease import LeaseTimer

FIRST_HEARTBEAT_S = 0.25
"""Until a lease gives the cell's own interval."""
MAX_DIRECTIVES_AHEAD = 100_000

LAPSED = "the replica's lease ran out"


@dataclass(eq=False, slots=True)
class Assignment:
    """A session as the cell has ordered it."""

    take: Take
    revision: Revision
    grant: str | None
    acknowledged: int
    begin: Begin | None = None
    handler_run: "HandlerRun | None" = None


@dataclass(eq=False, slots=True)
class HandlerRun:
    assignment: Assignment
    loaded: int = 0
    """The number of the revision that the handler has loaded."""
    attached: bool = False
    ended: str | None = None
    cause: str | None = None
    """The cell's, if a directive ended it."""
    usable: bool = False
    """Everything but the lease, which depends on when one asks."""


class _About(TypedDict):
    workspace: str
    sandbox: str
    epoch: int


def _about(take: Take) -> _About:
    return _About(workspace=take.workspace, sandbox=take.sandbox, epoch=take.epoch)


class SessionTable:
    def __init__(
        self,
        trust: TrustStore,
        key: SigningKey,
        enrolment_key: SigningKey,
        pool: str,
        **about: Any,
    ) -> None:
        """`about` holds the fields of `Join`."""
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
        """The cell has heard that this replica holds a lease, and so may give it sessions."""
        self.ended: ReplicaState | None = None
        self.refusal: Refusal | None = None
        self.outbox: dict[object, r.Report] = {}
        """Reports to send. A newer one replaces an older one about the same thing."""
        self.changed: dict[HandlerRun, None] = {}
        self._leased = self._running = self._leaving = False
        self._lease_s = 0.0
        self._first_leased_beat: int | None = None
        self._head: bytes | None = None
        self._assignments: dict[SandboxKey, Assignment] = {}
        self._handed_back: dict[SandboxKey, r.Release] = {}
        self._attach_by: dict[HandlerRun, float] = {}
        self._ahead: dict[int, Directive] = {}

    def beat(self, now: float) -> None:
        self.tick(now)
        if self._leaving:
            self.outbox["leave"] = r.Leave()
            return
        if self._head is None:
            self.outbox["join"] = self._join
        number = self.lease.beat(now)
        if self._leased and self._first_leased_beat is None:
            self._first_leased_beat = number
        self.outbox["heartbeat"] = r.Heartbeat(
            number=number,
            applied=self.applied,
            leased=self._leased,
            head=self._head,
            load=self.load,
            draining=self.draining or None,
        )
        for key, release in self._handed_back.items():  # until a directive confirms it
            self.outbox["release", key] = release

    def tick(self, now: float) -> None:
        if self._running and now >= self.lease.grace_until:
            self._stop_all(LAPSED)
        elif self._leased and now >= self.lease.until:
            self._leased = False
            for assignment in self._assignments.values():  # grace is for what already runs
                if assignment.handler_run is not None and not assignment.handler_run.attached:
                    self._close(assignment, LAPSED)
        # The cell takes a reopened session to be active, so only this deadline can free it.
        while self._attach_by and next(iter(self._attach_by.values())) <= now:
            self._give_back(next(iter(self._attach_by)), "the handler did not attach in time")

    @property
    def leased(self) -> bool:
        return self._leased

    @property
    def sessions(self) -> int:
        return len(self._assignments)

    def receive(self, notice: Notice, now: float) -> None:
        """`notice` must have passed `trust`. Repeats and any order are fine."""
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
                self._ahead[directive.number] = directive
        while following := self._ahead.pop(self.applied + 1, None):
            self.applied += 1
            self._apply(following)
        if notice.lease is not None:
            self._offer(notice.lease)
        answered = self.lease.use(self.applied, gap=bool(self._ahead))
        self.ready = self.ready or 0 < (self._first_leased_beat or 0) <= answered
        if not self._leased and now < self.lease.until:
            self._leased = self._running = True
            for assignment in self._assignments.values():
                if assignment.handler_run is None:
                    handler_run = self._open(assignment)
                    self._attach_by[handler_run] = now + self._lease_s
            self.beat(now)

    def request_activation(self, handler_run: HandlerRun, receipt: str | None) -> None:
        take = handler_run.assignment.take
        self.outbox["activate", take.key] = checked(r.Activate, **_about(take), receipt=receipt)

    def attach(self, handler_run: HandlerRun) -> None:
        """The handler has reached the runtime that the activation is for."""
        handler_run.attached = True
        self._attach_by.pop(handler_run, None)
        self._refresh(handler_run)

    def acknowledge(self, handler_run: HandlerRun, revision: int) -> None:
        handler_run.loaded = max(handler_run.loaded, revision)
        self._refresh(handler_run)

    def ask_for_policy(self, handler_run: HandlerRun) -> None:
        take = handler_run.assignment.take
        self.outbox["policy", take.key] = r.FetchPolicy(**_about(take))

    def hand_back(self, handler_run: HandlerRun, now: float, *, runtime_gone: bool = False) -> None:
        self.tick(now)  # a handler that stopped because the lease lapsed keeps its session
        if handler_run.ended is None:
            self._give_back(handler_run, "the handler gave the session back", runtime_gone)

    def _give_back(self, handler_run: HandlerRun, why: str, runtime_gone: bool = False) -> None:
        take = handler_run.assignment.take
        self._close(self._assignments.pop(take.key), why)
        release = r.Release(**_about(take), runtime_gone=runtime_gone)
        self.outbox["release", take.key] = self._handed_back[take.key] = release

    def leave(self, now: float) -> None:
        self._leaving = True
        self._stop_all("the replica is leaving")
        self.beat(now)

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
        if isinstance(directive, Purge):
            for key in [key for key in self._assignments if key.workspace == directive.workspace]:
                self._drop(key, directive.cause)
            return
        key = directive.key
        if isinstance(directive, Take):
            if earlier := self._assignments.get(key):  # nothing could end its tenure afterwards
                self._close(earlier, "the cell has assigned the sandbox again")
            revision = directive.revision
            taken = Assignment(directive, revision, directive.grant, revision.number)
            self._assignments[key] = taken
            if self._leased:
                self._open(taken)
            return
        assignment = self._assignments.get(key)
        if isinstance(directive, Drop):
            self._handed_back.pop(key, None)
            if assignment is not None:
                self._drop(key, directive.cause)
            self.outbox["applied"] = r.Applied(number=self.applied)
        elif assignment is not None:
            if isinstance(directive, Apply):
                assignment.revision, assignment.grant = directive.revision, directive.grant
            else:
                assignment.begin = directive
            if assignment.handler_run is not None:
                self._refresh(assignment.handler_run)

    def _drop(self, key: SandboxKey, cause: str) -> None:
        assignment = self._assignments.pop(key)
        if assignment.handler_run is not None:
            assignment.handler_run.cause = cause
        self._close(assignment, f"the session ended: {cause}")

    def _open(self, assignment: Assignment) -> HandlerRun:
        handler_run = assignment.handler_run = HandlerRun(assignment)
        self.changed[handler_run] = None
        return handler_run

    def _refresh(self, handler_run: HandlerRun) -> None:
        if handler_run.ended is not None:
            return
        assignment = handler_run.assignment
        current = handler_run.attached and handler_run.loaded == assignment.revision.number
        handler_run.usable = current and assignment.begin is not None
        self.changed[handler_run] = None
        if handler_run.attached and handler_run.loaded > assignment.acknowledged:
            assignment.acknowledged = handler_run.loaded
            report = r.Acknowledge(**_about(assignment.take), revision=handler_run.loaded)
            self.outbox["acknowledge", assignment.take.key] = report

    def _close(self, assignment: Assignment, why: str) -> None:
        handler_run, assignment.handler_run = assignment.handler_run, None
        for kind in ("activate", "policy"):
            self.outbox.pop((kind, assignment.take.key), None)
        if handler_run is not None:
            handler_run.usable, handler_run.ended = False, why
            self._attach_by.pop(handler_run, None)
            self.changed[handler_run] = None

    def _stop_all(self, why: str) -> None:
        self._leased = self._running = False
        for assignment in self._assignments.values():
            self._close(assignment, why)
