"""The rules for an authority's commands about a sandbox.

An authority acts only in its own workspaces, and the workspace chooses the pool. A deleted id, a
retired generation and an older revision never return. Asking for what is already so succeeds, and
changes nothing.
"""

from dataclasses import replace
from typing import TypedDict, assert_never

from coordinator.engine.rules import bindings, quotas, removals, sessions
from coordinator.engine.rules.context import RuleContext, RuleResult, refuse
from coordinator.engine.rules.evolve.sandboxes import MAX_GENERATIONS
from coordinator.engine.rules.rows import Sandbox
from coordinator.engine.rules.state import State
from coordinator.protocol import commands as c
from coordinator.protocol import events as e
from coordinator.protocol.enums import Cause, Phase, Reason
from coordinator.protocol.replies import Refusal
from coordinator.protocol.values import MAX_POLICY_REVISION, AboutSandbox, Revision, digest_of

_UNKNOWN = refuse(Reason.UNKNOWN_SANDBOX, "no sandbox with this id has been admitted")


class _Names(TypedDict):
    workspace: str
    sandbox: str


def _names(command: AboutSandbox) -> _Names:
    return _Names(workspace=command.workspace, sandbox=command.sandbox)


def in_scope(state: State, authority: str, workspace: str) -> bool:
    bound = (
        workspace in state.workspaces and state.workspaces[workspace].terms.authority == authority
    )
    return bound and workspace not in state.ended_workspaces


def decide(context: RuleContext, authority: str, command: c.SandboxCommand) -> RuleResult:
    if not in_scope(context.state, authority, command.workspace):
        # One answer for every case, so that a tenant cannot learn which workspaces exist.
        return refuse(Reason.OUT_OF_SCOPE, "no live workspace of this authority has that id")
    sandbox = context.state.find(command.key)
    if sandbox is not None and sandbox.goal is Phase.DELETED:
        if isinstance(command, c.Inspect | c.Revoke | c.Delete):
            return []
        return refuse(Reason.SANDBOX_DELETED, "a deleted id never returns; use a new one")
    match command:
        case c.Admit():
            return _admit(context, sandbox, command)
        case c.Revoke():
            return removals.revoke(context, sandbox, command)
        case c.Delete():
            return removals.delete(context, sandbox, command)
        case c.Inspect():
            return [] if sandbox else _UNKNOWN
    # The remaining commands need a sandbox that was admitted.
    if sandbox is None or sandbox.admission is None:
        return _UNKNOWN
    if isinstance(command, c.AboutRun) and command.generation not in (None, sandbox.generation):
        return refuse(Reason.WRONG_GENERATION, f"the current generation is {sandbox.generation}")
    match command:
        case c.Suspend():
            return _suspend(context, sandbox, command)
        case c.Resume():
            return _resume(sandbox, command)
        case c.Revise():
            return _revise(context, sandbox, command)
        case c.Restart() | c.Migrate():
            return _restart(context, sandbox, command)
        case _:
            assert_never(command)


def _suspend(context: RuleContext, sandbox: Sandbox, command: c.Suspend) -> RuleResult:
    if sandbox.goal is Phase.STOPPED:
        return _retired(sandbox.generation)
    if sandbox.goal is Phase.SUSPENDED:
        return []
    return [*sessions.end(context, sandbox, Cause.SUSPENDED), e.SandboxSuspended(**_names(command))]


def _resume(sandbox: Sandbox, command: c.Resume) -> RuleResult:
    if sandbox.goal is Phase.STOPPED:
        return _retired(sandbox.generation)
    resumed = e.SandboxResumed(**_names(command), node=command.node)
    return [resumed] if sandbox.goal is Phase.SUSPENDED else []


def _retired(generation: str | None) -> Refusal:
    detail = f"generation {generation} has stopped for good; `restart` starts a new one"
    return refuse(Reason.GENERATION_RETIRED, detail)


def _too_many_generations() -> Refusal:
    return refuse(Reason.LIMIT_REACHED, f"a sandbox has at most {MAX_GENERATIONS} generations")


