"""Raise a cell's format level, and refuse what needs a higher one."""

from pydantic import BaseModel

from coordinator.engine.rules.context import RuleContext, RuleResult, refuse
from coordinator.engine.rules.state import State
from coordinator.protocol.commands import RaiseLevel
from coordinator.protocol.enums import Reason
from coordinator.protocol.events import LevelRaised
from coordinator.protocol.levels import LATEST_LEVEL, field_above, too_old
from coordinator.protocol.replies import Refusal


def above_the_level(state: State, message: BaseModel) -> Refusal | None:
    """Refuse a message that sets a field which the cell's level lacks. This is the only gate."""
    if state.level == LATEST_LEVEL or (found := field_above(state.level, message)) is None:
        return None
    level, name = found
    return refuse(
        Reason.UNKNOWN_FORMAT,
        f"`{name}` needs format level {level}, and the cell is at level {state.level}; once every "
        "process is upgraded, run `coordinator upgrade finalize`",
    )


def worker_too_old(level: int) -> Refusal:
    return refuse(Reason.UNKNOWN_FORMAT, too_old("the leading worker", "this message", level))


def raise_level(context: RuleContext, command: RaiseLevel) -> RuleResult:
    if command.level > LATEST_LEVEL:
        return worker_too_old(command.level)
    if command.level <= context.state.level:
        return []
    return [LevelRaised(level=command.level)]
