"""What an auditor checks besides what `evolve` itself refuses. Each sees the state just before."""

from functools import lru_cache
from typing import assert_never

from coordinator.engine.rules.evolve.invariants import require
from coordinator.engine.rules.rows import Outcome
from coordinator.engine.rules.state import State
from coordinator.protocol import events as e
from coordinator.protocol.enums import Cause, Phase, ReplicaState, Role
from coordinator.protocol.records import Decision, RequestInfo

_ON_THE_OWNERS_WORD = (Cause.HANDED_BACK, Cause.RUNTIME_GONE)


def note_command(state: State, asked: RequestInfo) -> None:
    """In place of `remember`. To find a second effect, the id is enough, and far smaller."""
    if asked.remember_until_ms and asked.command_id:
        key = state.keys[asked.key]
        state.remember((key.role, key.holder, asked.command_id), _blank(asked.remember_until_ms))


@lru_cache(maxsize=1024)
def _blank(until_ms: int) -> Outcome:
    return Outcome(b"", until_ms, None, None)


def check_command(state: State, asked: RequestInfo, decision: Decision) -> None:
    """For a decision that has events."""
    key = state.keys.get(asked.key)
    if key is None or decision.refusal is not None:
        return require(False, "a refusal, or a key that is not current, had an effect")
    again = (key.role, key.holder, asked.command_id) in state.outcomes
    require(not (again and asked.remember_until_ms), "a command was applied twice")
    if asked.sandbox is None:
        return require(
            key.role is Role.OPERATOR, "a key that is not an operator's changed the cell"
        )
    name = asked.workspace or ""
    bound = key.role is Role.AUTHORITY and state.workspaces[name].terms.authority == key.holder
    for event in decision.events:
        bound = bound and (
            event.kind == "policy_stored" or getattr(event, "workspace", None) == name
        )
    return require(bound, "a key acted outside its own workspaces")


def _released(state: State, event: e.SessionReleased, now_ms: int) -> None:
    session = state.sandboxes[event.key].owned
    owner = state.replicas[session.replica]
    if session.phase is Phase.RELEASING:
        confirmed = owner.applied >= session.drop_directive or event.handed_back
        over = confirmed or min(session.drop_deadline_ms, owner.deadline_ms) <= now_ms
    else:
        over = session.phase is Phase.RESERVED or event.cause in _ON_THE_OWNERS_WORD
        over = over or (owner.ended is not None and owner.deadline_ms <= now_ms)
    require(over, "a session was released while its owner could still act")


def _ended(state: State, event: e.ReplicaEnded, decision: Decision, now_ms: int) -> None:
    deadline_ms = state.replicas[event.replica].deadline_ms
    allowed = {
        ReplicaState.EXPIRED: deadline_ms <= now_ms,
        ReplicaState.EVICTED: decision.asked is not None and event.deadline_ms >= deadline_ms,
        ReplicaState.DEAD: decision.asked is not None,
        ReplicaState.LEFT: True,
    }
    require(allowed.get(event.standing), "a replica's lease was cut short")


def _joined(state: State, event: e.ReplicaJoined) -> None:
    key = state.keys.get(event.enrolled_by)
    enrolled = key is not None and (key.role, key.holder) == (Role.ENROLMENT, event.pool)
    require(enrolled, "a replica joined without its pool's enrolment key")


def check_event(state: State, event: e.Event, decision: Decision, now_ms: int) -> None:
    """Raise `BrokenInvariant` unless the state just before `event` allows it."""
    match event:
        case e.SessionReleased():
            _released(state, event, now_ms)
        case e.SessionEvent() | e.DirectivesApplied() | e.LeaseRenewed() | e.SandboxSuspended():
            pass  # `evolve` checks these
        case e.ReplicaEnded():
            _ended(state, event, decision, now_ms)
        case e.ReplicaJoined():
            _joined(state, event)
        case (
            (e.SandboxAdmitted() | e.SandboxResumed() | e.SandboxRevised() | e.SandboxRestarted())
            | (e.KeyAdded() | e.PoolDeclared() | e.AuthorityDeclared() | e.WorkspaceDeclared())
            | e.CanarySet()
        ):
            require(decision.asked, f"nobody asked for {event.kind}")
        case (
            (e.SandboxBlocked() | e.GenerationStopped() | e.SandboxDeleted() | e.ReplicaEvent())
            | (e.KeyRevoked() | e.AuthorityRevoked() | e.WorkspaceEnded() | e.PoolRebalanced())
            | (e.PolicyStored() | e.InputGapFound())
        ):
            pass  # these give nobody any authority
        case _:
            assert_never(event)