def _store(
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


def _admit(context: RuleContext, sandbox: Sandbox | None, command: c.Admit) -> RuleResult:
    revision = Revision(
        number=1,
        policy_revision=command.policy_revision,
        policy_digest=None if command.policy is None else digest_of(command.policy),
        policy_hash=command.policy_hash,
        provider_revision=command.provider_revision,
        config_revision=command.config_revision,
        auth_epoch=command.auth_epoch,
    )
    if sandbox is not None:
        if command.generation in sandbox.retired:
            return _retired(command.generation)
        if sandbox.admission is not None:
            now = sandbox.generation, sandbox.runtime_key, sandbox.admission.pins, sandbox.revision
            same = (sandbox.admission.node, sandbox.admission.protocol) == (
                command.node,
                command.protocol,
            )
            if same and now == (command.generation, command.runtime_key, command.pins, revision):
                return []
            detail = "it was admitted on other terms; revise or restart it"
            return refuse(Reason.ALREADY_ADMITTED, detail)
        if len(sandbox.retired) >= MAX_GENERATIONS:
            return _too_many_generations()
    binding = bindings.bind(
        context, command.key, command.runtime_key, command.node, command.protocol
    )
    if isinstance(binding, Refusal):
        return binding
    if refusal := bindings.no_room_to_admit(context, command.workspace, binding):
        return refusal
    stored = _store(context, command.workspace, command.policy, revision.policy_digest, None)
    if isinstance(stored, Refusal):
        return stored
    admitted = e.SandboxAdmitted(
        **_names(command),
        generation=command.generation,
        binding=binding,
        revision=revision,
        runtime_key=command.runtime_key,
        pins=command.pins,
    )
    return [*stored, admitted]


def _restart(context: RuleContext, sandbox: Sandbox, command: c.Restart | c.Migrate) -> RuleResult:
    old, runtime_key, cause = sandbox.admitted, command.runtime_key, Cause.RESTARTED
    if isinstance(command, c.Migrate):
        if sandbox.goal is Phase.STOPPED:
            return _retired(sandbox.generation)
        if bindings.pool_for(context.state, sandbox.key) == old.pool:
            return []
        if command.generation == sandbox.generation:
            return refuse(Reason.WRONG_GENERATION, "a migration needs a new generation")
        runtime_key, cause = runtime_key or sandbox.runtime_key, Cause.MIGRATED
    if command.generation in sandbox.retired:
        return _retired(command.generation)
    if command.generation == sandbox.generation:
        if command.runtime_key == sandbox.runtime_key:
            return []
        return refuse(Reason.ALREADY_ADMITTED, "that generation has another runtime key")
    if len(sandbox.retired) >= MAX_GENERATIONS:
        return _too_many_generations()
    node, protocol = command.node or old.node, command.protocol or old.protocol
    binding = bindings.bind(context, sandbox.key, runtime_key, node, protocol)
    if isinstance(binding, Refusal):
        return binding
    running = cause is Cause.MIGRATED and sandbox.goal is Phase.PENDING
    if running and (refusal := bindings.no_room_to_move(context, sandbox.key, binding)):
        return refusal
    restarted = e.SandboxRestarted(
        **_names(command),
        generation=command.generation,
        binding=binding,
        cause=cause,
        runtime_key=runtime_key,
    )
    return [*sessions.end(context, sandbox, cause), restarted]


def _revise(context: RuleContext, sandbox: Sandbox, command: c.Revise) -> RuleResult:
    old = sandbox.revision
    new = _revised(old, command)
    if isinstance(new, Refusal):
        return new
    if new == old:
        return []
    stored = _store(
        context, command.workspace, command.policy, new.policy_digest, old.policy_digest
    )
    if isinstance(stored, Refusal):
        return stored
    # A grant names its revision, so a reservation is withdrawn and made again with a new grant.
    reserved = sandbox.phase is Phase.RESERVED
    revised = e.SandboxRevised(
        **_names(command),
        revision=replace(new, number=old.number + 1),
        acknowledge_by_ms=context.now.connected_ms + context.timing.lease_ms,
    )
    return [
        *(sessions.end(context, sandbox, Cause.REVISED) if reserved else []),
        *stored,
        revised,
    ]


def _revised(old: Revision, command: c.Revise) -> Revision | Refusal:
    others = {"provider_revision", "config_revision", "auth_epoch"}
    changes = command.model_dump(include=others, exclude_none=True)
    number = command.policy_revision
    if (command.policy, command.policy_hash, number) != (None, None, None) or not changes:
        digest = old.policy_digest if command.policy is None else digest_of(command.policy)
        # The hash describes one document, so it is dropped when the document changes.
        kept_hash = old.policy_hash if digest == old.policy_digest else None
        policy_hash = command.policy_hash or kept_hash
        same = (digest, policy_hash) == (old.policy_digest, old.policy_hash)
        if number is None:
            number = old.policy_revision + 1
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
