"""Check that planned moves, reported deaths and sleep are invisible to the agent.

These rules are not among the guarantees, which must hold even where one of them is broken.
"""

import math
from collections import Counter
from collections.abc import Iterator

from coordinator.chaos.checker.chain import AcceptedBatch, Fields
from coordinator.chaos.checker.history import History, SandboxRef
from coordinator.chaos.checker.model import LogModel

Session = tuple[SandboxRef, int]
_MOVES = ("drained", "rebalanced")
_DOUBTS = ("replica_ended", "replica_fell_silent", "replica_cordoned", "drain_started")


class PlanModel:
    def __init__(self) -> None:
        self.violations: list[str] = []
        self.left_quietly: set[Session] = set()
        self.slept_after: dict[Session, float] = {}
        """For each conditional suspend, when the log held the idleness that it named."""
        self.rebalances: list[tuple[float, float]] = []
        """When each was planned, and for how many seconds the replicas had not changed by then."""
        self.standing: dict[str, str] = {}
        self._level = 1
        self._changed_ms = 0
        self._draining: set[str] = set()
        self._held: Counter[str] = Counter()
        self._deadlines: dict[str, float] = {}
        self._planned: dict[Session, tuple[int, str]] = {}
        self._first_asked: dict[tuple[Session, str], int] = {}
        self._ordered: set[Session] = set()
        self._idle: dict[Session, tuple[float, int]] = {}
        self._named_idle: dict[Session, float] = {}
        self._doubted: dict[str, int] = {}

    def add(self, batch: AcceptedBatch) -> None:
        promised: dict[SandboxRef, tuple[int, str]] = {}
        for event in (event for decision in batch.decisions for event in decision["events"]):
            self._note_changes_of_replicas(batch, event)
            if "epoch" in event:
                found = self._apply_session_event(batch, event, promised)
                self.violations += [f"batch {batch.seq}: {text}" for text in found]
            else:
                self._apply_other_event(batch, event)

    def _note_changes_of_replicas(self, batch: AcceptedBatch, event: Fields) -> None:
        """A pool changes when a replica joins or ends, and while a draining one holds a session."""
        kind = event["kind"]
        is_draining = any(self._held[replica] for replica in self._draining)
        if is_draining or kind in ("replica_joined", "replica_ended"):
            self._changed_ms = batch.connected_ms
        if kind == "drain_started":
            self._draining.add(event["replica"])
        elif kind in ("replica_uncordoned", "replica_ended"):
            self._draining.discard(event["replica"])
        elif kind in ("session_reserved", "session_released"):
            self._held[event["replica"]] += 1 if kind == "session_reserved" else -1

    def _apply_other_event(self, batch: AcceptedBatch, event: Fields) -> None:
        kind = event["kind"]
        if kind in _DOUBTS or event.get("leased") is False:
            self._doubted[event["replica"]] = batch.seq
        if kind == "level_raised":
            self._level = event["level"]
        elif kind == "drain_started":
            limits = (event.get(name, math.inf) for name in ("force_at_ms", "busy_by_ms"))
            self._deadlines[event["replica"]] = min(limits)
        elif kind == "replica_ended":
            self.standing.setdefault(event["replica"], event["standing"])

    def _apply_session_event(
        self, batch: AcceptedBatch, event: Fields, promised: dict[SandboxRef, tuple[int, str]]
    ) -> Iterator[str]:
        kind, cause = event["kind"], event.get("cause")
        session = sandbox, _ = SandboxRef(event["workspace"], event["sandbox"]), event["epoch"]
        if kind == "move_planned":
            self._planned[session] = batch.seq, event["successor"]
            self._first_asked.setdefault((session, event["successor"]), batch.seq)
            if cause == "rebalanced":
                quiet_s = (batch.connected_ms - self._changed_ms) / 1000
                self.rebalances.append((batch.landed, quiet_s))
        elif kind == "release_cancelled":
            self._planned.pop(session, None)
        elif kind == "release_requested" and cause == "suspended":
            self._named_idle[session] = self._idle.get(session, (-math.inf, 0))[0]
        elif kind == "release_requested":
            # A successor's answer to a plan that was called off also serves for a later one.
            successor = self._planned.get(session, (0, ""))[1]
            if self._first_asked.get((session, successor), batch.seq) == batch.seq:
                yield f"{sandbox}: its owner was asked to let go before a successor could prepare"
        elif kind == "release_ordered":
            self._ordered.add(session)
            early = batch.connected_ms < self._deadlines.get(event["replica"], math.inf)
            if cause in _MOVES and early and self._level >= 2:
                yield f"{sandbox}: a planned move was ordered before its deadline"
        elif kind == "session_released" and event.get("handed_back"):
            if session not in self._ordered:
                self.left_quietly.add(session)
                if cause == "suspended":
                    self.slept_after[session] = self._named_idle.get(session, -math.inf)
                elif session in self._planned:
                    promised[sandbox] = self._planned[session]
        elif kind == "session_reserved" and sandbox in promised:
            since, successor = promised.pop(sandbox)
            if event["replica"] != successor and self._doubted.get(successor, -1) < since:
                yield f"{sandbox} did not go to the replica that had prepared for it"
        elif kind == "activity_reported":
            self._idle.pop(session, None)
            if "idle_since_ms" in event:
                self._idle[session] = batch.landed, event["idle_since_ms"]
        elif kind == "suspend_advised" and "seconds" in event:
            since_ms = self._idle.get(session, (0, math.inf))[1]
            if since_ms + 1000 * event["seconds"] > batch.wall_ms:
                yield f"{sandbox}: a suspend was advised before it had been idle for its limit"


def check(history: History, model: LogModel, plans: PlanModel) -> Iterator[str]:
    yield from plans.violations
    calm_from = history.deploys[0][0] if history.deploys else math.inf
    for work in history.work:
        session = work.sandbox, work.epoch
        if work.cut_for and (session in plans.left_quietly or work.since > calm_from):
            yield f"{work.sandbox}: work in flight was cut, as it was {work.cut_for}"
        if work.until > plans.slept_after.get(session, math.inf):
            yield f"{work.sandbox} was suspended as idle, and had worked since"
    last_id_of = {joined["name"]: replica for replica, joined in model.replicas.items()}
    for name in history.seen_dead:
        if plans.standing.get(last_id_of.get(name, "")) == "expired":
            yield f"{name} was seen to die, and its sandboxes waited for its lease"
    for request in history.requests:
        if request.times_served > 1:
            yield f"{request.sandbox}: a request was served {request.times_served} times"
        if request.error and not request.may_fail:
            yield f"{request.sandbox}: a request failed: {request.error}"
    if history.deploys:
        yield from _after_a_deploy(history, model, plans)


def _after_a_deploy(history: History, model: LogModel, plans: PlanModel) -> Iterator[str]:
    # The cell takes a deploy that pauses for a lease to be over. It counts that lease from the last
    # heartbeat of a replica that has ended, so only half is demanded here.
    early = [at for at, quiet_s in plans.rebalances if quiet_s < history.lease_s / 2]
    if any(since < at < until for since, until in history.deploys for at in early):
        yield "a session was moved in mid-deploy, when it might have to move again"
    if (final := history.final_state) is not None:
        held = Counter(
            status.owner for status in final.statuses.values() if status.phase == "active"
        )
        live = (each for each in model.replicas if each not in plans.standing)
        counts = sorted(held[each] for each in live if not model.cordoned.get(each))
        # A sandbox whose policy is rejected takes a slot now and then.
        if counts and counts[-1] - counts[0] > 1 + 2 * len(final.rejected):
            yield f"after a deploy, the replicas hold {counts} sessions"
