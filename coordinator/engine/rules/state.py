"""One cell's state: its tables, and the methods that write them and keep the indexes current."""

import heapq
from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Annotated, Any, Self, Unpack

from msgspec.structs import replace
from pydantic import Field

from coordinator.engine.rules.index import Index
from coordinator.engine.rules.policy_users import PolicyUsers
from coordinator.engine.rules.rows import (
    DirectiveKind,
    Key,
    Outcome,
    PendingDirective,
    Pool,
    Replica,
    Sandbox,
    SandboxChanges,
    Workspace,
    short_id,
)
from coordinator.engine.rules.tallies import Counts, add_to, counts
from coordinator.engine.rules.tombstones import Tombstones
from coordinator.protocol.declaration import AuthorityTerms
from coordinator.protocol.enums import Cause, Lane, Phase, ReplicaState, Role
from coordinator.protocol.levels import FIRST_LEVEL
from coordinator.protocol.records import BatchTime, Position
from coordinator.protocol.values import SandboxKey

ENDED_REPLICAS_LISTED = 256
"""How many ended replicas keep their rows. Of older ones, only the id is kept."""

_WAITING = (Phase.PENDING, Phase.RESERVED)

CommandKey = tuple[Role, str, str]
"""The sender's role and name, and the command id. It survives a rotation of the sender's key."""


def _left_out_if(unset: object) -> Any:
    """Keep a table that a later level added out of snapshots, until it holds something."""
    return Field(exclude_if=lambda value: value == unset)


@dataclass
class Tables:
    """All that a cell knows. Replaying the log must give an equal value."""

    cell: str
    incarnation: int = 0
    version: int = 0
    time: BatchTime = field(default_factory=BatchTime)
    inputs: dict[Lane, Position] = field(default_factory=dict)
    keys: dict[str, Key] = field(default_factory=dict)
    revoked_keys: dict[str, bool] = field(default_factory=dict)
    authorities: dict[str, AuthorityTerms] = field(default_factory=dict)
    revoked_authorities: dict[str, bool] = field(default_factory=dict)
    pools: dict[str, Pool] = field(default_factory=dict)
    workspaces: dict[str, Workspace] = field(default_factory=dict)
    ended_workspaces: dict[str, Cause] = field(default_factory=dict)
    policies: dict[bytes, bytes] = field(default_factory=dict)
    replicas: dict[str, Replica] = field(default_factory=dict)
    ended: dict[str, ReplicaState] = field(default_factory=dict)
    directives: Annotated[dict[str, deque[PendingDirective]], Field(alias="orders")] = field(
        default_factory=dict
    )
    """For each live replica, the directives after the last one that it applied."""
    sandboxes: dict[SandboxKey, Sandbox] = field(default_factory=dict)
    outcomes: dict[CommandKey, Outcome] = field(default_factory=dict)
    level: Annotated[int, _left_out_if(FIRST_LEVEL)] = FIRST_LEVEL
    tombstones: Annotated[Tombstones, _left_out_if(Tombstones())] = field(
        default_factory=Tombstones
    )


@dataclass
class Touched:
    """The keys of the rows that were written since `State.take_touched` was last called."""

    sandboxes: dict[SandboxKey, None] = field(default_factory=dict)
    replicas: dict[str, None] = field(default_factory=dict)
    policies: dict[tuple[str, bytes], None] = field(default_factory=dict)
    """A pool and a digest, where the pool began or ceased to use that document."""


def _keeps_its_age(old: Sandbox, changes: SandboxChanges) -> bool:
    """Say whether the phase stays the same. Attempts to find an owner are parts of one wait."""
    session = changes.get("session", old.session)
    before = old.session.phase if old.session else old.goal
    after = session.phase if session else changes.get("goal", old.goal)
    return before is after or (before in _WAITING and after in _WAITING)


