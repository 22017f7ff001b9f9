"""The rules for changing a sandbox's policy, credentials and labels."""

from dataclasses import replace

from coordinator.engine.rules import idleness, quotas, sessions
from coordinator.engine.rules.context import RuleContext, RuleResult, refuse
from coordinator.engine.rules.rows import Sandbox
from coordinator.protocol import commands as c
from coordinator.protocol import events as e
from coordinator.protocol.enums import Cause, Phase, Reason
from coordinator.protocol.labels import TOO_MANY, within_limits
from coordinator.protocol.replies import Refusal
from coordinator.protocol.values import MAX_POLICY_REVISION, Revision, digest_of


def store_policy(
    context: RuleContext,
    workspace: str,
    policy: bytes | None,
    digest: bytes | None,
    replaced: bytes | None,
) -> RuleResult:
    if policy is None or digest is None:
        return []
    if refusal := quotas.no_room_for_policy(context, workspace, len(policy), digest, replaced):
        return refusal
    return [] if digest in context.state.policies else [e.PolicyStored(document=policy)]


def revise(context: RuleContext, sandbox: Sandbox, command: c.Revise) -> RuleResult:
    old = sandbox.revision
    new = _revised(old, command)
    if isinstance(new, Refusal):
        return new
    before = dict(sandbox.labels)
    labels = {k: v for k, v in {**before, **(command.labels or {})}.items() if v is not None}
    if not within_limits(labels):
        return refuse(Reason.LIMIT_REACHED, TOO_MANY)
    limit = idleness.limit_set(sandbox, command.suspend_after_idle)
    # Labels choose a sandbox's secrets, so a change to them is a revision too.
    if new == old and labels == before:
        return limit
    stored = store_policy(
        context, command.workspace, command.policy, new.policy_digest, old.policy_digest
    )
    if isinstance(stored, Refusal):
        return stored
    # A grant names its revision, so a reservation is withdrawn and made again with a new grant.
    reserved = sandbox.phase is Phase.RESERVED
    revised = e.SandboxRevised(
        workspace=command.workspace,
        sandbox=command.sandbox,
        revision=replace(new, number=old.number + 1),
        acknowledge_by_ms=context.now.connected_ms + context.timing.lease_ms,
        labels=None if labels == before else labels,
    )
    return [
        *(sessions.end(context, sandbox, Cause.REVISED) if reserved else []),
        *stored,
        revised,
        *limit,
    ]


def _revised(old: Revision, command: c.Revise) -> Revision | Refusal:
    others = {"provider_revision", "config_revision", "auth_epoch"}
    changes = command.model_dump(include=others, exclude_none=True)
    number = command.policy_revision
    nothing_else = not changes and command.labels is None and command.suspend_after_idle is None
    if nothing_else or (command.policy, command.policy_hash, number) != (None, None, None):
        digest = old.policy_digest if command.policy is None else digest_of(command.policy)
        # The hash describes one document, so it is dropped when the document changes.
        kept_hash = old.policy_hash if digest == old.policy_digest else None
        policy_hash = command.policy_hash or kept_hash
        same = (digest, policy_hash) == (old.policy_digest, old.policy_hash)
        if number is None:
            number = old.policy_revision + (0 if same and command.if_changed else 1)
        if number > MAX_POLICY_REVISION:
            return refuse(Reason.LIMIT_REACHED, "the policy revision is at its 32-bit limit")
        if number < old.policy_revision or (number == old.policy_revision and not same):
            detail = f"a new policy needs a revision above {old.policy_revision}"
            return refuse(Reason.STALE_REVISION, detail)
        changes.update(policy_revision=number, policy_digest=digest, policy_hash=policy_hash)
    new = replace(old, **changes)
    if new.auth_epoch < old.auth_epoch:
        return refuse(Reason.STALE_REVISION, f"the auth epoch is already {old.auth_epoch}")
    return new
