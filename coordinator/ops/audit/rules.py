"""The checks that an audit adds to `evolve`'s own. Each sees the state before the change."""

from functools import lru_cache
from typing import assert_never

from coordinator.engine.rules.evolve.invariants import BrokenInvariant, require
from coordinator.engine.rules.rows import Outcome
from coordinator.engine.rules.state import State
from coordinator.engine.rules.templates import is_managed_by
from coordinator.protocol import events as e
from coordinator.protocol.enums import Cause, Phase, ReplicaState, Role
from coordinator.protocol.records import Decision, RequestInfo

_REPORTED_BY_OWNER = (Cause.HANDED_BACK, Cause.POLICY_REJECTED, Cause.RUNTIME_GONE)


def note_command(state: State, asked: RequestInfo) -> None:
    """Remember only a command's id, which is enough to detect a second application."""
    if asked.remember_until_ms and asked.command_id:
        key = state.keys[asked.key]
        outcome = _empty_outcome(asked.remember_until_ms)
        state.remember((key.role, key.holder, asked.command_id), outcome)


@lru_cache(maxsize=1024)
def _empty_outcome(until_ms: int) -> Outcome:
    return Outcome(b"", until_ms, None, None)


def check_command(state: State, asked: RequestInfo, decision: Decision) -> None:
    """Check that a command which caused events came from a key that may cause them."""
    key = state.keys.get(asked.key)
    if key is None or decision.refusal is not None:
        raise BrokenInvariant("a refusal, or a key that is not current, had an effect")
    again = (key.role, key.holder, asked.command_id) in state.outcomes
    require(not (again and asked.remember_until_ms), "a command was applied twice")
    if asked.sandbox is None:
        own = (_is_its_own_workspace(state, key.holder, event) for event in decision.events)
        entitled = key.role is Role.OPERATOR or (key.role is Role.AUTHORITY and all(own))
        require(entitled, "a key that is not an operator's changed the cell")
        return
    name = asked.workspace or ""
    bound = key.role is Role.AUTHORITY and state.workspaces[name].terms.authority == key.holder
    for event in decision.events:
        if not isinstance(event, e.PolicyStored):  # policies belong to no workspace
            bound = bound and getattr(event, "workspace", None) == name
    require(bound, "a key acted outside its own workspaces")


def _is_its_own_workspace(state: State, authority: str, event: e.Event) -> bool:
    if isinstance(event, e.WorkspaceDeclared):
        templates = (state.authorities[authority].templates or {}).values()
        about = {"authority": authority, "namespace_uid": event.workspace}
        is_allowed = any(dict(event.terms) == {**about, **dict(each)} for each in templates)
        is_allowed = is_allowed and event.workspace not in state.workspaces
    elif isinstance(event, e.WorkspaceEnded):
        is_allowed = event.workspace in state.workspaces
    else:
        return False
    return is_allowed and is_managed_by(state, authority, event.workspace)


def _check_release(state: State, event: e.SessionReleased, now_ms: int) -> None:
    session = state.sandboxes[event.key].owned
    owner = state.replicas[session.replica]
    if session.phase is Phase.RELEASING:
        confirmed = owner.applied >= session.drop_directive or event.handed_back
        over = confirmed or min(session.drop_deadline_ms, owner.deadline_ms) <= now_ms
    else:
        reported = event.handed_back or event.cause in _REPORTED_BY_OWNER
        over = session.phase is Phase.RESERVED or reported
        over = over or (owner.ended is not None and owner.deadline_ms <= now_ms)
    require(over, "a session was released while its owner could still act")


def _check_replica_end(
    state: State, event: e.ReplicaEnded, decision: Decision, now_ms: int
) -> None:
    deadline_ms = state.replicas[event.replica].deadline_ms
    allowed = {
        ReplicaState.EXPIRED: deadline_ms <= now_ms,
        ReplicaState.EVICTED: decision.asked is not None and event.deadline_ms >= deadline_ms,
        ReplicaState.DEAD: decision.asked is not None or event.by_parent,
        ReplicaState.LEFT: True,
    }
    require(allowed.get(event.standing), "a replica's lease was cut short")


def _check_join(state: State, event: e.ReplicaJoined) -> None:
    key = state.keys.get(event.enrolled_by)
    enrolled = key is not None and (key.role, key.holder) == (Role.ENROLMENT, event.pool)
    require(enrolled, "a replica joined without its pool's enrolment key")


def check_event(state: State, event: e.Event, decision: Decision, now_ms: int) -> None:
    """Raise `BrokenInvariant` unless the state just before `event` allows it."""
    match event:
        case e.SessionReleased():
            _check_release(state, event, now_ms)
        case e.SessionEvent() | e.DirectivesApplied() | e.LeaseRenewed() | e.SandboxSuspended():
            pass  # `evolve` checks these
        case e.ReplicaEnded():
            _check_replica_end(state, event, decision, now_ms)
        case e.ReplicaJoined():
            _check_join(state, event)
        case (
            (e.SandboxAdmitted() | e.SandboxResumed() | e.SandboxRevised() | e.SandboxRestarted())
            | (e.KeyAdded() | e.PoolDeclared() | e.AuthorityDeclared() | e.WorkspaceDeclared())
            | (e.CanarySet() | e.LevelRaised() | e.IdleLimitSet())
        ):
            require(decision.asked, f"nobody asked for {event.kind}")
        case (
            (e.SandboxBlocked() | e.GenerationStopped() | e.SandboxDeleted() | e.ReplicaEvent())
            | (e.KeyRevoked() | e.AuthorityRevoked() | e.WorkspaceEnded() | e.PoolRebalanced())
            | (e.PolicyStored() | e.InputGapFound() | e.DeletionsCompacted() | e.LeasesRenewed())
            | e.TerminationSent()
        ):
            pass  # these give nobody any authority
        case _:
            assert_never(event)
