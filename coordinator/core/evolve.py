"""Applying what happened. Replay runs this file alone.

Nothing here chooses or reads the time. An event that would break a guarantee raises
`BrokenInvariant`, so a faulty writer halts its cell and its readers in place of misleading them.
Every change to a session becomes a numbered directive to its owner here, so none can be left out.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import replace
from sys import intern
from typing import Any, Literal, TypeVar, get_type_hints

from coordinator.core.rows import (
    NO_REVISION,
    NO_SEARCH,
    Admission,
    Key,
    Order,
    Outcome,
    Pool,
    Replica,
    Sandbox,
    Search,
    Session,
    Workspace,
)
from coordinator.core.state import State
from coordinator.crypto.keys import key_id
from coordinator.model import events as e
from coordinator.model.records import Asked, Moment, Position
from coordinator.model.replies import Refusal
from coordinator.model.values import SandboxKey, digest_of
from coordinator.model.words import Cause, Lane, Phase

E = TypeVar("E")

MAX_GENERATIONS = 10_000
"""A sandbox that has retired this many can never restart, so no more need be remembered."""

_APPLY: dict[type, Callable[[State, Any], None]] = {}


class BrokenInvariant(Exception):
    pass


def evolve(state: State, event: e.Event) -> None:
    _APPLY[type(event)](state, event)


def remember(state: State, asked: Asked, refusal: Refusal | None) -> None:
    """Keep a command's answer, once its events are applied. A retry only keeps it for longer."""
    if asked.remember_until_ms is None or asked.command_id is None or asked.digest is None:
        return
    sender = state.keys[asked.key]
    command = (sender.role, sender.holder, asked.command_id)
    if first := state.outcomes.get(command):
        state.remember(command, first._replace(until_ms=asked.remember_until_ms))
        return
    sandbox = None
    if refusal is None and asked.workspace is not None and asked.sandbox is not None:
        sandbox = state.sandboxes[SandboxKey(asked.workspace, asked.sandbox)]
    state.remember(command, Outcome(asked.digest, asked.remember_until_ms, refusal, sandbox))


def close_batch(state: State, time: Moment, inputs: dict[Lane, Position]) -> None:
    then = state.time
    _require(
        time.cell_ms >= then.cell_ms
        and time.heard_ms >= then.heard_ms
        and time.wall_ms >= then.wall_ms,
        "time fell",
    )
    state.time = time
    state.inputs.update(inputs)
    state.forget_the_past()


def _applies(function: Callable[[State, E], None]) -> Callable[[State, E], None]:
    _APPLY[get_type_hints(function)["event"]] = function
    return function


def _require(holds: object, otherwise: str) -> None:
    if not holds:
        raise BrokenInvariant(otherwise)


def _direct(
    state: State, replica: str, kind: Literal["take", "begin", "apply", "drop"], sandbox: Sandbox
) -> None:
    orders = state.orders.get(replica)
    if orders is not None:  # an ended replica gets no more leases, so it needs no directives
        orders.append(Order(kind, sandbox))


@_applies
def _key_added(state: State, event: e.KeyAdded) -> None:
    state.keys[key_id(event.key)] = Key(event.key, event.role, event.holder, event.certificate)


@_applies
def _pool_declared(state: State, event: e.PoolDeclared) -> None:
    state.pools[event.pool] = Pool(event.receipts)


@_applies
def _workspace_declared(state: State, event: e.WorkspaceDeclared) -> None:
    state.workspaces[event.workspace] = Workspace(event.authority, event.namespace_uid, event.pool)


@_applies
def _policy_stored(state: State, event: e.PolicyStored) -> None:
    state.put_policy(digest_of(event.document), event.document)


@_applies
def _input_gap_found(state: State, event: e.InputGapFound) -> None:
    """For the audit alone: the batch carries the new position."""


def _living(state: State, key: SandboxKey) -> Sandbox:
    """The row for `key`, or a blank one: a removal may overtake its admission."""
    sandbox = state.sandboxes.get(key)
    if sandbox is None:
        return Sandbox(SandboxKey(intern(key.workspace), key.id), Phase.STOPPED)
    _require(sandbox.goal is not Phase.DELETED, "a deleted sandbox returned")
    return sandbox


@_applies
def _sandbox_admitted(state: State, event: e.SandboxAdmitted) -> None:
    sandbox = _living(state, event.key)
    _require(sandbox.admission is None, "a sandbox was admitted twice")
    _require(event.generation not in sandbox.retired, "a retired generation returned")
    scope = intern(event.authority), intern(event.namespace_uid), intern(event.pool)
    state.put_sandbox(
        sandbox,
        goal=Phase.PENDING,
        admission=Admission(*scope, event.receipts, event.pins),
        generation=event.generation,
        runtime_key=event.runtime_key,
        revision=event.revision,
        cause=None,
    )


