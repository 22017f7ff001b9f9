"""The one entry for commands: who may send which, and which rules answer it."""

from typing import NamedTuple

from coordinator.core import declare, keys, replicas, sandboxes, tenants
from coordinator.core.context import Context, Verdict, refuse
from coordinator.model import commands as c
from coordinator.model.replies import Change, Refusal
from coordinator.model.words import Reason, Role


class Answer(NamedTuple):
    verdict: Verdict
    changes: tuple[Change, ...] | None = None


def decide(cx: Context, sender: str, command: c.Command) -> Answer:
    """`sender` is the id of a current key."""
    key = cx.state.keys[sender]
    needed = Role.AUTHORITY if isinstance(command, c.SandboxCommand) else Role.OPERATOR
    if key.role is not needed:
        return Answer(refuse(Reason.OUT_OF_SCOPE, f"{command.kind} needs an {needed} key"))
    if isinstance(command, c.SandboxCommand):
        return Answer(sandboxes.decide(cx, key.holder, command))
    if isinstance(command, c.ReplicaCommand):
        return Answer(replicas.decide(cx, command))
    match command:
        case c.Configure():
            plan = declare.plan(cx, command, sender)
            if isinstance(plan, Refusal):
                return Answer(plan)
            return Answer([] if command.dry_run else plan.events, tuple(plan.changes))
        case c.Describe():
            return Answer([])
        case c.AddCertifiedKey():
            return Answer(keys.add_certified(cx, command.certificate))
        case c.SetCanary():
            return Answer(tenants.set_canary(cx, command))
        case c.RevokeKey():
            return Answer(keys.revoke(cx, command))
        case c.RevokeAuthority():
            return Answer(tenants.revoke_authority(cx, command.authority))
        case c.DeleteWorkspace():
            return Answer(tenants.delete_workspace(cx, command.workspace))
