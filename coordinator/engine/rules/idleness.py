"""Record when a sandbox is idle, tell its authority, and suspend it only if it has stayed idle.

A report of new work takes time to arrive, so the log alone cannot show that a sandbox is idle now.
A conditional suspend is therefore a request to the owner.
"""

from coordinator.engine.rules import planned_releases, sessions
from coordinator.engine.rules.context import RuleContext, RuleResult, refuse
from coordinator.engine.rules.rows import Sandbox
from coordinator.protocol import events as e
from coordinator.protocol import reports as r
from coordinator.protocol.enums import Cause, Phase, Reason


def reported(context: RuleContext, sandbox: Sandbox, report: r.Activity) -> RuleResult:
    session = sandbox.owned
    last = session.activity.number if session.activity else 0
    if sandbox.phase is not Phase.ACTIVE or report.number <= last:
        return []
    since_ms = None if report.idle_ms is None else max(context.now.wall_ms - report.idle_ms, 0)
    event = e.ActivityReported(
        **sessions.names(sandbox), number=report.number, idle_since_ms=since_ms
    )
    return [planned_releases.cancel(sandbox), event] if _is_suspending(sandbox) else [event]


def advice(context: RuleContext, sandbox: Sandbox) -> list[e.Event]:
    """Give or withdraw the advice to suspend a sandbox whose timer is due."""
    limit_s, since_ms = context.state.index.idle_limit_s(sandbox), idle_since_ms(sandbox) or 0
    passed = limit_s is not None and since_ms + 1000 * limit_s <= context.now.wall_ms
    return [e.SuspendAdvised(**sessions.names(sandbox), seconds=limit_s if passed else None)]


def suspend_if_idle(context: RuleContext, sandbox: Sandbox, since_ms: int) -> RuleResult:
    if idle_since_ms(sandbox) is None:
        return refuse(Reason.NOT_IDLE, "no owner reports it as idle")
    if idle_since_ms(sandbox) != since_ms:
        return refuse(Reason.NOT_IDLE, "it has been in use, or has changed owner, since that time")
    if _is_suspending(sandbox):
        return []
    replaced = [planned_releases.cancel(sandbox)] if sandbox.owned.plan else []
    return [*replaced, planned_releases.request(context, sandbox, Cause.SUSPENDED)]


def keep_awake(sandbox: Sandbox) -> list[e.Event]:
    """Cancel a conditional suspend that its owner has not made yet."""
    return [planned_releases.cancel(sandbox)] if _is_suspending(sandbox) else []


def limit_set(sandbox: Sandbox, seconds: int | None) -> list[e.Event]:
    if seconds is None or seconds == sandbox.suspend_after_idle:
        return []
    return [
        e.IdleLimitSet(workspace=sandbox.key.workspace, sandbox=sandbox.key.id, seconds=seconds)
    ]


def idle_since_ms(sandbox: Sandbox) -> int | None:
    activity = sandbox.session.activity if sandbox.session else None
    return activity.idle_since_ms if activity else None


def _is_suspending(sandbox: Sandbox) -> bool:
    plan = sandbox.session.plan if sandbox.session and sandbox.phase is Phase.ACTIVE else None
    return plan is not None and plan.cause is Cause.SUSPENDED
