"""End a healthy session at a moment when its owner has no work in flight.

A move starts with a successor, which prepares. The owner is then asked to release the session, and
chooses the moment. Until it does, the session is as active as any other, so no guarantee depends on
a plan. Only a drain's deadline turns a request into an order.
"""

from msgspec.structs import replace

from coordinator.engine.rules import sessions
from coordinator.engine.rules.context import RuleContext, RuleResult
from coordinator.engine.rules.rows import Drain, Replica, Sandbox
from coordinator.protocol import events as e
from coordinator.protocol.enums import Cause, Phase

PATIENCE_MS = 30_000
"""How long a request that is never enforced stays open."""


def move(context: RuleContext, sandbox: Sandbox, cause: Cause, to: str | None) -> list[e.Event]:
    """Plan a move, or make it at once if there is nothing to wait for."""
    drain = context.state.replicas[sandbox.owned.replica].drain
    may_wait = context.state.level >= 2 and not is_overdue(context, drain)
    if sandbox.phase is not Phase.ACTIVE or not may_wait:
        return sessions.end(context, sandbox, cause)
    if to is None:
        return []
    by_ms = context.now.connected_ms + context.timing.activation_ms
    by_ms = min(by_ms, deadline_ms(drain) or by_ms)
    return [
        e.MovePlanned(**sessions.names(sandbox), cause=cause, successor=to, prepare_by_ms=by_ms)
    ]


def deadline_ms(drain: Drain | None) -> int | None:
    limits = (drain.force_at_ms, drain.busy_by_ms) if drain else ()
    return min((at_ms for at_ms in limits if at_ms is not None), default=None)


def is_overdue(context: RuleContext, drain: Drain | None) -> bool:
    return (at_ms := deadline_ms(drain)) is not None and at_ms <= context.now.connected_ms


def is_successor(sandbox: Sandbox | None, replica: Replica, epoch: int) -> bool:
    plan = sandbox.session.plan if sandbox and sandbox.session and sandbox.epoch == epoch else None
    return plan is not None and plan.successor == replica.id


def prepared(context: RuleContext, sandbox: Sandbox) -> RuleResult:
    plan = sandbox.owned.plan
    if sandbox.phase is not Phase.ACTIVE or plan is None or plan.requested:
        return []
    return [request(context, sandbox, plan.cause)]


def request(context: RuleContext, sandbox: Sandbox, cause: Cause) -> e.Event:
    by_ms = deadline_ms(context.state.replicas[sandbox.owned.replica].drain)
    if cause is not Cause.DRAINED:
        by_ms = min(context.now.connected_ms + PATIENCE_MS, by_ms or e.NO_DEADLINE)
    return e.ReleaseRequested(**sessions.names(sandbox), cause=cause, release_by_ms=by_ms)


def cancel(sandbox: Sandbox) -> e.Event:
    return e.ReleaseCancelled(**sessions.names(sandbox))


def when_due(context: RuleContext, sandbox: Sandbox) -> list[e.Event]:
    """Enforce or cancel a plan whose time has passed, or that is out of date."""
    plan, owner = sandbox.owned.plan, context.state.replicas[sandbox.owned.replica]
    enforced = plan and plan.cause is Cause.DRAINED and context.state.index.is_current(plan, owner)
    if enforced and is_overdue(context, owner.drain):
        return sessions.end(context, sandbox, Cause.DRAINED)
    return [cancel(sandbox)]


def released(context: RuleContext, sandbox: Sandbox, last_activity: int) -> list[e.Event]:
    """Record a release that the owner made on request. It may have crossed a cancellation."""
    session = sandbox.owned
    unused = session.activity is not None and session.activity.number == last_activity
    if unused and session.plan and session.plan.cause is Cause.SUSPENDED:
        ended = replace(sessions.released(context, sandbox, Cause.SUSPENDED), handed_back=True)
        return [ended, e.SandboxSuspended(workspace=sandbox.key.workspace, sandbox=sandbox.key.id)]
    cause = Cause.DRAINED if context.state.replicas[session.replica].drain else Cause.REBALANCED
    return [replace(sessions.released(context, sandbox, cause), handed_back=True)]
