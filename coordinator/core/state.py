"""One cell's state: its tables, and the few ways in which they are written."""

import heapq
from collections import Counter, deque
from dataclasses import dataclass, field
from typing import Self

from coordinator.core.index import Index
from coordinator.core.rows import Key, Order, Outcome, Pool, Replica, Sandbox, Workspace
from coordinator.model.declaration import AuthorityTerms
from coordinator.model.records import Moment, Position
from coordinator.model.values import SandboxKey
from coordinator.model.words import Cause, Lane, Role, Standing

ENDED_REPLICAS_LISTED = 256
"""Beyond these, only an ended replica's id is kept."""

CommandKey = tuple[Role, str, str]
"""The sender's role and name, and the command id. It survives a rotation of the sender's key."""


@dataclass
class Tables:
    """All that a cell knows. Replaying the log must give an equal value."""

    cell: str
    incarnation: int = 0
    version: int = 0
    time: Moment = field(default_factory=Moment)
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
    ended: dict[str, Standing] = field(default_factory=dict)
    orders: dict[str, deque[Order]] = field(default_factory=dict)
    """For each live replica, the directives after the last one it applied."""
    sandboxes: dict[SandboxKey, Sandbox] = field(default_factory=dict)
    outcomes: dict[CommandKey, Outcome] = field(default_factory=dict)


@dataclass
class Touched:
    """The rows written since this was last taken."""

    sandboxes: dict[SandboxKey, None] = field(default_factory=dict)
    replicas: dict[str, None] = field(default_factory=dict)
    policies: dict[bytes, None] = field(default_factory=dict)


class State(Tables):
    """The tables, with everything that is derived from them."""

    def __init__(self, cell: str) -> None:
        super().__init__(cell)
        self.index = Index(self.replicas, self.pools, self.workspaces)
        self.population: Counter[str] = Counter()
        """Sandbox rows by workspace, tombstones included."""
        self._touched = Touched()
        self._policy_users: Counter[bytes] = Counter()
        self._expiries: list[tuple[int, CommandKey]] = []
        self._listed: deque[str] = deque()

    @classmethod
    def restore(cls, tables: Tables) -> Self:
        """Start from `tables`. Sandboxes may follow later, through `load_sandbox`."""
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
        for sandbox in tables.sandboxes.values():
            state.load_sandbox(sandbox)
        for command, outcome in tables.outcomes.items():
            state.remember(command, outcome)
        return state

    def copy(self) -> Tables:
        """A picture that later changes leave alone. It copies pointers, not rows."""
        picture = Tables(self.cell)
        for name in vars(picture):
            table = getattr(self, name)
            setattr(picture, name, table.copy() if isinstance(table, dict) else table)
        picture.orders = {replica: orders.copy() for replica, orders in self.orders.items()}
        return picture

    def take_touched(self) -> Touched:
        touched, self._touched = self._touched, Touched()
        return touched

    def live_workspaces(self) -> dict[str, Workspace]:
        return {k: row for k, row in self.workspaces.items() if k not in self.ended_workspaces}

    def latest_directive(self, replica: Replica) -> int:
        return replica.applied + len(self.orders.get(replica.id, ()))

    def put_sandbox(self, sandbox: Sandbox, **changes: object) -> Sandbox:
        self.version += 1
        sandbox = sandbox._replace(version=self.version, **changes)  # type: ignore[arg-type]
        old = self.load_sandbox(sandbox)
        self._touched.sandboxes[sandbox.key] = None
        if session := sandbox.session or (old and old.session):
            self._touched.replicas[session.replica] = None
        return sandbox

    def load_sandbox(self, sandbox: Sandbox) -> Sandbox | None:
        """Store a row as it is, and return the one that it replaces."""
        old = self.sandboxes.get(sandbox.key)
        self.sandboxes[sandbox.key] = sandbox
        self.index.update_sandbox(old, sandbox)
        if old is None:
            self.population[sandbox.key.workspace] += 1
        self._count_policy(old.revision.policy_digest if old else None, sandbox)
        return old

    def put_pool(self, name: str, pool: Pool) -> None:
        self.pools[name] = pool
        self.index.update_pool(name)

    def put_replica(self, replica: Replica) -> None:
        self.replicas[replica.id] = replica
        self.index.update_replica(replica)
        self._touched.replicas[replica.id] = None

    def end_replica(self, replica: Replica, standing: Standing) -> None:
        if replica.id not in self.ended:
            self._listed.append(replica.id)
        self.ended[replica.id] = standing
        self.orders.pop(replica.id, None)
        self.put_replica(replica._replace(ended=standing))

    def put_policy(self, digest: bytes, document: bytes) -> None:
        self.policies[digest] = document
        self._touched.policies[digest] = None

    def remember(self, command: CommandKey, outcome: Outcome) -> None:
        self.outcomes[command] = outcome
        heapq.heappush(self._expiries, (outcome.until_ms, command))

    def forget_the_past(self) -> None:
        while self._expiries and self._expiries[0][0] < self.time.read_ms:
            until_ms, command = heapq.heappop(self._expiries)
            outcome = self.outcomes.get(command)
            if outcome is not None and outcome.until_ms == until_ms:
                del self.outcomes[command]
        loads = self.index.loads
        while len(self._listed) > ENDED_REPLICAS_LISTED and not loads[self._listed[0]].sessions:
            replica = self._listed.popleft()
            del self.replicas[replica], loads[replica]
            self._touched.replicas[replica] = None

    def _count_policy(self, before: bytes | None, sandbox: Sandbox) -> None:
        after = sandbox.revision.policy_digest
        if before == after:
            return
        if after is not None:
            self._policy_users[after] += 1
        if before is not None:
            self._policy_users[before] -= 1
            if not self._policy_users[before]:
                del self._policy_users[before], self.policies[before]
                self._touched.policies[before] = None
