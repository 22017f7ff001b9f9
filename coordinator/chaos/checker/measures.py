"""Measure freezes, revocations and recoveries from a history."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from coordinator.chaos.checker.history import History, Span
from coordinator.chaos.checker.safety import by_sandbox, revocations


class ServiceGap(NamedTuple):
    """The time between two spans of one generation, when `check()` passed nowhere."""

    before: Span
    after: Span
    suspended: bool


def gaps(history: History) -> Iterator[ServiceGap]:
    calls = by_sandbox(c for c in history.calls if c.kind == "suspend" and c.outcome != "refused")
    for sandbox, spans in by_sandbox(history.spans).items():
        for before, after in pairwise(sorted(spans, key=lambda span: span.since)):
            revised = before.epoch == after.epoch and _terms(before) != _terms(after)
            if before.generation != after.generation or revised or after.since <= before.until:
                continue
            # A suspend whose outcome is unknown may have been applied long after it was sent.
            suspended = any(
                call.began <= after.since
                and (call.status.epoch >= before.epoch if call.status else True)
                and call.ended >= before.since - (0 if call.status else history.recovery_bound_s)
                for call in calls[sandbox]
            )
            yield ServiceGap(before, after, suspended)


def durations(history: History) -> dict[str, list[float]]:
    """Return seconds by measure. A revocation is any call that ends a session's authority."""
    last_passed: defaultdict[tuple[float, float], float] = defaultdict(lambda: -math.inf)
    for call, span in revocations(history):
        last_passed[call.began, call.ended] = max(last_passed[call.began, call.ended], span.until)
    return {
        "freeze": [b.since - a.until for a, b, suspended in gaps(history) if not suspended],
        "revocation": [max(at - ended, 0) for (_, ended), at in last_passed.items()],
        "revocation_from_call": [max(at - began, 0) for (began, _), at in last_passed.items()],
        "recovery": list(history.recoveries_s),
        "request": [each.answered - each.began for each in history.requests if each.answered],
    }


def percentiles(seconds: Sequence[float]) -> dict[str, float | None]:
    """Compute percentiles by nearest rank, so that each is a value that was measured."""
    ordered = sorted(seconds)
    ranks = {"p50": 0.5, "p95": 0.95, "p99": 0.99, "max": 1.0}
    return {"count": len(ordered)} | {
        name: round(ordered[math.ceil(share * len(ordered)) - 1], 3) if ordered else None
        for name, share in ranks.items()
    }


def _terms(span: Span) -> tuple[int, int]:
    return span.policy_revision, span.auth_epoch
