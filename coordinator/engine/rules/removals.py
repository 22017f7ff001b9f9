"""The rules for revoking a generation and deleting a sandbox.

A removal can overtake the admission that it is meant for, so by default it is recorded even for
what the cell has not seen. A conditional removal depends on the state in which it is decided. The
revocations lane never expires, so such a request is remembered for good, and a later copy of it
changes nothing.
"""

from coordinator.engine.rules import quotas
from coordinator.engine.rules.context import RuleContext, RuleResult, refuse
from coordinator.engine.rules.rows import Sandbox
from coordinator.engine.rules.state import State
from coordinator.engine.rules.terminations import end_generation
from coordinator.protocol import commands as c
from coordinator.protocol import events as e
from coordinator.protocol.enums import Cause, Phase, Reason
from coordinator.protocol.replies import Refusal
from coordinator.protocol.values import SandboxKey

_CONDITION_FAILED = (Reason.UNKNOWN_SANDBOX, Reason.WRONG_GENERATION, Reason.NOT_SELECTED)
_NEVER_ADMITTED = refuse(
    Reason.UNKNOWN_SANDBOX, "no sandbox with this id has been admitted, so nothing was changed"
)


def revoke(context: RuleContext, sandbox: Sandbox | None, command: c.Revoke) -> RuleResult:
    current = sandbox.generation if sandbox and sandbox.admission else None
    generation = command.generation or current
    if generation is None or (command.if_admitted and current is None):
        return _NEVER_ADMITTED
    if command.if_admitted and generation != current:
        detail = f"the current generation is {current}, so nothing was changed"
        return refuse(Reason.WRONG_GENERATION, detail)
    if sandbox is not None and generation in sandbox.retired:
        return []
    stopped = e.GenerationStopped(
        workspace=command.workspace,
        sandbox=command.sandbox,
        generation=generation,
        cause=Cause.REVOKED,
    )
    if sandbox is not None and generation == current:
        return [*end_generation(context, sandbox, Cause.REVOKED), stopped]
    return quotas.no_room_for_unseen(context, command.workspace) or [stopped]


def delete(context: RuleContext, sandbox: Sandbox | None, command: c.Delete) -> RuleResult:
    if command.if_admitted and not (sandbox and sandbox.admission):
        return _NEVER_ADMITTED
    event = deleted(command.key, Cause.DELETED)
    if sandbox is not None:
        return [*end_generation(context, sandbox, Cause.DELETED), event]
    return quotas.no_room_for_unseen(context, command.workspace) or [event]


def deleted(key: SandboxKey, cause: Cause) -> e.SandboxDeleted:
    return e.SandboxDeleted(workspace=key.workspace, sandbox=key.id, cause=cause)


def is_conditional(command: c.Removal) -> bool:
    of_the_current = isinstance(command, c.Revoke) and command.current
    return bool(command.if_admitted or command.selector or of_the_current)


def first_result(state: State, command: c.Removal, request: bytes) -> RuleResult | None:
    """Return the result for a copy of a conditional removal that was decided before, or None."""
    if state.tombstones.is_spent(command.workspace, request, None):
        return []
    for reason in _CONDITION_FAILED:
        if state.tombstones.is_spent(command.workspace, request, reason):
            return refuse(reason, "this request was refused when it first came, and stays refused")
    return None


def must_be_spent(context: RuleContext, command: c.Removal, result: RuleResult) -> bool:
    """Say whether to remember a conditional removal, because a later copy could do more."""
    if (row := context.state.find(command.key)) and row.goal is Phase.DELETED:
        return False
    if isinstance(result, Refusal):
        could_do_more = result.reason in _CONDITION_FAILED
    else:
        could_do_more = isinstance(command, c.Revoke) and bool(command.current)
        if result:
            return could_do_more
    return could_do_more and not quotas.no_room_for_unseen(context, command.workspace)
