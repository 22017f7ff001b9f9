"""Summarize one run or many, as figures and as a page."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from coordinator.chaos.causes import Causes
from coordinator.chaos.checker import measures
from coordinator.chaos.checker.check import TITLES, check_history
from coordinator.chaos.checker.history import History
from coordinator.ops.timeline import Band, Bar, Marker, Table, Timeline

MAX_LISTED = 50
MAX_INCONCLUSIVE = 0.1
"""The share of seeds that may be too quiet to prove anything."""
_TONES: dict[str, Literal["good", "warn", "bad"]]
_TONES = {"passed": "good", "inconclusive": "warn", "violated": "bad"}
_MEASURES = {
    "freeze": "Freeze: check() passes nowhere",
    "revocation": "Revocation, from its acknowledgement",
    "revocation_from_call": "Revocation, from the call",
    "recovery": "Recovery, from the last fault",
    "request": "An agent's request, until its answer begins",
}


@dataclass
class Report:
    runs: Counter[str] = field(default_factory=Counter)
    """How many runs had each verdict."""
    violations: Counter[int] = field(default_factory=Counter)
    findings: list[dict[str, Any]] = field(default_factory=list)
    lacking: Counter[str] = field(default_factory=Counter)
    faults: Counter[str] = field(default_factory=Counter)
    operations: int = 0
    requests: int = 0
    failed_requests: int = 0
    lost: int = 0
    """Generations stopped by a `recovery_ms` that was set. They are in none of the times."""
    seconds: defaultdict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    states: Counter[str] = field(default_factory=Counter)
    """How many runs reached each notable state."""

    @classmethod
    def of(cls, history: History, repeat: str, counts: Counter[str] | None = None) -> "Report":
        result = check_history(history)
        findings = [
            {"guarantee": number, "text": text, "repeat": repeat}
            for number, text in result.violations[:MAX_LISTED]
        ]
        return cls(
            runs=Counter([result.verdict]),
            violations=Counter(number for number, _ in result.violations),
            findings=findings,
            lacking=Counter(result.lacking),
            faults=Counter(fault.kind for fault in history.faults if fault.proof),
            operations=len(history.calls),
            requests=len(history.requests),
            failed_requests=sum(each.error is not None for each in history.requests),
            lost=result.counts["generation_stopped: recovery_failed"],
            seconds=defaultdict(list, measures.durations(history)),
            states=Counter({*(result.counts + (counts or Counter())), *_states_reached(history)}),
        )

    def add(self, other: "Report") -> None:
        for name in ("runs", "violations", "lacking", "faults", "states"):
            getattr(self, name).update(getattr(other, name))
        self.findings += other.findings[: min(3, MAX_LISTED - len(self.findings))]
        self.operations += other.operations
        self.requests += other.requests
        self.failed_requests += other.failed_requests
        self.lost += other.lost
        for name, values in other.seconds.items():
            self.seconds[name] += values

    @property
    def verdict(self) -> str:
        unsure = self.runs["inconclusive"] > MAX_INCONCLUSIVE * self.runs.total()
        return "violated" if self.violations else "inconclusive" if unsure else "passed"

    def document(self) -> dict[str, Any]:
        return {
            "ok": self.verdict == "passed",
            "violations": self.violations.total(),
            "faults": self.faults.total(),
            "operations": self.operations,
            "requests": self.requests,
            "failed_requests": self.failed_requests,
            "verdict": self.verdict,
            "runs": dict(self.runs),
            "findings": self.findings,
            "lacking": dict(self.lacking),
            "seconds": {name: measures.percentiles(self.seconds[name]) for name in _MEASURES},
            "never_recovered": self.lost,
            "states": dict(sorted(self.states.items())),
        }

    def summary(self) -> str:
        counts = self.violations.total(), self.faults.total(), self.operations
        text = "{:,} violations, {:,} faults, {:,} operations".format(*counts)
        if self.requests:
            text += f", {self.requests:,} requests, failed_requests: {self.failed_requests}"
        if self.runs.total() > 1:
            text += f" in {self.runs.total():,} runs, {self.runs['inconclusive']:,} inconclusive"
        return f"{self.verdict.capitalize()}: {text}."

    def times(self) -> Table:
        rows = [
            [title, *measures.percentiles(self.seconds[name]).values()]
            for name, title in _MEASURES.items()
            if name != "request" or self.requests
        ]
        rows.append(["Frozen until its recovery_ms ran out", self.lost, *[None] * 4])
        return Table("Times", ["seconds", "count", "p50", "p95", "p99", "max"], rows)

    def page(self, title: str, history: History) -> Timeline:
        """Build the page, with the ownership and the faults of one run."""
        held = "inconclusive" if self.verdict == "inconclusive" else "held"
        verdicts = [
            [rule, "violated" if self.violations[number] else held]
            for number, rule in TITLES.items()
        ]
        start = history.began
        faults = [
            [f"{f.began - start:.1f}", f"{f.ended - f.began:.1f}", f.kind, f.target, f.proof]
            for f in sorted(history.faults, key=lambda fault: fault.began)
        ]
        tables = [
            Table(
                "Violations",
                ["guarantee", "what", "repeat"],
                [[*f.values()] for f in self.findings],
            ),
            Table("Guarantees", ["guarantee", "verdict"], verdicts),
            self.times(),
            Table("Inconclusive", ["why", "runs"], self.lacking.most_common()),
            Table("Faults", ["at (s)", "for (s)", "fault", "target", "proof"], faults),
            Table("States reached", ["state", "runs"], self.states.most_common()[::-1]),
        ]
        bands = [
            Band(f"{fault.kind}: {fault.target}", fault.began - start, fault.ended - start)
            for fault in history.faults
            if fault.proof
        ]
        tone = _TONES[self.verdict]
        shown = [table for table in tables if table.rows]
        bars, marks = list(_bars(history)), list(_marks(history))
        return Timeline(title, self.summary(), bars, marks, bands, shown, tone)


def _bars(history: History) -> Iterator[Bar]:
    start, causes = history.began, Causes(history)
    for before, after, suspended in measures.gaps(history):
        times = before.until - start, after.since - start
        cause = None if suspended else causes.of_its_end(before, before.epoch == after.epoch)
        yield Bar(str(before.sandbox), "suspended" if suspended else "frozen", *times, cause=cause)
    last = {span.sandbox: span for span in sorted(history.spans, key=lambda span: span.since)}
    for span in history.spans:
        times = span.since - start, span.until - start
        cause = causes.of_its_end(span) if span.closed and last[span.sandbox] is span else None
        yield Bar(str(span.sandbox), "active", *times, span.replica_name, span.epoch, cause)


def _marks(history: History) -> Iterator[Marker]:
    for call in history.calls:
        if call.outcome == "ok" and call.kind in ("revise", "revoke", "delete", "restart"):
            at, text = call.ended - history.began, f"{call.kind} acknowledged"
            yield Marker(
                str(call.sandbox), "revision" if call.kind == "revise" else "revocation", at, text
            )


def _states_reached(history: History) -> Iterator[str]:
    yield from (f"call {call.outcome}" for call in history.calls if call.outcome.startswith("un"))
    last: dict[object, float] = {}
    for span in history.spans:
        session = span.sandbox, span.epoch, span.policy_revision, span.auth_epoch
        if session in last:
            yield "session reopened at its epoch"
        last[session] = span.until