@_applies
def _sandbox_suspended(state: State, event: e.SandboxSuspended) -> None:
    sandbox = state.sandboxes[event.key]
    _require(sandbox.goal is Phase.PENDING, "a sandbox that was not running was suspended")
    state.put_sandbox(sandbox, goal=Phase.SUSPENDED, cause=Cause.SUSPENDED, search=NO_SEARCH)


@_applies
def _sandbox_resumed(state: State, event: e.SandboxResumed) -> None:
    sandbox = state.sandboxes[event.key]
    _require(sandbox.goal is Phase.SUSPENDED, "a sandbox that was not suspended was resumed")
    state.put_sandbox(sandbox, goal=Phase.PENDING)


@_applies
def _sandbox_revised(state: State, event: e.SandboxRevised) -> None:
    sandbox, new = _living(state, event.key), event.revision
    old, session = sandbox.revision, sandbox.session
    _require(
        new.number > old.number
        and new.policy_revision >= old.policy_revision
        and new.auth_epoch >= old.auth_epoch,
        "an older revision returned",
    )
    _require(sandbox.phase is not Phase.RESERVED, "a grant was left with an older revision")
    if session is not None and session.phase is Phase.ACTIVE:
        session = session._replace(answer_by_ms=event.acknowledge_by_ms)
        sandbox = state.put_sandbox(sandbox, revision=new, session=session)
        _direct(state, session.replica, "apply", sandbox)
    else:
        state.put_sandbox(sandbox, revision=new)


def _retire(sandbox: Sandbox, generation: str | None) -> tuple[str, ...]:
    if generation is None or generation in sandbox.retired:
        return sandbox.retired
    if generation != sandbox.generation and len(sandbox.retired) >= MAX_GENERATIONS:
        return sandbox.retired
    return (*sandbox.retired, generation)


@_applies
def _sandbox_restarted(state: State, event: e.SandboxRestarted) -> None:
    sandbox = _living(state, event.key)
    retired = _retire(sandbox, sandbox.generation)
    _require(event.generation not in retired, "a retired generation returned")
    state.put_sandbox(
        sandbox,
        goal=Phase.PENDING,
        generation=event.generation,
        runtime_key=event.runtime_key,
        retired=retired,
        cause=Cause.RESTARTED,
        search=NO_SEARCH,
    )


@_applies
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
        search=NO_SEARCH,
    )


@_applies
def _sandbox_deleted(state: State, event: e.SandboxDeleted) -> None:
    sandbox = _living(state, event.key)
    state.put_sandbox(
        sandbox,
        goal=Phase.DELETED,
        admission=sandbox.admission and sandbox.admission._replace(pins=None),
        runtime_key=None,
        revision=replace(NO_REVISION, policy_revision=sandbox.revision.policy_revision),
        retired=(),
        cause=Cause.DELETED,
        search=NO_SEARCH,
    )


def _session_of(state: State, event: e.SessionEvent) -> tuple[Sandbox, Session]:
    sandbox = state.sandboxes[event.key]
    session = sandbox.session
    if session is None or (session.replica, sandbox.epoch) != (event.replica, event.epoch):
        raise BrokenInvariant("an event names a session that is not the current one")
    return sandbox, session


@_applies
def _session_reserved(state: State, event: e.SessionReserved) -> None:
    sandbox, replica = state.sandboxes[event.key], state.replicas[event.replica]
    _require(sandbox.phase is Phase.PENDING, "a sandbox that was not pending got an owner")
    _require(event.epoch > sandbox.epoch, "an epoch did not rise")
    _require(replica.ended is None, "an ended replica got a session")
    _require(replica.pool == sandbox.admitted.pool, "a session left its pool")
    session = Session(replica.id, replica.name, Phase.RESERVED, event.activate_by_ms)
    sandbox = state.put_sandbox(sandbox, epoch=event.epoch, session=session, cause=None)
    _direct(state, replica.id, "take", sandbox)


@_applies
def _session_activated(state: State, event: e.SessionActivated) -> None:
    sandbox, session = _session_of(state, event)
    _require(session.phase is Phase.RESERVED, "a session was activated twice")
    _require(sandbox.goal is Phase.PENDING, "a sandbox that should not run was activated")
    failures = sandbox.search.failures
    sandbox = state.put_sandbox(
        sandbox,
        session=session._replace(
            phase=Phase.ACTIVE,
            answer_by_ms=None,
            activated_at_ms=event.activated_at_ms,
            nonce=event.nonce,
            acknowledged=sandbox.revision.number,
        ),
        applied_policy_revision=sandbox.revision.policy_revision,
        search=Search(failures) if failures else NO_SEARCH,
    )
    state.index.loads[session.replica].stalled = False
    _direct(state, session.replica, "begin", sandbox)


