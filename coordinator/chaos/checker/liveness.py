"""Check guarantees 7 and 8: the final state equals the replayed log, and the cell has recovered."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from coordinator.chaos.checker.chain import AcceptedBatch
from coordinator.chaos.checker.history import FinalState, History, SandboxRef, Status
from coordinator.chaos.checker.model import LogModel
from coordinator.chaos.checker.safety import by_sandbox

_NO_CAPACITY = ("no_replicas", "waiting_for_capacity")
_REQUESTED_STOPS = ("revoked", "authority_revoked", "runtime_gone")
"""An authority, an operator or the sandbox's owner asked for these."""
MAX_AHEAD_S = 60
"""With logged time further ahead than this, a command expires as it is sent."""


class Replayed(NamedTuple):
    """The checker's own replay, at the batch that Redis last held."""

    statuses: dict[SandboxRef, Status]
    without_capacity: set[SandboxRef]
    """The sandboxes whose pool has no replica with room."""
    with_bad_policy: frozenset[SandboxRef] = frozenset()


def replayed_state(model: LogModel) -> Replayed:
    sandboxes = {
        ref: one for ref, one in model.sandboxes.items() if one.statuses and not one.compacted
    }
    held = Counter(state.owner for state in sandboxes.values())
    with_capacity = {
        joined["pool"]
        for replica, joined in model.replicas.items()
        if ("replica", replica) not in model.ended
        and not model.cordoned.get(replica)
        and held[replica] < joined["capacity"]
    }
    statuses = {sandbox: state.status for sandbox, state in sandboxes.items()}
    stuck = {sandbox for sandbox, state in sandboxes.items() if state.pool not in with_capacity}
    bad = frozenset(sandbox for sandbox, state in sandboxes.items() if state.has_bad_policy)
    return Replayed(statuses, stuck, bad)


def replay(final_state: FinalState, replayed: Replayed) -> Iterator[str]:
    for sandbox in sorted({*final_state.statuses, *replayed.statuses}):
        shown, logged = final_state.statuses.get(sandbox), replayed.statuses.get(sandbox)
        if shown != logged:
            yield f"{sandbox}: the cell shows {shown}, and its log gives {logged}"


def permanent_damage(history: History, batch: AcceptedBatch) -> Iterator[str]:
    """Yield what a batch did that the end of the faults could not undo."""
    allowed = _REQUESTED_STOPS + (("recovery_failed",) if history.recovery_limited else ())
    for event in (event for decision in batch.decisions for event in decision["events"]):
        if event["kind"] == "generation_stopped" and event["cause"] not in allowed:
            sandbox = SandboxRef(event["workspace"], event["sandbox"])
            yield f"batch {batch.seq}: nobody asked for {sandbox} to stop ({event['cause']})"
    ahead_s = batch.wall_ms / 1000 - history.unix_offset_s - batch.landed
    if math.isfinite(batch.landed) and ahead_s > MAX_AHEAD_S:
        yield "the log's time ran ahead of the true time, so commands expire until that catches up"


def recovery(history: History, final_state: FinalState, replayed: Replayed) -> Iterator[str]:
    spans = by_sandbox(history.spans)
    late = f"{final_state.at - history.healed:.0f} s after the last fault"
    for sandbox, status in final_state.statuses.items():
        reason = final_state.reasons[sandbox]
        if status.phase == "active":
            serving = [s.since for s in spans[sandbox] if not s.closed and s.epoch == status.epoch]
            if not serving:
                yield f"{sandbox}: {late}, its owner's check() fails"
            elif (took_s := min(serving) - history.healed) > history.recovery_bound_s:
                yield f"{sandbox}: it took {took_s:.1f} s to recover"
        elif status.phase == "stopped" and reason is None:
            yield f"{sandbox}: it stopped, and does not say why"
        elif status.phase in ("pending", "reserved", "releasing"):
            no_capacity = reason in _NO_CAPACITY and sandbox in replayed.without_capacity
            excused = status.phase == "pending" and no_capacity
            if not excused and sandbox not in final_state.rejected:
                yield f"{sandbox}: {late}, it is {status.phase} ({reason})"
    for sandbox in sorted(final_state.rejected - replayed.with_bad_policy):
        yield f"{sandbox}: {late}, it is shown as rejected, and its policy is good"
    for sandbox in history.survivors:
        if (found := final_state.statuses.get(sandbox)) and found.phase != "active":
            why = final_state.reasons[sandbox]
            yield f"{sandbox}: it could have recovered, and is {found.phase} ({why})"
        waiting = history.without_replicas
        if waiting and (reason := waiting.reasons.get(sandbox)) != "no_replicas":
            yield f"{sandbox}: its pool had no replica, and it gave the reason {reason}"
    for sandbox in history.undisturbed:
        if len(spans[sandbox]) != 1 or spans[sandbox][0].closed:
            yield f"{sandbox}: its session was interrupted"
