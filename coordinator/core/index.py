"""What is due next and who has room, kept up to date so that no rule scans the sandboxes.

All of it is derived from the rows, and none of it is stored.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from coordinator.core.ranking import Ranking
from coordinator.core.rows import Replica, Sandbox
from coordinator.model.values import SandboxKey
from coordinator.model.words import Phase

Queue = Ranking[SandboxKey, tuple[int, int]]
"""Pending sandboxes by (earliest retry, arrival)."""


@dataclass(slots=True)
class Load:
    """One replica's sessions."""

    sessions: dict[SandboxKey, None] = field(default_factory=dict)
    phases: Counter[Phase] = field(default_factory=Counter)
    last_reserved: int = 0
    stalled: bool = False
    """A reservation timed out there, and none has been activated since."""


class Index:
    def __init__(self, replicas: dict[str, Replica]) -> None:
        self._replicas = replicas
        self.loads: dict[str, Load] = {}
        self.room: defaultdict[str, Ranking[str, tuple[float, int]]] = defaultdict(Ranking)
        """For each pool, the replicas that can take a session, least loaded first."""
        self.queues: dict[tuple[str, bool], Queue] = {}
        """By pool, and by whether the sandboxes are recovering."""
        self.draining: dict[str, None] = {}
        self.lease_ends: Ranking[str, int] = Ranking()
        self.last_heard: Ranking[str, int] = Ranking()
        self.releases: Ranking[SandboxKey, int] = Ranking()
        """Sessions by the cell time at which their owner's hold ends; 0 is at once."""
        self.deadlines: Ranking[SandboxKey, int] = Ranking()
        """Sandboxes by the heard time of their next deadline."""

    def update_replica(self, replica: Replica) -> None:
        if replica.id not in self.loads:
            self.loads[replica.id] = Load()
        live = replica.ended is None
        self.lease_ends.set(replica.id, replica.deadline_ms if live else None)
        talking = live and not replica.silent
        self.last_heard.set(replica.id, replica.renewed_at_ms if talking else None)
        if live and replica.draining:
            self.draining[replica.id] = None
        else:
            self.draining.pop(replica.id, None)
        self._rank(replica)

    def update_sandbox(self, old: Sandbox | None, new: Sandbox) -> None:
        if old is not None and old.phase is Phase.PENDING:
            self._dequeue(old)
        if new.phase is Phase.PENDING:
            self._enqueue(new)
        before, after = old.session if old else None, new.session
        if before is not None:
            load = self.loads[before.replica]
            load.phases[before.phase] -= 1
            if after is None:
                del load.sessions[new.key]
                self._rank(self._replicas[before.replica])
        if after is not None:
            load = self.loads[after.replica]
            load.phases[after.phase] += 1
            if before is None:
                load.sessions[new.key] = None
                load.last_reserved = new.version
                self._rank(self._replicas[after.replica])
        self.schedule(new)

    def schedule(self, sandbox: Sandbox) -> None:
        """Set a sandbox's timers, which also depend on its owner's row."""
        release_ms, deadline_ms = None, sandbox.search.recover_by_ms
        if session := sandbox.session:
            owner = self._replicas[session.replica]
            if session.phase is Phase.RELEASING:
                confirmed = owner.applied >= session.drop_directive
                release_ms = 0 if confirmed else min(session.drop_deadline_ms, owner.deadline_ms)
            elif owner.ended:
                release_ms = 0
            elif session.answer_by_ms is not None:
                deadline_ms = min(session.answer_by_ms, deadline_ms or session.answer_by_ms)
        self.releases.set(sandbox.key, release_ms)
        self.deadlines.set(sandbox.key, deadline_ms)

    def _rank(self, replica: Replica) -> None:
        load = self.loads[replica.id]
        share = len(load.sessions) / replica.capacity
        eligible = share < 1 and replica.responsive and not (replica.draining or replica.ended)
        # Equal loads take turns.
        self.room[replica.pool].set(replica.id, (share, load.last_reserved) if eligible else None)

    def _enqueue(self, sandbox: Sandbox) -> None:
        name = queue_of(sandbox)
        if name not in self.queues:
            self.queues[name] = Ranking()
        self.queues[name].set(sandbox.key, (sandbox.search.retry_at_ms or 0, sandbox.version))

    def _dequeue(self, sandbox: Sandbox) -> None:
        name = queue_of(sandbox)
        self.queues[name].set(sandbox.key, None)
        if not self.queues[name]:
            del self.queues[name]


def queue_of(sandbox: Sandbox) -> tuple[str, bool]:
    return sandbox.admitted.pool, sandbox.search.recover_by_ms is not None
