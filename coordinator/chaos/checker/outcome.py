"""Guarantees 7 and 8: what the faults left behind, and how the run ended."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from coordinator.chaos.checker.account import Account
from coordinator.chaos.checker.chain import Accepted
from coordinator.chaos.checker.history import Box, Ending, History, Status
from coordinator.chaos.checker.safety import by_box

_NO_ROOM = ("no_replicas", "waiting_for_capacity")
_ORDERED_STOPS = ("revoked", "authority_revoked", "runtime_gone")
"""An authority, an operator or the sandbox's owner asked for these."""
MOST_AHEAD_S = 60
"""With logged time further ahead than this, a command expires as it is sent."""


class Picture(NamedTuple):
    """The checker's own replay, at the batch that Redis last held."""

    statuses: dict[Box, Status]
    stranded: set[Box]
    """Those whose pool has no room."""


def picture(account: Account) -> Picture:
    lives = {box: life for box, life in account.lives.items() if life.statuses}
    held = Counter(life.owner for life in lives.values())
    roomy = {
        joined["pool"]
        for replica, joined in account.replicas.items()
        if ("replica", replica) not in account.ended
        and not account.cordoned.get(replica)
        and held[replica] < joined["capacity"]
    }
    statuses = {box: life.status for box, life in lives.items()}
    return Picture(statuses, {box for box, life in lives.items() if life.pool not in roomy})


def replay(ending: Ending, replayed: Picture) -> Iterator[str]:
    for box in sorted({*ending.statuses, *replayed.statuses}):
        shown, logged = ending.statuses.get(box), replayed.statuses.get(box)
        if shown != logged:
            yield f"{box}: the cell shows {shown}, and its log gives {logged}"


def lasting_harm(history: History, batch: Accepted) -> Iterator[str]:
    """Yield what a batch did that the end of the faults could not undo."""
    allowed = (*_ORDERED_STOPS, "recovery_failed") if history.recovery_limited else _ORDERED_STOPS
    for event in (event for decision in batch.decisions for event in decision["events"]):
        if event["kind"] == "generation_stopped" and event["cause"] not in allowed:
            box = Box(event["workspace"], event["sandbox"])
            yield f"batch {batch.seq}: nobody asked for {box} to stop ({event['cause']})"
    ahead_s = batch.wall_ms / 1000 - history.unix_offset_s - batch.landed
    if math.isfinite(batch.landed) and ahead_s > MOST_AHEAD_S:
        yield "the log's time ran ahead of the true time, so commands expire until that catches up"


def recovery(history: History, ending: Ending, replayed: Picture) -> Iterator[str]:
    spans, late = by_box(history.spans), f"{ending.at - history.healed:.0f} s after the last fault"
    for box, status in ending.statuses.items():
        reason = ending.reasons[box]
        if status.phase == "active":
            serving = [s.since for s in spans[box] if not s.closed and s.epoch == status.epoch]
            if not serving:
                yield f"{box}: {late}, its owner's check() fails"
            elif (took_s := min(serving) - history.healed) > history.recovery_bound_s:
                yield f"{box}: it took {took_s:.1f} s to recover"
        elif status.phase == "stopped" and reason is None:
            yield f"{box}: it stopped, and does not say why"
        elif status.phase in ("pending", "reserved", "releasing"):
            excused = status.phase == "pending" and reason in _NO_ROOM and box in replayed.stranded
            if not excused:
                yield f"{box}: {late}, it is {status.phase} ({reason})"
    for box in history.survivors:
        if (found := ending.statuses.get(box)) and found.phase != "active":
            yield f"{box}: it could have recovered, and is {found.phase} ({ending.reasons[box]})"
        waiting = history.without_replicas
        if waiting and (reason := waiting.reasons.get(box)) != "no_replicas":
            yield f"{box}: its pool had no replica, and it gave the reason {reason}"
    for box in history.undisturbed:
        if len(spans[box]) != 1 or spans[box][0].closed:
            yield f"{box}: its session was interrupted"