@_applies
def _revision_acknowledged(state: State, event: e.RevisionAcknowledged) -> None:
    sandbox, session = _session_of(state, event)
    _require(event.revision == sandbox.revision.number, "an older revision was acknowledged")
    session = session._replace(acknowledged=event.revision, answer_by_ms=None)
    state.put_sandbox(sandbox, session=session, applied_policy_revision=event.policy_revision)


@_applies
def _release_ordered(state: State, event: e.ReleaseOrdered) -> None:
    sandbox, session = _session_of(state, event)
    owner = state.replicas[session.replica]
    _require(event.deadline_ms >= owner.deadline_ms, "a release does not wait out the lease")
    session = session._replace(
        phase=Phase.RELEASING,
        answer_by_ms=None,
        drop_directive=state.latest_directive(owner) + 1,
        drop_deadline_ms=event.deadline_ms,
    )
    _direct(state, owner.id, "drop", state.put_sandbox(sandbox, session=session, cause=event.cause))


@_applies
def _session_released(state: State, event: e.SessionReleased) -> None:
    sandbox, session = _session_of(state, event)
    search = NO_SEARCH
    if event.failures or event.recover_by_ms is not None:
        search = Search(event.failures, session.replica, event.retry_at_ms, event.recover_by_ms)
    sandbox = state.put_sandbox(sandbox, session=None, search=search, cause=event.cause)
    if event.cause is Cause.ACTIVATION_TIMED_OUT:
        state.index.loads[session.replica].stalled = True
    if session.phase is not Phase.RELEASING:
        _direct(state, session.replica, "drop", sandbox)


def _live(state: State, event: e.ReplicaEvent) -> Replica:
    _require(event.replica not in state.ended, "an ended replica returned")
    return state.replicas[event.replica]


@_applies
def _replica_joined(state: State, event: e.ReplicaJoined) -> None:
    known = event.replica in state.replicas or event.replica in state.ended
    _require(not known, "a replica joined twice")
    state.orders[event.replica] = deque()
    state.put_replica(
        Replica(
            id=event.replica,
            key=event.key,
            enrolled_by=event.enrolled_by,
            name=event.name,
            pool=event.pool,
            capacity=event.capacity,
            ownership_partition=event.ownership_partition,
            deadline_ms=event.deadline_ms,
            renewed_at_ms=event.joined_at_ms,
            unleased_since_ms=event.joined_at_ms,
        )
    )


@_applies
def _lease_renewed(state: State, event: e.LeaseRenewed) -> None:
    replica = _live(state, event)
    _require(event.heartbeat > replica.heartbeat, "a heartbeat was answered twice")
    _require(event.deadline_ms >= replica.deadline_ms, "a lease was shortened")
    since_ms = replica.unleased_since_ms
    if since_ms is None:
        since_ms = event.renewed_at_ms
    state.put_replica(
        replica._replace(
            heartbeat=event.heartbeat,
            deadline_ms=event.deadline_ms,
            renewed_at_ms=event.renewed_at_ms,
            unleased_since_ms=None if event.leased else since_ms,
            silent=False,
        )
    )


@_applies
def _directives_applied(state: State, event: e.DirectivesApplied) -> None:
    replica = _live(state, event)
    _require(
        replica.applied < event.number <= state.latest_directive(replica),
        "a directive that was never sent was applied",
    )
    state.put_replica(replica._replace(applied=event.number))
    orders = state.orders[replica.id]
    for _ in range(event.number - replica.applied):
        order = orders.popleft()
        if order.kind == "drop":
            state.index.schedule(state.sandboxes[order.sandbox.key])


@_applies
def _replica_fell_silent(state: State, event: e.ReplicaFellSilent) -> None:
    state.put_replica(_live(state, event)._replace(silent=True))


@_applies
def _drain_started(state: State, event: e.DrainStarted) -> None:
    state.put_replica(_live(state, event)._replace(draining=True))


@_applies
def _replica_ended(state: State, event: e.ReplicaEnded) -> None:
    replica = state.replicas[event.replica]
    state.end_replica(replica._replace(deadline_ms=event.deadline_ms), event.standing)
    for key in state.index.loads[replica.id].sessions:
        state.index.schedule(state.sandboxes[key])
