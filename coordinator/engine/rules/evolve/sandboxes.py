"""Events that change what a sandbox is, or should be doing."""

from dataclasses import replace

from coordinator.engine.rules.evolve.invariants import applies, require
from coordinator.engine.rules.rows import NO_ATTEMPTS, NO_REVISION, Admission, Sandbox, interned
from coordinator.engine.rules.state import State
from coordinator.protocol import events as e
from coordinator.protocol.enums import Cause, Phase
from coordinator.protocol.values import SandboxKey

MAX_GENERATIONS = 10_000
"""A sandbox that has retired this many can never restart, so no more need be remembered."""


def _living(state: State, key: SandboxKey) -> Sandbox:
    """The row for `key`, or a blank one: a removal may overtake its admission."""
    sandbox = state.sandboxes.get(key)
    if sandbox is None:
        workspace, name = key
        return Sandbox(SandboxKey(interned(workspace), name), Phase.STOPPED)
    require(sandbox.goal is not Phase.DELETED, "a deleted sandbox returned")
    return sandbox


def _admission(to: e.Binding, pins: dict[str, str] | None) -> Admission:
    scope = to.authority, to.namespace_uid, to.pool
    return Admission(*scope, to.receipts, to.protocol, to.node, pins).compact()


@applies
def _sandbox_admitted(state: State, event: e.SandboxAdmitted) -> None:
    sandbox = _living(state, event.key)
    require(sandbox.admission is None, "a sandbox was admitted twice")
    require(event.generation not in sandbox.retired, "a retired generation returned")
    state.put_sandbox(
        sandbox,
        goal=Phase.PENDING,
        admission=_admission(event.binding, event.pins),
        generation=interned(event.generation),
        runtime_key=event.runtime_key,
        revision=interned(event.revision),
        cause=None,
    )


@applies
def _sandbox_suspended(state: State, event: e.SandboxSuspended) -> None:
    sandbox = state.sandboxes[event.key]
    require(sandbox.goal is Phase.PENDING, "a sandbox that was not running was suspended")
    state.put_sandbox(sandbox, goal=Phase.SUSPENDED, cause=Cause.SUSPENDED, attempts=NO_ATTEMPTS)


@applies
def _sandbox_resumed(state: State, event: e.SandboxResumed) -> None:
    sandbox = state.sandboxes[event.key]
    require(sandbox.goal is Phase.SUSPENDED, "a sandbox that was not suspended was resumed")
    admission = sandbox.admission
    if event.node:
        admission = sandbox.admitted._replace(node=event.node).compact()
    state.put_sandbox(sandbox, goal=Phase.PENDING, admission=admission)


@applies
def _sandbox_blocked(state: State, event: e.SandboxBlocked) -> None:
    sandbox = state.sandboxes[event.key]
    state.put_sandbox(
        sandbox, attempts=sandbox.attempts._replace(retry_at_ms=None, blocked=event.cause)
    )


@applies
def _sandbox_revised(state: State, event: e.SandboxRevised) -> None:
    sandbox, new = _living(state, event.key), event.revision
    old, session = sandbox.revision, sandbox.session
    require(
        new.number > old.number
        and new.policy_revision >= old.policy_revision
        and new.auth_epoch >= old.auth_epoch,
        "an older revision returned",
    )
    require(sandbox.phase is not Phase.RESERVED, "a grant was left with an older revision")
    if session is not None and session.phase is Phase.ACTIVE:
        session = session._replace(answer_by_ms=session.answer_by_ms or event.acknowledge_by_ms)
        sandbox = state.put_sandbox(sandbox, revision=new, session=session)
        state.add_order(session.replica, "apply", sandbox)
    else:
        state.put_sandbox(sandbox, revision=new)


def _retire(sandbox: Sandbox, generation: str | None) -> tuple[str, ...]:
    if generation is None or generation in sandbox.retired:
        return sandbox.retired
    if generation != sandbox.generation and len(sandbox.retired) >= MAX_GENERATIONS:
        return sandbox.retired
    return (*sandbox.retired, generation)


@applies
def _sandbox_restarted(state: State, event: e.SandboxRestarted) -> None:
    sandbox = _living(state, event.key)
    retired = _retire(sandbox, sandbox.generation)
    require(event.generation not in retired, "a retired generation returned")
    state.put_sandbox(
        sandbox,
        goal=sandbox.goal if event.cause is Cause.MIGRATED else Phase.PENDING,
        admission=_admission(event.binding, sandbox.admitted.pins),
        generation=event.generation,
        runtime_key=event.runtime_key,
        retired=retired,
        cause=event.cause,
        attempts=NO_ATTEMPTS,
    )


@applies
def _generation_stopped(state: State, event: e.GenerationStopped) -> None:
    sandbox = _living(state, event.key)
    retired = _retire(sandbox, event.generation)
    if sandbox.admission is not None and event.generation != sandbox.generation:
        state.put_sandbox(sandbox, retired=retired)
        return
    state.put_sandbox(
        sandbox,
        goal=Phase.STOPPED,
        generation=event.generation,
        retired=retired,
        cause=event.cause,
        attempts=NO_ATTEMPTS,
    )


@applies
def _sandbox_deleted(state: State, event: e.SandboxDeleted) -> None:
    sandbox = _living(state, event.key)
    state.put_sandbox(
        sandbox,
        goal=Phase.DELETED,
        admission=sandbox.admission and sandbox.admission._replace(pins=None).compact(),
        runtime_key=None,
        revision=interned(replace(NO_REVISION, policy_revision=sandbox.revision.policy_revision)),
        retired=(),
        cause=event.cause,
        attempts=NO_ATTEMPTS,
    )
