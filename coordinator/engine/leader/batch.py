"""The batch that is collecting results, and the one that is on its way to the log."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from coordinator.engine.leader.directive_outbox import ReplicaUpdate
from coordinator.engine.leader.results import ExtraNotice, ReplyAddress, Results, TracedCommand
from coordinator.engine.rules.evolve import renewals
from coordinator.engine.rules.rows import Sandbox
from coordinator.engine.rules.state import State, Tables, Touched
from coordinator.engine.rules.status import replica_status
from coordinator.protocol.enums import Lane, Reason
from coordinator.protocol.events import Event, LeaseRenewed, ReplicaEnded
from coordinator.protocol.records import BatchTime, Decision, Position
from coordinator.protocol.replies import ReplicaStatus, Reply
from coordinator.protocol.values import SandboxKey
from coordinator.transport.ports import InPool, scope_of


class OpenBatch:
    """Collects decisions that are already applied to the state. It only reads that state."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._decisions: list[Decision] = []
        self._unrequested: list[Event] = []
        """Consecutive events that no command asked for, which share one decision in the log."""
        self.inputs: dict[Lane, Position] = {}
        self.set_aside: Counter[Reason] = Counter()
        self.replies: defaultdict[ReplyAddress, list[Reply]] = defaultdict(list)
        self.renewals: dict[str, int] = {}
        """The number of the heartbeat that renewed each replica's lease."""
        self.notices: dict[str, ExtraNotice] = {}
        self.traced: list[TracedCommand] = []
        self.urgent = False
        """Someone is waiting for it. Otherwise it may wait to collect more renewals."""
        self.has_changes = False
        """It holds an event that is not a renewal."""

    def add(self, results: Results) -> None:
        for decision in results.decisions:
            if decision.asked is None:
                self.add_events(decision.events)
            else:
                self.decisions().append(decision)
                self._note(decision.events)
                self.urgent = True
        for address, replies in results.replies.items():
            self.replies[address] += replies
        for replica, new in results.notices.items():
            notice = self.notices.setdefault(replica, new)
            notice.ended, notice.refusal = new.ended or notice.ended, new.refusal or notice.refusal
            notice.policies.update(new.policies)
        if results.set_aside:
            self.set_aside.update(results.set_aside)
        self.traced += results.traced
        self.urgent |= results.urgent

    def add_events(self, events: Sequence[Event]) -> None:
        self._unrequested += events
        self._note(events)

    def decisions(self) -> list[Decision]:
        if self._unrequested:
            self._decisions.append(Decision(events=tuple(self._unrequested)))
            self._unrequested = []
        return self._decisions

    def for_the_log(self) -> Iterator[Decision]:
        """Yield the decisions as they are written, which from level 2 has shorter renewals."""
        shorten = self.renewals and self._state.level >= 2
        for decision in self.decisions():
            if shorten and decision.asked is None:
                yield Decision(events=tuple(renewals.shorten(self._state, decision.events)))
            else:
                yield decision

    def _note(self, events: Sequence[Event]) -> None:
        for event in events:
            if isinstance(event, LeaseRenewed):
                self.renewals[event.replica] = event.heartbeat
                continue
            self.urgent = self.has_changes = True
            if isinstance(event, ReplicaEnded):
                row = self._state.replicas[event.replica]
                notice = ExtraNotice(row.key, row.pool, row.ownership_partition)
                self.notices.setdefault(event.replica, notice).ended = event.standing


class ChangedRows(NamedTuple):
    """The rows that a batch wrote, as it left them. None marks a row that is gone."""

    version: int
    sandboxes: dict[SandboxKey, Sandbox | None]
    population: dict[str, int]
    horizons: dict[str, int]
    """The horizons of those of the workspaces in `population` that have one."""
    replicas: dict[str, ReplicaStatus | None]
    policies: dict[InPool[bytes], bytes | None]
    read: tuple[int, ...]
    """The next offset of each `Lane`."""

    @classmethod
    def of(cls, state: State, touched: Touched) -> "ChangedRows":
        rows = {name: state.replicas.get(name) for name in touched.replicas}
        population = {k.workspace: state.population[k.workspace] for k in touched.sandboxes}
        horizons = state.tombstones.horizons
        policies: dict[InPool[bytes], bytes | None] = {}
        for pool, digest in touched.policies:
            used = state.level < 2 or (pool, digest) in state.policy_users.in_pool
            policies[scope_of(pool, state.level), digest] = (
                state.policies.get(digest) if used else None
            )
        return cls(
            version=state.version,
            sandboxes={key: state.sandboxes.get(key) for key in touched.sandboxes},
            population=population,
            horizons={name: horizons[name] for name in population if name in horizons},
            replicas={
                k: row and replica_status(row, len(state.held[k])) for k, row in rows.items()
            },
            policies=policies,
            read=tuple(at.offset if (at := state.inputs.get(lane)) else 0 for lane in Lane),
        )


@dataclass(frozen=True)
class InFlightBatch:
    """A signed record, with what its messages need of the state, which has moved on since."""

    record: bytes
    hash: bytes
    writers: frozenset[bytes]
    floor: int
    level: int
    closed_ms: int
    time: BatchTime
    contents: OpenBatch
    updates: list[ReplicaUpdate]
    changes: ChangedRows
    state_copy: Tables | None
