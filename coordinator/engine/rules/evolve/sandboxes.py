"""Apply the events that change a sandbox's generation, revision or intended phase."""

import dataclasses
from typing import assert_never

from msgspec.structs import replace

from coordinator.engine.rules.evolve.invariants import require
from coordinator.engine.rules.rows import (
    NO_ATTEMPTS,
    NO_REVISION,
    Admission,
    Sandbox,
    SandboxChanges,
    interned,
    label_pairs,
)
from coordinator.engine.rules.state import State
from coordinator.protocol import events as e
from coordinator.protocol.enums import Cause, Phase
from coordinator.protocol.values import SandboxKey

MAX_GENERATIONS = 10_000
"""A sandbox that has retired this many can never restart, so no more need be remembered."""


def apply(state: State, event: e.AnySandboxEvent) -> None:
    match event:
        case e.SandboxAdmitted():
            sandbox = _not_deleted(state, event.key)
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
                runtime_address=event.runtime_address,
                labels=label_pairs(event.labels),
            )
        case e.SandboxSuspended():
            sandbox = state.sandboxes[event.key]
            require(sandbox.goal is Phase.PENDING, "a sandbox that was not running was suspended")
            state.put_sandbox(
                sandbox,
                goal=Phase.SUSPENDED,
                cause=Cause.SUSPENDED,
                attempts=NO_ATTEMPTS,
                message=None,
            )
        case e.SandboxResumed():
            _resume(state, state.sandboxes[event.key], event)
        case e.SandboxBlocked():
            sandbox = state.sandboxes[event.key]
            state.put_sandbox(
                sandbox, attempts=replace(sandbox.attempts, retry_at_ms=None, blocked=event.cause)
            )
        case e.SandboxRevised():
            _revise(state, _not_deleted(state, event.key), event)
        case e.IdleLimitSet():
            state.put_sandbox(_not_deleted(state, event.key), suspend_after_idle=event.seconds)
            state.reschedule([event.key])
        case e.SandboxRestarted():
            sandbox = _not_deleted(state, event.key)
            retired = _retire(sandbox, sandbox.generation)
            require(event.generation not in retired, "a retired generation returned")
            state.put_sandbox(
                sandbox,
                goal=sandbox.goal if event.cause is Cause.MIGRATED else Phase.PENDING,
                admission=_admission(event.binding, sandbox.admitted.pins),
                generation=event.generation,
                runtime_key=event.runtime_key,
                runtime_address=event.runtime_address or sandbox.runtime_address,
                retired=retired,
                cause=event.cause,
                attempts=NO_ATTEMPTS,
                message=None,
                program_pins=b"",
            )
        case e.TerminationSent():
            sandbox, messenger = state.sandboxes[event.key], state.replicas[event.messenger]
            require(event.generation == sandbox.generation, "another generation was terminated")
            require(messenger.pool == sandbox.admitted.pool, "a termination left its pool")
            state.add_directive(messenger.id, "terminate", replace(sandbox, cause=event.cause))
        case e.GenerationStopped():
            sandbox = _not_deleted(state, event.key)
            retired = _retire(sandbox, event.generation)
            current = sandbox.admission is not None and event.generation == sandbox.generation
            if state.level >= 2 and not current:
                state.tombstones.count_unseen(event.workspace)
            if sandbox.admission is not None and not current:
                state.put_sandbox(sandbox, retired=retired)
                return
            state.put_sandbox(
                sandbox,
                goal=Phase.STOPPED,
                generation=event.generation,
                retired=retired,
                cause=event.cause,
                attempts=NO_ATTEMPTS,
                message=None,
            )
        case e.SandboxDeleted():
            sandbox = _not_deleted(state, event.key)
            if state.level >= 2:
                state.tombstones.recent[sandbox.key] = state.began_ms or 0
                if event.key not in state.sandboxes:
                    state.tombstones.count_unseen(event.workspace)
            state.put_sandbox(
                sandbox,
                goal=Phase.DELETED,
                admission=sandbox.admission and replace(sandbox.admission, pins=None).compact(),
                runtime_key=None,
                revision=interned(
                    dataclasses.replace(
                        NO_REVISION, policy_revision=sandbox.revision.policy_revision
                    )
                ),
                retired=(),
                labels=(),
                runtime_address=None,
                retired_keys=b"",
                suspend_after_idle=None,
                program_pins=b"",
                cause=event.cause,
                attempts=NO_ATTEMPTS,
                message=None,
            )
        case _:
            assert_never(event)


def _resume(state: State, sandbox: Sandbox, event: e.SandboxResumed) -> None:
    require(sandbox.goal is Phase.SUSPENDED, "a sandbox that was not suspended was resumed")
    changes = SandboxChanges(goal=Phase.PENDING)
    if event.node:
        changes["admission"] = replace(sandbox.admitted, node=event.node).compact()
    if event.runtime_address:
        changes["runtime_address"] = event.runtime_address
    if event.runtime_key:
        require(not sandbox.has_retired(event.runtime_key), "a retired runtime key returned")
        changes["runtime_key"] = event.runtime_key
        changes["retired_keys"] = sandbox.retiring_its_key()
    state.put_sandbox(sandbox, **changes)


def _revise(state: State, sandbox: Sandbox, event: e.SandboxRevised) -> None:
    old, new, session = sandbox.revision, event.revision, sandbox.session
    require(
        new.number > old.number
        and new.policy_revision >= old.policy_revision
        and new.auth_epoch >= old.auth_epoch,
        "an older revision returned",
    )
    require(sandbox.phase is not Phase.RESERVED, "a grant was left with an older revision")
    changes = SandboxChanges(revision=new)
    if event.labels is not None:
        changes["labels"] = label_pairs(event.labels)
    if sandbox.rejected:  # the new revision may be good, so it is tried with no back-off
        changes["attempts"] = replace(sandbox.attempts, failures=0, retry_at_ms=None)
        changes["message"] = None
    if session is not None and session.phase is Phase.ACTIVE:
        answer_by_ms = session.answer_by_ms or event.acknowledge_by_ms
        changes["session"] = replace(session, answer_by_ms=answer_by_ms)
        state.add_directive(session.replica, "apply", state.put_sandbox(sandbox, **changes))
    else:
        state.put_sandbox(sandbox, **changes)


def _not_deleted(state: State, key: SandboxKey) -> Sandbox:
    """Return the row for `key`, or a blank one, because a removal may overtake its admission."""
    sandbox = state.find(key)
    if sandbox is None:
        workspace, name = key
        require(workspace not in state.ended_workspaces, "an ended workspace got a sandbox")
        return Sandbox(SandboxKey(interned(workspace), name), Phase.STOPPED)
    require(sandbox.goal is not Phase.DELETED, "a deleted sandbox returned")
    return sandbox


def _admission(to: e.Binding, pins: dict[str, str] | None) -> Admission:
    scope = to.authority, to.namespace_uid, to.pool
    return Admission(*scope, to.receipts, to.protocol, to.node, pins).compact()


def _retire(sandbox: Sandbox, generation: str | None) -> tuple[str, ...]:
    if generation is None or generation in sandbox.retired:
        return sandbox.retired
    if generation != sandbox.generation and len(sandbox.retired) >= MAX_GENERATIONS:
        return sandbox.retired
    return (*sandbox.retired, generation)
