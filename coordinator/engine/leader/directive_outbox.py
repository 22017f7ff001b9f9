"""Choose the directives and the lease that each replica is sent with a batch."""

from itertools import islice
from typing import NamedTuple

from coordinator.engine.rules.rows import PendingDirective, Replica
from coordinator.engine.rules.state import State
from coordinator.protocol.declaration import PoolTerms

MAX_RESENT = 4096


class ReplicaUpdate(NamedTuple):
    replica: Replica
    first: int
    """The number of `directives[0]`."""
    directives: list[PendingDirective]
    heartbeat: int | None
    """The heartbeat that earned a lease, if one did."""
    latest: int
    pool: PoolTerms


class DirectiveOutbox:
    """Sends each directive once, and again when heartbeats show that the replica has missed it."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._sent: dict[str, int] = {}
        self._last_lease: dict[str, tuple[int, int]] = {}
        self._first = True

    def take(self, touched: dict[str, None], renewals: dict[str, int]) -> list[ReplicaUpdate]:
        # The last leader may have died between a batch and its messages, so this leader's first
        # batch sends every directive that is unconfirmed.
        to = {**dict.fromkeys(self._state.directives), **touched} if self._first else touched
        self._first = False
        return [
            update for replica in to if (update := self._update_for(replica, renewals.get(replica)))
        ]

    def _update_for(self, replica_id: str, heartbeat: int | None) -> ReplicaUpdate | None:
        directives = self._state.directives.get(replica_id)
        if directives is None:
            self._sent.pop(replica_id, None)
            self._last_lease.pop(replica_id, None)
            return None
        replica = self._state.replicas[replica_id]
        latest = self._state.latest_directive(replica)
        start = max(self._sent.get(replica_id, 0) - replica.applied, 0)
        end = len(directives)
        if heartbeat is not None:
            applied, named = self._last_lease.get(replica_id, (0, 0))
            self._last_lease[replica_id] = (replica.applied, latest)
            if applied == replica.applied < named:
                start, end = 0, min(end, MAX_RESENT)
        self._sent[replica_id] = replica.applied + end
        if start == end and heartbeat is None:
            return None
        pool = self._state.pools[replica.pool].terms
        chosen = list(islice(directives, start, end))
        return ReplicaUpdate(replica, replica.applied + start + 1, chosen, heartbeat, latest, pool)
