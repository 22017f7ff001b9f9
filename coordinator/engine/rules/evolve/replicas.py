"""Events in the life of a replica."""

from collections import deque

from coordinator.engine.rules.evolve.invariants import applies, require
from coordinator.engine.rules.rows import Drain, Replica
from coordinator.engine.rules.state import State
from coordinator.protocol import events as e


def _live(state: State, event: e.ReplicaEvent) -> Replica:
    require(event.replica not in state.ended, "an ended replica returned")
    return state.replicas[event.replica]


@applies
def _replica_joined(state: State, event: e.ReplicaJoined) -> None:
    known = event.replica in state.replicas or event.replica in state.ended
    require(not known, "a replica joined twice")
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
            protocols=event.protocols,
            domain=event.domain,
            node=event.node,
            serves=event.serves.key if event.serves else None,
        )
    )


@applies
def _lease_renewed(state: State, event: e.LeaseRenewed) -> None:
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


@applies
def _directives_applied(state: State, event: e.DirectivesApplied) -> None:
    replica = _live(state, event)
    require(
        replica.applied < event.number <= state.latest_directive(replica),
        "a directive that was never sent was applied",
    )
    state.put_replica(replica._replace(applied=event.number))
    orders = state.orders[replica.id]
    confirmed = [orders.popleft() for _ in range(event.number - replica.applied)]
    state.reschedule(order.sandbox.key for order in confirmed if order.kind == "drop")


@applies
def _replica_fell_silent(state: State, event: e.ReplicaFellSilent) -> None:
    state.put_replica(_live(state, event)._replace(silent=True))


@applies
def _drain_started(state: State, event: e.DrainStarted) -> None:
    drain = Drain(event.batch, event.force_at_ms)
    state.put_replica(_live(state, event)._replace(cordoned=True, drain=drain))


@applies
def _replica_cordoned(state: State, event: e.ReplicaCordoned) -> None:
    state.put_replica(_live(state, event)._replace(cordoned=True))


@applies
def _replica_uncordoned(state: State, event: e.ReplicaUncordoned) -> None:
    state.put_replica(_live(state, event)._replace(cordoned=False, drain=None))


@applies
def _replica_ended(state: State, event: e.ReplicaEnded) -> None:
    replica = state.replicas[event.replica]
    state.end_replica(replica._replace(deadline_ms=event.deadline_ms), event.standing)
    state.reschedule(state.held[replica.id])