class State(Tables):
    """The tables, with everything that is derived from them."""

    def __init__(self, cell: str) -> None:
        super().__init__(cell)
        self.held: dict[str, dict[SandboxKey, None]] = {}
        """The sandboxes of which each replica holds a session."""
        self.holders: defaultdict[str, Counts[str]] = defaultdict(counts)
        """How many of each workspace's sessions each replica has."""
        self.index = Index(self.replicas, self.pools, self.workspaces, self.held)
        self.indexed = True
        self.began_ms: int | None = None
        """The `began_ms` of the batch that is being applied."""
        self.population: Counter[str] = Counter()
        """The number of sandbox rows in each workspace, deleted ones included until compacted."""
        self.outcomes_by_sender: Counts[tuple[Role, str]] = counts()
        self._touched = Touched()
        self.policy_users = PolicyUsers()
        self.by_short_id: dict[int, list[str]] = {}
        self._expiring: dict[int, list[CommandKey]] = {}
        self._expiries: list[int] = []
        """A heap of the keys of `_expiring`, which are far fewer than the commands."""
        self._listed: deque[str] = deque()

    @classmethod
    def restore(cls, tables: Tables) -> Self:
        """Start from `tables`. Sandboxes may follow later, through `load_sandboxes`."""
        state = cls(tables.cell)
        for name, table in vars(tables).items():
            if name not in ("pools", "workspaces", "replicas", "sandboxes", "outcomes"):
                setattr(state, name, table)
        state.workspaces.update(tables.workspaces)
        for name, pool in tables.pools.items():
            state.put_pool(name, pool)
        state.index.ending.update(dict.fromkeys(state.ended_workspaces))
        for replica in tables.replicas.values():
            state.put_replica(replica)
        state._listed.extend(replica for replica in state.ended if replica in state.replicas)
        state.load_sandboxes(tables.sandboxes.values())
        for command, outcome in tables.outcomes.items():
            state.remember(command, outcome)
        return state

    def drop_index(self) -> None:
        """Stop maintaining the index. Only deciding needs it, and it is most of a replay's cost."""
        del self.index
        self.indexed = False

    def discard(self) -> None:
        """Free the tables now. The garbage collector might not reach a large cell's for days."""
        vars(self).clear()

    def copy(self) -> Tables:
        """Return a copy of the tables that later changes do not affect. The rows are shared."""
        tables = Tables(self.cell)
        for name in vars(tables):
            table = getattr(self, name)
            setattr(tables, name, table.copy() if isinstance(table, dict) else table)
        tables.directives = {
            replica: directives.copy() for replica, directives in self.directives.items()
        }
        tables.tombstones = self.tombstones.copy()
        return tables

    def take_touched(self) -> Touched:
        touched, self._touched = self._touched, Touched()
        return touched

    def live_workspaces(self) -> dict[str, Workspace]:
        return {k: row for k, row in self.workspaces.items() if k not in self.ended_workspaces}

    def find(self, key: SandboxKey) -> Sandbox | None:
        """Return a sandbox's row. For a compacted one, it says only that it was deleted."""
        row = self.sandboxes.get(key)
        if row is None and self.tombstones.is_compacted(key):
            version = self.tombstones.horizons[key.workspace]
            return Sandbox(key, Phase.DELETED, cause=Cause.DELETED, version=version)
        return row

    def policy_of(self, sandbox: Sandbox) -> bytes | None:
        digest = sandbox.revision.policy_digest
        return None if digest is None else self.policies[digest]

    def latest_directive(self, replica: Replica) -> int:
        return replica.applied + len(self.directives.get(replica.id, ()))

    def put_sandbox(self, old: Sandbox, **changes: Unpack[SandboxChanges]) -> Sandbox:
        """Store `old` with these changes under the next version, and return the new row."""
        self.version += 1
        if self.level >= 2 and not (old.version and _keeps_its_age(old, changes)):
            changes["since_ms"] = self.began_ms
        self._store(sandbox := replace(old, **changes, version=self.version))
        self._touched.sandboxes[old.key] = None
        if either := sandbox.session or old.session:
            self._touched.replicas[either.replica] = None
        return sandbox

    def load_sandboxes(self, rows: Iterable[Sandbox]) -> None:
        """Store new rows as they are. Most have no session or timer, and are indexed in groups."""
        alike: defaultdict[object, list[Sandbox]] = defaultdict(list)
        for row in rows:
            if row.session or row.goal in _WAITING or row.attempts.recover_by_ms is not None:
                self._store(row)
                continue
            self.sandboxes[row.key] = row
            alike[row.key[0], row.admission and row.admission.pool, row.goal].append(row)
            if row.revision.policy_digest is not None:
                self._count_policy(row, 1)
        for group in alike.values():
            self.population[group[0].key.workspace] += len(group)
            self.index.add_at_rest(group)

    def _store(self, sandbox: Sandbox) -> None:
        key, session = sandbox.key, sandbox.session
        old = self.sandboxes.get(key)
        self.sandboxes[key] = sandbox
        if old is None:
            self.population[key.workspace] += 1
            if sandbox.revision.policy_digest is not None:
                self._count_policy(sandbox, 1)
        elif old.revision is not sandbox.revision or old.admission is not sandbox.admission:
            self._count_policy(sandbox, 1)
            self._count_policy(old, -1)
        before = old.session if old else None
        if session and not before:
            self.held[session.replica][key] = None
            self.holders[key.workspace][session.replica] += 1
        elif before and not session:
            del self.held[before.replica][key]
            add_to(self.holders[key.workspace], before.replica, -1)
        if self.indexed:
            self.index.update_sandbox(old, sandbox)

    def compact(self, key: SandboxKey) -> None:
        """Drop a deleted sandbox's row, and keep what is needed to refuse its id."""
        row, tombstones = self.sandboxes.pop(key), self.tombstones
        del tombstones.recent[key]
        if self.ended_workspaces.get(key.workspace) is not Cause.WORKSPACE_DELETED:
            tombstones.add_compacted(key)
        horizon = tombstones.horizons.get(key.workspace, 0)
        tombstones.horizons[key.workspace] = max(horizon, row.version)
        tombstones.compacted_at = self.version = self.version + 1
        self.population[key.workspace] -= 1
        self._touched.sandboxes[key] = None
        if self.indexed:
            self.index.remove_deleted(row)

    def put_pool(self, name: str, pool: Pool) -> None:
        self.pools[name] = pool
        if self.indexed:
            self.index.update_pool(name)

    def put_workspace(self, name: str, workspace: Workspace | None, ended: Cause | None) -> None:
        """Store a workspace's row and whether it has ended. It can end before it is declared."""
        before = self.workspaces.get(name)
        if workspace is not None:
            self.workspaces[name] = workspace
            if before and before.terms.suspend_after_idle != workspace.terms.suspend_after_idle:
                self.reschedule(self.index.tenants[name].unfinished if self.indexed else ())
        if ended is None:
            self.ended_workspaces.pop(name, None)
        else:
            self.ended_workspaces[name] = ended
        if self.indexed:
            self.index.update_workspace(name, ended is not None)

    def reschedule(self, keys: Iterable[SandboxKey]) -> None:
        """Set these sandboxes' timers again, after a change to a row that those depend on."""
        for key in keys if self.indexed else ():
            if row := self.sandboxes.get(key):  # a directive can outlast a deleted row
                self.index.schedule(row)

    def consider_last(self, key: SandboxKey, replica: str) -> None:
        """Make a session the last that its owner's next planned move would choose."""
        self.held[replica][key] = self.held[replica].pop(key)

    def note_stalled(self, replica: str, stalled: bool) -> None:
        if self.indexed:
            self.index.loads[replica].stalled = stalled

    def put_replica(self, replica: Replica) -> None:
        self.replicas[replica.id] = replica
        if replica.id not in self.held:
            self.held[replica.id] = {}
            self.by_short_id.setdefault(short_id(replica.id), []).append(replica.id)
        if self.indexed:
            self.reschedule(self.index.update_replica(replica))
        self._touched.replicas[replica.id] = None

    def end_replica(self, replica: Replica, standing: ReplicaState) -> None:
        if replica.id not in self.ended:
            self._listed.append(replica.id)
        self.ended[replica.id] = standing
        self.directives.pop(replica.id, None)
        self.put_replica(replica._replace(ended=standing))

    def add_directive(self, replica: str, kind: DirectiveKind, sandbox: Sandbox) -> None:
        directives = self.directives.get(replica)
        # An ended replica gets no more leases, so it needs no directives.
        if directives is not None:
            directives.append(PendingDirective(kind, sandbox.without_history()))
            self._touched.replicas[replica] = None

    def remember(self, command: CommandKey, outcome: Outcome) -> None:
        if outcome.sandbox is not None and outcome.sandbox.retired:
            outcome = replace(outcome, sandbox=outcome.sandbox.without_history())
        count = len(self.outcomes)
        self.outcomes[command] = outcome
        self.outcomes_by_sender[command[:2]] += len(self.outcomes) - count
        if (same_time := self._expiring.get(outcome.until_ms)) is None:
            same_time = self._expiring[outcome.until_ms] = []
            heapq.heappush(self._expiries, outcome.until_ms)
        same_time.append(command)

    def drop_expired(self) -> None:
        while self._expiries and self._expiries[0] < self.time.read_ms:
            until_ms = heapq.heappop(self._expiries)
            for command in self._expiring.pop(until_ms):
                outcome = self.outcomes.get(command)
                if outcome is not None and outcome.until_ms == until_ms:  # or a retry extended it
                    del self.outcomes[command]
                    add_to(self.outcomes_by_sender, command[:2], -1)
        while len(self._listed) > ENDED_REPLICAS_LISTED and not self.held[self._listed[0]]:
            replica = self._listed.popleft()
            del self.replicas[replica], self.held[replica]
            self.by_short_id[short := short_id(replica)].remove(replica)
            if not self.by_short_id[short]:
                del self.by_short_id[short]
            if self.indexed:
                del self.index.loads[replica]
            self._touched.replicas[replica] = None

    def _count_policy(self, sandbox: Sandbox | None, sign: int) -> None:
        if sandbox is None or (digest := sandbox.revision.policy_digest) is None:
            return
        pool, size = sandbox.admitted.pool, len(self.policies[digest])
        if self.policy_users.change(digest, size, pool, sandbox.key.workspace, sign):
            self._touched.policies[pool, digest] = None
        if digest not in self.policy_users.in_cell:
            del self.policies[digest]
