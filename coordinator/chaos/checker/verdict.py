"""One verdict on a history."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

from coordinator.chaos.checker import outcome, safety
from coordinator.chaos.checker.account import Account, Violation
from coordinator.chaos.checker.chain import Broken, Reader, key_id, opened
from coordinator.chaos.checker.history import History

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
class Verdict:
    violations: list[Violation]
    lacking: list[str]
    """What the run would need more of, for the absence of violations to mean something."""
    met: Counter[str] = field(default_factory=Counter)
    """The kinds of record, event and refusal in the log."""

    @property
    def word(self) -> Literal["passed", "violated", "inconclusive"]:
        return "violated" if self.violations else "inconclusive" if self.lacking else "passed"


def judge(history: History) -> Verdict:
    reader, account, ending = Reader(history), Account(), history.ending
    head = opened(ending.head, history.cell) if ending else None
    found = [Violation(8, failure) for failure in history.failures]
    replayed = None
    try:
        for batch in reader.accepted():
            account.add(batch)
            found += [Violation(8, text) for text in outcome.lasting_harm(history, batch)]
            if head and head.body["hash"] == reader.hashes[-1]:
                replayed = outcome.picture(account)
    except Broken as error:
        found.append(Violation(7, str(error)))
    found += account.violations
    for number, rule in _RULES.items():
        found += [Violation(number, text) for text in rule(history, account)]
    if ending is None:
        found.append(Violation(8, "the cell did not answer again after the faults had stopped"))
    elif replayed is None or head is None or key_id(head.key) not in account.keys:
        found.append(Violation(7, "the signed head in Redis names a batch that the log lacks"))
    else:
        found += [Violation(7, text) for text in outcome.replay(ending, replayed)]
        found += [Violation(8, text) for text in outcome.recovery(history, ending, replayed)]
    return Verdict(sorted(set(found)), _lacking(history), reader.met + account.met)


def _lacking(history: History) -> list[str]:
    calls = [call for call in history.calls if call.kind != "lookup"]
    epochs = [{span.epoch for span in spans} for spans in safety.by_box(history.spans).values()]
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
    return [*history.doubts, *(f"it lacks {what}" for what, there in needs.items() if not there)]
