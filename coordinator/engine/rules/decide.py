"""The entry point for commands: check the sender's role, and pass each to its rule."""

from typing import NamedTuple, assert_never

from coordinator.engine.rules import (
    declare,
    keys,
    replicas,
    sandboxes,
    templates,
    tenants,
    upgrades,
)
from coordinator.engine.rules.context import RuleContext, RuleResult, refuse
from coordinator.protocol import commands as c
from coordinator.protocol.enums import Reason, Role
from coordinator.protocol.replies import Change, Refusal
from coordinator.protocol.values import AboutSandbox

_AUTHORITY, _FOR_AUTHORITIES = Role.AUTHORITY, (AboutSandbox, c.CreateWorkspace)


class Answer(NamedTuple):
    result: RuleResult
    changes: tuple[Change, ...] | None = None


def decide(context: RuleContext, sender: str, command: c.Command) -> Answer:
    """Answer a command from `sender`, which is the id of a current key."""
    key = context.state.keys[sender]
    needed = _AUTHORITY if isinstance(command, _FOR_AUTHORITIES) else Role.OPERATOR
    if key.role is not needed and not isinstance(command, c.DeleteWorkspace):
        return Answer(refuse(Reason.OUT_OF_SCOPE, f"{command.kind} needs an {needed} key"))
    if refusal := upgrades.above_the_level(context.state, command):
        return Answer(refusal)
    if isinstance(command, AboutSandbox):
        return Answer(sandboxes.decide(context, key.holder, command))
    if isinstance(command, c.ReplicaCommand):
        return Answer(replicas.decide(context, command))
    match command:
        case c.Configure():
            plan = declare.plan(context, command, sender)
            if isinstance(plan, Refusal):
                return Answer(plan)
            return Answer([] if command.dry_run else plan.events, tuple(plan.changes))
        case c.Describe() | c.DescribeUpgrade():
            return Answer([])
        case c.RaiseLevel():
            return Answer(upgrades.raise_level(context, command))
        case c.AddCertifiedKey():
            return Answer(keys.add_certified(context, command.certificate))
        case c.SetCanary():
            return Answer(tenants.set_canary(context, command))
        case c.RevokeKey():
            return Answer(keys.revoke(context, command))
        case c.RevokeAuthority():
            return Answer(tenants.revoke_authority(context, command.authority))
        case c.DeleteWorkspace() if key.role is Role.OPERATOR:
            return Answer(tenants.delete_workspace(context, command.workspace))
        case c.CreateWorkspace() | c.DeleteWorkspace():
            return Answer(templates.decide(context, key.holder, command))
        case _:
            assert_never(command)
