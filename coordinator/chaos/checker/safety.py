"""Check guarantees 1 to 6 against what the processes observed. Each rule yields its violations."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from typing import TypeVar

import msgpack

from coordinator.chaos.checker.history import (
    COMPACTED,
    Call,
    FencedWrite,
    History,
    SandboxRef,
    Span,
)
from coordinator.chaos.checker.model import LogModel

T = TypeVar("T", Call, Span, FencedWrite)

NEVER = float("inf")
_NOT_FINAL: tuple[str, ...] = (
    "expired",
    "rate_limited",
    "key_revoked",
    "unknown_key",
    "command_id_reused",
)
_NOT_FINAL += ("unknown_format",)
"""These refusals apply to one copy of a command, so a retry with its id may still succeed."""
_ENDS = {"evict": "replica", "attest_death": "replica", "revoke_key": "key"}
_ENDS |= {"delete_workspace": "workspace"}


def by_sandbox(observed: Iterable[T]) -> defaultdict[SandboxRef | None, list[T]]:
    groups: defaultdict[SandboxRef | None, list[T]] = defaultdict(list)
    for one in observed:
        groups[one.sandbox].append(one)
    return groups


def one_owner(history: History, model: LogModel) -> Iterator[str]:
    for sandbox, spans in by_sandbox(history.spans).items():
        last: Span | None = None  # of the earlier sessions, the one that passed latest
        for span in sorted(spans, key=lambda span: (span.epoch, span.since)):
            rival = last and (last.epoch, last.replica) != (span.epoch, span.replica)
            # Outage grace gives up this half of the guarantee, for that long.
            if last and rival and last.until - _grace_s(history, model) >= span.since:
                both_s = last.until - span.since
                yield f"{sandbox}: {_who(last)} still passed {both_s:.3f} s after {_who(span)} did"
            elif last and rival and last.epoch == span.epoch:
                yield f"{sandbox}: {_who(last)} and {_who(span)} shared an epoch"
            last = span if last is None or span.until > last.until or rival else last
    runs: defaultdict[tuple[SandboxRef, str], list[FencedWrite]] = defaultdict(list)
    for write in history.writes:
        runs[write.sandbox, write.generation].append(write)
    for before, after in (pair for writes in runs.values() for pair in pairwise(writes)):
        if after.epoch < before.epoch:
            yield f"{after.sandbox}: the runtime accepted epoch {after.epoch} after {before.epoch}"
        elif after.epoch == before.epoch and after.replica != before.replica:
            yield f"{after.sandbox}: the runtime accepted two replicas at epoch {after.epoch}"


def epochs_rise(history: History, model: LogModel) -> Iterator[str]:
    for earlier, later in _regressions(history, lambda call: call.status and call.status.epoch):
        yield f"{later.sandbox}: a {later.kind} showed a lower epoch than an earlier {earlier.kind}"


def durable_before_visible(history: History, model: LogModel) -> Iterator[str]:
    for span in history.spans:
        activations = model.sandboxes[span.sandbox].activations
        if activations.get((span.epoch, span.replica, span.generation), NEVER) > span.since:
            yield f"{span.sandbox}: {_who(span)} passed before the log held its activation"
    for sandbox, generation, epoch, replica, at in history.writes:
        if model.sandboxes[sandbox].activations.get((epoch, replica, generation), NEVER) > at:
            yield f"{sandbox}: the runtime thawed at epoch {epoch} before the log activated it"
    first: dict[tuple[str, str], Call] = {}
    for call in history.calls:
        if call.sandbox and call.status:
            held_at = model.sandboxes[call.sandbox].statuses.get(call.status, NEVER)
            if held_at > call.ended:
                yield f"{call.sandbox}: {call.kind} gave {call.status}, which the log did not hold"
        if call.outcome == "ok" and _logged_at(call, model) > call.ended:
            yield f"{_what(call)} was acknowledged, and the log did not hold it"
        final = call.outcome == "ok" or call.reason not in (None, *_NOT_FINAL)
        if call.kind == "revoke" and call.reason == "out_of_scope" and call.sandbox:
            # A revocation has no outcome to repeat, and its workspace may have gone since.
            final = model.ended.get(("workspace", call.sandbox.workspace), NEVER) > call.ended
        if call.command_id and final:
            earlier = first.setdefault(_command(call, model), call)
            # A repeated revocation is answered with the sandbox's present status.
            same_status = earlier.status == call.status or call.kind == "revoke"
            if not same_status or earlier.reason != call.reason:
                yield f"{_what(call)} got another outcome when it was repeated"
            answers = model.answers[_command(call, model)]
            if call.outcome == "refused" and any(accepted for _, accepted in answers):
                yield f"{_what(call)} was refused as {call.reason}, and was applied"


def bounded_revocation(history: History, model: LogModel) -> Iterator[str]:
    bound_s = history.lease_s + history.drift_s + _grace_s(history, model)
    for call, span in revocations(history):
        if (late_s := span.until - call.ended) > bound_s:
            yield f"{span.sandbox}: {_who(span)} passed {late_s:.3f} s after {_what(call)}"


def no_way_back(history: History, model: LogModel) -> Iterator[str]:
    def revision(call: Call) -> int | None:
        return call.status and call.status.policy_revision

    for earlier, later in _regressions(history, revision):
        yield f"{later.sandbox}: a {later.kind} showed an older revision than a {earlier.kind} had"
    for sandbox, spans in by_sandbox(history.spans).items():
        for before, after in pairwise(sorted(spans, key=lambda span: (span.epoch, span.since))):
            if after.policy_revision < before.policy_revision or (
                after.auth_epoch < before.auth_epoch
            ):
                yield f"{sandbox}: {_who(after)} went back to an older revision"
    first_used: dict[object, bytes] = {}
    for use in history.programs:
        if first_used.setdefault(use[:3], use.sha256) != use.sha256:
            yield f"{use.sandbox}: {use.path} was allowed after it had changed"
    removed: dict[object, float] = {}
    for call in history.calls:
        if call.outcome == "ok" and call.kind in ("delete", "revoke", "revoke_key"):
            what = call.sandbox, call.target
            removed[what] = min(removed.get(what, NEVER), call.ended)
    for call, began in _first_tries(history):
        if call.outcome != "ok" or call.kind == "lookup":
            continue
        needs: list[object] = [(None, call.key)]
        if call.kind in ("admit", "restart", "resume") and call.status:
            needs += [(call.sandbox, None), (call.sandbox, call.status.generation)]
        if any(removed.get(what, NEVER) < began for what in needs):
            yield f"{_what(call)} succeeded after the removal of what it needs"


def scope(history: History, model: LogModel) -> Iterator[str]:
    for call in history.calls:
        signed = call.outcome == "ok" and call.kind != "lookup"
        if signed and call.sandbox and not model.may_command(call.key, call.sandbox.workspace):
            yield f"{_what(call)} was answered for another workspace's key"
    for frame in map(msgpack.unpackb, history.shared):
        if frame["v"] >= 2 and "ciphertext" not in msgpack.unpackb(frame["body"]):
            yield f"a {frame['purpose']} message was left readable on a topic that tenants share"


def revocations(history: History) -> Iterator[tuple[Call, Span]]:
    """Yield each acknowledged call with each span whose authority it ended."""
    spans = by_sandbox(history.spans)
    for call in history.calls:
        if call.outcome == "ok" and call.kind not in ("lookup", "inspect", "admit", "resume"):
            near = history.spans if call.sandbox is None else spans[call.sandbox]
            yield from ((call, s) for s in near if s.closed_at >= call.began and _ends(call, s))


def _ends(call: Call, span: Span) -> bool:
    status = call.status
    match call.kind:
        case "delete":
            return True
        case "revoke":
            return span.generation == call.target
        case "revise" if status:
            rotated = span.auth_epoch < (call.auth_epoch or 0)
            return rotated or span.policy_revision < status.policy_revision
        case "restart" if status:
            return span.generation != call.target and span.epoch <= status.epoch
        case "suspend" if status:
            return span.epoch <= status.epoch
        case "delete_workspace":
            return span.sandbox.workspace == call.target
        case "evict" | "attest_death":
            return span.replica == call.target
    return False


def _logged_at(call: Call, model: LogModel) -> float:
    if call.command_id is not None:
        answers = model.answers[_command(call, model)]
        logged_at = min((at for at, accepted in answers if accepted), default=NEVER)
        if call.sandbox is not None and call.kind == "revoke":  # a deletion makes it needless
            return min(logged_at, model.sandboxes[call.sandbox].deleted_at)
        return logged_at
    if call.kind in _ENDS:
        return model.ended.get((_ENDS[call.kind], call.target or ""), NEVER)
    if call.sandbox is not None and call.kind in ("revoke", "delete"):
        state = model.sandboxes[call.sandbox]
        retired_at = state.retired.get(call.target or "", NEVER)
        return min(retired_at, state.deleted_at)
    return -NEVER


def _first_tries(history: History) -> Iterator[tuple[Call, float]]:
    """Yield each call with when its command was first sent, as a retry gets the first answer."""
    sent: dict[str, float] = {}
    for call in sorted(history.calls, key=lambda call: call.began):
        yield call, sent.setdefault(call.command_id, call.began) if call.command_id else call.began


def _regressions(
    history: History, value: Callable[[Call], int | None]
) -> Iterator[tuple[Call, Call]]:
    """Yield the signed replies whose value is lower than one seen before the call began."""
    moments = [(call.ended, 1, call) for call in history.calls]
    moments += [(began, 0, call) for call, began in _first_tries(history) if call.kind != "lookup"]
    highest: dict[SandboxRef | None, tuple[int, Call]] = {}
    for _, answered, call in sorted(moments, key=lambda moment: moment[:2]):
        if (seen := value(call)) is None or call.status == COMPACTED:
            continue
        top, holder = highest.get(call.sandbox, (-1, call))
        if answered and seen > top:
            highest[call.sandbox] = seen, call
        elif not answered and seen < top:
            yield holder, call


def _grace_s(history: History, model: LogModel) -> float:
    return model.grace_s * (1 + history.drift_s / history.lease_s)


def _command(call: Call, model: LogModel) -> tuple[str, str]:
    return model.keys.get(call.key, ("", ""))[1], call.command_id or ""


def _who(span: Span) -> str:
    return f"{span.replica_name} at epoch {span.epoch}"


def _what(call: Call) -> str:
    return f"the {call.kind} of {call.sandbox or call.target}"
