"""Apply the events about a replica."""

from collections import deque
from typing import assert_never

from coordinator.engine.rules.evolve.invariants import require
from coordinator.engine.rules.rows import Drain, Replica
from coordinator.engine.rules.state import State
from coordinator.protocol import events as e


def apply(state: State, event: e.AnyReplicaEvent) -> None:
    match event:
        case e.LeaseRenewed():
            replica = _live(state, event)
            require(event.heartbeat > replica.heartbeat, "a heartbeat was answered twice")
            require(event.deadline_ms >= replica.deadline_ms, "a lease was shortened")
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
                    load=event.load,
                )
            )
        case e.DirectivesApplied():
            replica = _live(state, event)
            require(
                replica.applied < event.number <= state.latest_directive(replica),
                "a directive that was never sent was applied",
            )
            state.put_replica(replica._replace(applied=event.number))
            directives = state.directives[replica.id]
            confirmed = [directives.popleft() for _ in range(event.number - replica.applied)]
            state.reschedule(
                directive.sandbox.key for directive in confirmed if directive.kind == "drop"
            )
        case e.ReplicaJoined():
            known = event.replica in state.replicas or event.replica in state.ended
            require(not known, "a replica joined twice")
            state.directives[event.replica] = deque()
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
                    protocols=event.protocols,
                    domain=event.domain,
                    node=event.node,
                    serves=event.serves.key if event.serves else None,
                    address=event.address,
                    joined_at_ms=event.joined_at_ms if state.level >= 2 else 0,
                )
            )
        case e.ReplicaFellSilent():
            state.put_replica(_live(state, event)._replace(silent=True))
        case e.DrainStarted():
            drain = Drain(event.batch, event.force_at_ms, event.busy_by_ms)
            state.put_replica(_live(state, event)._replace(cordoned=True, drain=drain))
        case e.ReplicaCordoned():
            state.put_replica(_live(state, event)._replace(cordoned=True))
        case e.ReplicaUncordoned():
            state.put_replica(_live(state, event)._replace(cordoned=False, drain=None))
        case e.ReplicaEnded():
            replica = state.replicas[event.replica]
            state.end_replica(replica._replace(deadline_ms=event.deadline_ms), event.standing)
            state.reschedule(state.held[replica.id])
        case _:
            assert_never(event)


def _live(state: State, event: e.ReplicaEvent) -> Replica:
    require(event.replica not in state.ended, "an ended replica returned")
    return state.replicas[event.replica]
