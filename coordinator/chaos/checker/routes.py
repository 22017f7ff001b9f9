"""Check that pushing a command, in place of putting it on its lane, weakens nothing."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

import msgpack

from coordinator.chaos.checker.history import History
from coordinator.chaos.checker.model import LogModel

_MAY_BE_PUSHED = ("suspend", "resume", "inspect")


def pushes(history: History, model: LogModel) -> Iterator[str]:
    """Yield violations of guarantee 3."""
    if history.lanes is None:
        return
    on_a_lane = {name for record in history.lanes for name in _command_ids(record)}
    for name, kind in model.applied.items():
        if kind not in _MAY_BE_PUSHED and name not in on_a_lane:
            yield f"the {kind} {name} was on no lane, so a recovery would lose it"
    reasons: defaultdict[str, set[str | None]] = defaultdict(set)
    for call in history.calls:
        reasons[call.command_id or ""].add(call.reason)
    for name, kind in model.applied.items():
        if reasons.get(name) == {"rate_limited"} and name not in on_a_lane:
            yield f"the {kind} {name} was refused for its rate, and a replay of its push applied it"


def _command_ids(record: bytes) -> list[str]:
    with suppress(ValueError, TypeError, KeyError, msgpack.UnpackException):
        return [one["id"] for one in msgpack.unpackb(msgpack.unpackb(record)["body"])["requests"]]
    return []
