"""The rules for an authority's commands about a sandbox.

An authority acts only in its own workspaces, and the workspace chooses the pool. A deleted id, a
retired generation and an older revision never return. Asking for what is already so succeeds, and
changes nothing.
"""

from typing import TypedDict, assert_never

from coordinator.engine.rules import bindings, idleness, removals, revisions, sessions
from coordinator.engine.rules.context import RuleContext, RuleResult, refuse
from coordinator.engine.rules.evolve.sandboxes import MAX_GENERATIONS
from coordinator.engine.rules.rows import Sandbox
from coordinator.engine.rules.state import State
from coordinator.engine.rules.terminations import end_generation
from coordinator.protocol import commands as c
from coordinator.protocol import events as e
from coordinator.protocol.enums import Cause, Phase, Reason
from coordinator.protocol.keys import key_id
from coordinator.protocol.labels import TOO_MANY, parse_selector, within_limits
from coordinator.protocol.replies import Refusal
from coordinator.protocol.values import AboutSandbox, Revision, digest_of

_UNKNOWN = refuse(Reason.UNKNOWN_SANDBOX, "no sandbox with this id has been admitted")
_KEY_RETIRED = refuse(Reason.KEY_RETIRED, "an earlier resume retired that runtime key")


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
    if context.recovering and isinstance(command, c.Delete):
        # It may have been acknowledged on a condition that was met only in the lost records.
        command = command.model_copy(update={"selector": None, "if_admitted": None})
    if isinstance(command, c.Selected) and command.selector is not None:
        if sandbox is None or sandbox.admission is None:
            return _UNKNOWN
        if not parse_selector(command.selector).matches(dict(sandbox.labels)):
            return refuse(Reason.NOT_SELECTED, "its labels do not match the selector")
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
            return _resume(context, sandbox, command)
        case c.Revise():
            return revisions.revise(context, sandbox, command)
        case c.Restart() | c.Migrate():
            return _restart(context, sandbox, command)
        case _:
            assert_never(command)


def _suspend(context: RuleContext, sandbox: Sandbox, command: c.Suspend) -> RuleResult:
    if sandbox.goal is Phase.STOPPED:
        return _retired(sandbox.generation)
    if sandbox.goal is Phase.SUSPENDED:
        return []
    if command.if_idle_since is not None:
        return idleness.suspend_if_idle(context, sandbox, command.if_idle_since)
    return _suspended(context, sandbox, command)


def _resume(context: RuleContext, sandbox: Sandbox, command: c.Resume) -> RuleResult:
    if sandbox.goal is Phase.STOPPED:
        return _retired(sandbox.generation)
    key, address = command.runtime_key, command.runtime_address
    key = None if key == sandbox.runtime_key else key
    address = None if address == sandbox.runtime_address else address
    if key is not None and sandbox.has_retired(key):
        return _KEY_RETIRED
    if key is not None and key_id(key) in context.state.revoked_keys:
        return bindings.KEY_REVOKED
    resumed = e.SandboxResumed(
        **_names(command), node=command.node, runtime_address=address, runtime_key=key
    )
    if sandbox.goal is Phase.SUSPENDED:
        return [resumed]
    if key or address:  # any session that it has is with the runtime that is being replaced
        return [*_suspended(context, sandbox, command), resumed]
    return idleness.keep_awake(sandbox)


def _suspended(context: RuleContext, sandbox: Sandbox, command: AboutSandbox) -> list[e.Event]:
    return [*sessions.end(context, sandbox, Cause.SUSPENDED), e.SandboxSuspended(**_names(command))]


def _retired(generation: str | None) -> Refusal:
    detail = f"generation {generation} has stopped for good; `restart` starts a new one"
    return refuse(Reason.GENERATION_RETIRED, detail)


def _too_many_generations() -> Refusal:
    return refuse(Reason.LIMIT_REACHED, f"a sandbox has at most {MAX_GENERATIONS} generations")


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
            place = sandbox.admission.node, sandbox.admission.protocol, sandbox.runtime_address
            same = place == (command.node, command.protocol, command.runtime_address)
            same = same and dict(sandbox.labels) == (command.labels or {})
            same = same and sandbox.suspend_after_idle == command.suspend_after_idle
            if same and now == (command.generation, command.runtime_key, command.pins, revision):
                return []
            detail = "it was admitted on other terms; revise or restart it"
            return refuse(Reason.ALREADY_ADMITTED, detail)
        if len(sandbox.retired) >= MAX_GENERATIONS:
            return _too_many_generations()
    if command.labels and not within_limits(command.labels):
        return refuse(Reason.LIMIT_REACHED, TOO_MANY)
    binding = bindings.bind(
        context, command.key, command.runtime_key, command.node, command.protocol
    )
    if isinstance(binding, Refusal):
        return binding
    if refusal := bindings.no_room_to_admit(context, command.workspace, binding):
        return refusal
    stored = revisions.store_policy(
        context, command.workspace, command.policy, revision.policy_digest, None
    )
    if isinstance(stored, Refusal):
        return stored
    admitted = e.SandboxAdmitted(
        **_names(command),
        generation=command.generation,
        binding=binding,
        revision=revision,
        runtime_key=command.runtime_key,
        pins=command.pins,
        runtime_address=command.runtime_address,
        labels=command.labels or None,
    )
    blank = Sandbox(command.key, Phase.PENDING)
    return [*stored, admitted, *idleness.limit_set(blank, command.suspend_after_idle)]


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
        same_address = command.runtime_address in (None, sandbox.runtime_address)
        if same_address and command.runtime_key == sandbox.runtime_key:
            return []
        detail = "that generation has another runtime key or address; `resume` changes them"
        return refuse(Reason.ALREADY_ADMITTED, detail)
    if runtime_key is not None and sandbox.has_retired(runtime_key):
        return _KEY_RETIRED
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
        runtime_address=command.runtime_address,
    )
    return [*end_generation(context, sandbox, cause), restarted]
