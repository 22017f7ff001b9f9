"""Run every check on a history."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

from coordinator.chaos.checker import liveness, planned, routes, safety
from coordinator.chaos.checker.chain import BrokenLog, ReferenceReader, key_id, open_frame
from coordinator.chaos.checker.history import History
from coordinator.chaos.checker.model import LogModel, Violation

GUARANTEES = {
    1: "One owner",
    2: "Epochs only rise",
    3: "Durable before visible",
    4: "Bounded revocation",
    5: "No way back",
    6: "Scope",
    7: "Replay",
    8: "Recovery",
}
SEAMLESS = 0
"""Stands in place of a guarantee's number, for the rules in `planned`."""
TITLES = {number: f"Guarantee {number}, {name.lower()}" for number, name in GUARANTEES.items()}
TITLES[SEAMLESS] = "Moves and sleep that agents do not notice"
_RULES = {
    1: safety.one_owner,
    2: safety.epochs_rise,
    3: safety.durable_before_visible,
    4: safety.bounded_revocation,
    5: safety.no_way_back,
    6: safety.scope,
}
FEWEST_COMMANDS = 10


@dataclass
class CheckResult:
    violations: list[Violation]
    lacking: list[str]
    """What the run lacks, without which the absence of violations would mean little."""
    counts: Counter[str] = field(default_factory=Counter)
    """How often each kind of record, event and refusal is in the log."""

    @property
    def verdict(self) -> Literal["passed", "violated", "inconclusive"]:
        return "violated" if self.violations else "inconclusive" if self.lacking else "passed"


def check_history(history: History) -> CheckResult:
    reader, model, final_state = ReferenceReader(history), LogModel(), history.final_state
    head = open_frame(final_state.head, history.cell) if final_state else None
    found = [Violation(8, failure) for failure in history.failures]
    replayed, plans = None, planned.PlanModel()
    try:
        for batch in filter(None, map(reader.read, history.log)):
            model.add(batch)
            plans.add(batch)
            found += [Violation(8, text) for text in liveness.permanent_damage(history, batch)]
            if head and head.body["hash"] == reader.hashes[-1]:
                replayed = liveness.replayed_state(model)
        if not reader.hashes:
            raise BrokenLog("the log has no first record signed by the root key")
    except BrokenLog as error:
        found.append(Violation(7, str(error)))
    found += model.violations
    for number, rule in _RULES.items():
        found += [Violation(number, text) for text in rule(history, model)]
    found += [Violation(3, text) for text in routes.pushes(history, model)]
    found += [Violation(SEAMLESS, text) for text in planned.check(history, model, plans)]
    if final_state is None:
        found.append(Violation(8, "the cell did not answer again after the faults had stopped"))
    elif replayed is None or head is None or key_id(head.key) not in model.keys:
        found.append(Violation(7, "the signed head in Redis names a batch that the log lacks"))
    else:
        found += [Violation(7, text) for text in liveness.replay(final_state, replayed)]
        found += [Violation(8, text) for text in liveness.recovery(history, final_state, replayed)]
    return CheckResult(sorted(set(found)), _lacking(history), reader.counts + model.counts)


def _lacking(history: History) -> list[str]:
    calls = [call for call in history.calls if call.kind != "lookup"]
    epochs = [{span.epoch for span in spans} for spans in safety.by_sandbox(history.spans).values()]
    reasons = {call.reason for call in calls}
    needs = {
        f"{FEWEST_COMMANDS} acknowledged commands": (
            sum(call.outcome == "ok" for call in calls) >= FEWEST_COMMANDS
        ),
        "a sandbox that ran at two epochs": any(len(some) > 1 for some in epochs),
        "a write that a fence accepted": history.writes,
        "the revocation of a running session": next(safety.revocations(history), None),
        "an attempt to bring something back": reasons
        & {"sandbox_deleted", "generation_retired", "stale_revision"},
        "an attempt on another workspace": "out_of_scope" in reasons,
        "a fault that took effect": any(fault.proof for fault in history.faults),
    }
    return [*history.caveats, *(f"it lacks {what}" for what, there in needs.items() if not there)]
