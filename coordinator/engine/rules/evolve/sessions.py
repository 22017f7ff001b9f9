"""Apply the events that give a sandbox an owner, or take the owner away."""

from typing import assert_never

from msgspec.structs import replace

from coordinator.engine.rules.evolve.invariants import BrokenInvariant, require
from coordinator.engine.rules.rows import (
    NO_ATTEMPTS,
    Activity,
    Attempts,
    OwnerMessage,
    Plan,
    Sandbox,
    Session,
)
from coordinator.engine.rules.state import State
from coordinator.protocol import events as e
from coordinator.protocol.enums import Phase
from coordinator.protocol.program_pins import agrees


def apply(state: State, event: e.AnySessionEvent) -> None:
    match event:
        case e.SessionReserved():
            sandbox, replica = state.sandboxes[event.key], state.replicas[event.replica]
            require(sandbox.phase is Phase.PENDING, "a sandbox that was not pending got an owner")
            require(event.epoch > sandbox.epoch, "an epoch did not rise")
            require(replica.ended is None, "an ended replica got a session")
            require(replica.pool == sandbox.admitted.pool, "a session left its pool")
            require(
                replica.serves in (None, sandbox.key), "a dedicated replica got another sandbox"
            )
            require(
                event.workspace not in state.ended_workspaces, "an ended workspace got a session"
            )
            session = Session(
                replica.id,
                replica.name,
                Phase.RESERVED,
                event.activate_by_ms,
                replica_address=replica.address,
            )
            sandbox = state.put_sandbox(sandbox, epoch=event.epoch, session=session, cause=None)
            state.add_directive(replica.id, "take", sandbox)
        case e.SessionActivated():
            sandbox, session = _session_of(state, event)
            require(session.phase is Phase.RESERVED, "a session was activated twice")
            require(sandbox.goal is Phase.PENDING, "a sandbox that should not run was activated")
            failures = sandbox.attempts.failures
            sandbox = state.put_sandbox(
                sandbox,
                session=Session(
                    session.replica,
                    session.replica_name,
                    Phase.ACTIVE,
                    answer_by_ms=None,
                    activated_at_ms=event.activated_at_ms,
                    nonce=event.nonce,
                    acknowledged=sandbox.revision.number,
                    replica_address=session.replica_address,
                ),
                applied_policy_revision=sandbox.revision.policy_revision,
                attempts=Attempts(failures) if failures else NO_ATTEMPTS,
                message=_message(event.message),
            )
            state.note_stalled(session.replica, False)
            state.add_directive(session.replica, "begin", sandbox)
        case e.RevisionAcknowledged():
            sandbox, session = _session_of(state, event)
            require(event.revision > session.acknowledged, "an older revision was acknowledged")
            session = replace(
                session, acknowledged=event.revision, answer_by_ms=event.acknowledge_by_ms
            )
            applied = event.policy_revision or sandbox.applied_policy_revision
            state.put_sandbox(sandbox, session=session, applied_policy_revision=applied)
        case e.ReleaseOrdered():
            sandbox, session = _session_of(state, event)
            owner = state.replicas[session.replica]
            require(event.deadline_ms >= owner.deadline_ms, "a release does not wait out the lease")
            session = Session(
                session.replica,
                session.replica_name,
                Phase.RELEASING,
                answer_by_ms=None,
                activated_at_ms=session.activated_at_ms,
                nonce=session.nonce,
                acknowledged=session.acknowledged,
                drop_directive=state.latest_directive(owner) + 1,
                drop_deadline_ms=event.deadline_ms,
                replica_address=session.replica_address,
                plan=session.plan if session.plan and session.plan.cause is event.cause else None,
            )
            state.add_directive(
                owner.id, "drop", state.put_sandbox(sandbox, session=session, cause=event.cause)
            )
        case e.SessionReleased():
            sandbox, session = _session_of(state, event)
            attempts, failures = NO_ATTEMPTS, sandbox.attempts.failures
            if event.failures or event.recover_by_ms is not None:
                attempts = Attempts(
                    *(event.failures, session.replica, event.retry_at_ms, event.recover_by_ms),
                    prefer=session.plan.successor if session.plan else None,
                )
            message = _message(event.message, bool(event.rejected))
            sandbox = state.put_sandbox(
                sandbox, session=None, attempts=attempts, cause=event.cause, message=message
            )
            # A bad policy is the tenant's fault, and says nothing about the replica.
            if session.phase is Phase.RESERVED and event.failures > failures and not event.rejected:
                state.note_stalled(session.replica, True)
            if session.phase is not Phase.RELEASING:
                state.add_directive(session.replica, "drop", sandbox)
        case e.SessionExplained():
            state.put_sandbox(_session_of(state, event)[0], message=_message(event.message))
        case e.ActivityReported():
            sandbox, session = _session_of(state, event)
            activity = Activity(event.number, event.idle_since_ms)
            state.put_sandbox(sandbox, session=replace(session, activity=activity))
        case e.ProgramPinned():
            sandbox, session = _session_of(state, event)
            require(agrees(sandbox.program_pins, event.pin) is None, "a program was pinned twice")
            sandbox = state.put_sandbox(sandbox, program_pins=sandbox.program_pins + event.pin)
            state.add_directive(session.replica, "pinned", sandbox)
        case e.SuspendAdvised():
            sandbox, session = _session_of(state, event)
            if session.activity is None or session.activity.idle_since_ms is None:
                raise BrokenInvariant("a suspend was advised for a sandbox that is not idle")
            activity = replace(session.activity, advised_s=event.seconds)
            state.put_sandbox(sandbox, session=replace(session, activity=activity))
        case e.MovePlanned() | e.ReleaseRequested() | e.ReleaseCancelled():
            _change_plan(state, event)
        case _:
            assert_never(event)


def _change_plan(state: State, event: e.AnyPlanEvent) -> None:
    sandbox, session = _session_of(state, event)
    require(session.phase is Phase.ACTIVE, "a release was planned for a session that is not active")
    drain = state.replicas[session.replica].drain

    def store(plan: Plan | None) -> Sandbox:
        changed = replace(session, plan=plan)
        return state.put_sandbox(sandbox, session=changed, cause=plan.cause if plan else None)

    match event:
        case e.MovePlanned():
            same_pool = state.replicas[event.successor].pool == sandbox.admitted.pool
            require(same_pool, "a sandbox was offered outside its pool")
            plan = Plan(event.cause, event.successor, drain, event.prepare_by_ms)
            state.add_directive(event.successor, "prepare", store(plan))
        case e.ReleaseRequested():
            successor = session.plan.successor if session.plan else None
            plan = Plan(event.cause, successor, drain, event.release_by_ms, requested=True)
            state.add_directive(session.replica, "vacate", store(plan))
        case e.ReleaseCancelled():
            stored = store(None)
            state.consider_last(sandbox.key, session.replica)
            if session.plan and session.plan.requested:
                state.add_directive(session.replica, "keep", stored)
        case _:
            assert_never(event)


def _message(text: str | None, rejected: bool = False) -> OwnerMessage | None:
    return None if text is None else OwnerMessage(text, rejected)


def _session_of(state: State, event: e.SessionEvent) -> tuple[Sandbox, Session]:
    sandbox = state.sandboxes[event.key]
    session = sandbox.session
    if session is None or session.replica != event.replica or sandbox.epoch != event.epoch:
        raise BrokenInvariant("an event names a session that is not the current one")
    return sandbox, session
