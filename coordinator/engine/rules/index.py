"""Indexes of the timers and of the replicas with room, so that no rule scans the sandboxes.

All of it is derived from the rows, and none of it is stored.
"""

from collections import defaultdict
from collections.abc import Iterable

from coordinator.engine.rules.priority_queues import DeadlineHeap, K, SortedIndex
from coordinator.engine.rules.queues import ANY_PROTOCOL, PlacementClass, Queues
from coordinator.engine.rules.rows import (
    Activity,
    Admission,
    Plan,
    Pool,
    Replica,
    Sandbox,
    Session,
    Workspace,
    bucket_of,
)
from coordinator.engine.rules.tallies import (
    Counts,
    PoolTally,
    ReplicaTally,
    WorkspaceTally,
    add_to,
    counts,
)
from coordinator.protocol.declaration import Placement
from coordinator.protocol.enums import Cause, Phase
from coordinator.protocol.events import NO_DEADLINE
from coordinator.protocol.values import SandboxKey

# Every event passes through here, and on Python 3.11 an enum lookup costs as much as a call.
_PENDING, _RESERVED, _RELEASING = Phase.PENDING, Phase.RESERVED, Phase.RELEASING
_STOPPED, _DELETED = Phase.STOPPED, Phase.DELETED
_DEDICATED, _PER_NODE = Placement.DEDICATED, Placement.NODE
_PLANNED_MOVES = (Cause.DRAINED, Cause.REBALANCED, Cause.MIGRATED)
_NO_REPLICA = (Cause.NO_REPLICAS, Cause.NO_LOCAL_REPLICA, Cause.NO_COMPATIBLE_REPLICA)
_SESSION_QUOTA = Cause.SESSION_QUOTA
_FINISHED = (Phase.STOPPED, Phase.DELETED)

Candidates = SortedIndex[str, tuple[float, float, int]]
"""The replicas that can take a session, by pressure, share of capacity, and last reservation."""


class Index:
    def __init__(
        self,
        replicas: dict[str, Replica],
        pools: dict[str, Pool],
        workspaces: dict[str, Workspace],
        held: dict[str, dict[SandboxKey, None]],
    ) -> None:
        self._held = held
        self._replicas, self._pools, self._workspaces = replicas, pools, workspaces
        self._placements: dict[str, Placement] = {}
        self._last_admission: Admission | None = None
        self._last_class = PlacementClass("", None, ANY_PROTOCOL)
        """Most sandboxes share an admission, and each change asks for its class several times."""
        self.loads: dict[str, ReplicaTally] = {}
        self.pools: defaultdict[str, PoolTally] = defaultdict(PoolTally)
        self.tenants: defaultdict[str, WorkspaceTally] = defaultdict(WorkspaceTally)
        self.queues = Queues()
        self.candidates: dict[PlacementClass, Candidates] = {}
        self.members: dict[PlacementClass, dict[str, None]] = {}
        """The live replicas that could serve each class, whether or not they have room."""
        self.moving: Counts[PlacementClass] = counts()
        """Sessions that a drain, rebalance or migration is releasing, and that will need a slot."""
        self.draining: dict[str, None] = {}
        self.rebalancing: dict[str, None] = {}
        self.spreading: dict[str, None] = {}
        """Pools in which a replica has ended after a drain, and that may since be uneven."""
        self.ending: dict[str, None] = {}
        """Ended workspaces that may have sandboxes left to stop or delete."""
        self.lease_ends: SortedIndex[str, int] = SortedIndex()
        self.last_renewals: SortedIndex[str, int] = SortedIndex()
        self.releases: DeadlineHeap[SandboxKey] = DeadlineHeap()
        """Sessions by the cell time at which their owner can no longer act; 0 means now."""
        self.deadlines: DeadlineHeap[SandboxKey] = DeadlineHeap()
        """Sessions by the connected time at which their owner must activate or acknowledge."""
        self.recovery_deadlines: DeadlineHeap[SandboxKey] = DeadlineHeap()
        """Recovering sandboxes that have a limit, by the connected time at which it ends."""
        self.plans: DeadlineHeap[SandboxKey] = DeadlineHeap()
        """Planned releases, by the connected time at which each is due; 0 if it is out of date."""
        self.idle_limits: DeadlineHeap[SandboxKey] = DeadlineHeap()
        """Idle sessions, by the Unix time at which the advice to suspend them changes."""

    def placement_class(
        self, pool: str, key: SandboxKey, node: str | None, protocol: int
    ) -> PlacementClass:
        placement = self._placements[pool]
        place = key if placement is _DEDICATED else node if placement is _PER_NODE else None
        return tuple.__new__(PlacementClass, (pool, place, protocol))

    def class_of(self, sandbox: Sandbox) -> PlacementClass:
        admission = sandbox.admitted
        if admission is not self._last_admission or self._last_class.place is not None:
            about = admission.pool, sandbox.key, admission.node, admission.protocol
            self._last_admission, self._last_class = admission, self.placement_class(*about)
        return self._last_class

    def update_pool(self, name: str) -> None:
        self._placements[name], self._last_admission = self._pools[name].terms.placement, None
        _include(self.rebalancing, name, self._pools[name].terms.rebalance_per_minute > 0)
        self.queues.mark_pool_dirty(name)

    def update_workspace(self, name: str, ended: bool) -> None:
        _include(self.ending, name, ended)
        if not ended:
            self._mark_workspace_dirty(name)

    def _mark_workspace_dirty(self, workspace: str) -> None:
        for placement_class in self.tenants[workspace].classes:
            self.queues.mark_dirty(placement_class)

    def update_replica(self, replica: Replica) -> Iterable[SandboxKey]:
        """Return the sandboxes whose plans this may have put out of date."""
        is_new = replica.id not in self.loads
        if is_new:
            self.loads[replica.id] = ReplicaTally(self._classes_of(replica), self._held[replica.id])
        live, pool = replica.ended is None, self.pools[replica.pool]
        if live != (replica.id in pool.replicas):
            self._set_membership(replica, live)
        if is_new or not live:
            self._note_turnover(replica)
        self.lease_ends.set(replica.id, replica.deadline_ms if live else None)
        renewing = live and not replica.silent
        self.last_renewals.set(replica.id, replica.renewed_at_ms if renewing else None)
        _include(self.draining, replica.id, live and replica.drain is not None)
        pool.capacity += (pool.largest.rank(replica.id) or 0) + replica.capacity * replica.available
        pool.largest.set(replica.id, -replica.capacity if replica.available else None)
        self._rank(replica)
        load = self.loads[replica.id]
        before, load.planned_for = load.planned_for, (replica.available, replica.drain)
        return () if before == load.planned_for else [*load.leaving, *load.arriving]

    def _note_turnover(self, replica: Replica) -> None:
        pool = self.pools[replica.pool]
        at_ms = replica.renewed_at_ms if replica.ended else replica.joined_at_ms
        pool.changed_at_ms = max(pool.changed_at_ms, at_ms)
        if replica.ended and replica.drain:
            pool.drained_at_ms = max(pool.drained_at_ms or 0, at_ms)
        if pool.drained_at_ms is not None:
            self.spreading[replica.pool] = None

    def update_sandbox(self, old: Sandbox | None, new: Sandbox) -> None:
        key, goal, session = new.key, new.goal, new.session
        tenant, arrival = self.tenants[key[0]], None
        sessions, before = tenant.sessions, old.session if old else None
        if old is None or old.goal is not goal or old.admission is not new.admission:
            self._count_goal(tenant, old, new)
        if old is not None:
            self._count_phase(tenant, old, -1)
            if before is None and old.goal is _PENDING:
                arrival = self.queues.remove(self.class_of(old), old)
        self._count_phase(tenant, new, 1)
        if session is None and goal is _PENDING:
            if new.attempts.retry_at_ms is not None:
                self.queues.retries.set(key, new.attempts.retry_at_ms)
            else:
                self.queues.add(self.class_of(new), new, arrival)
        if tenant.sessions != sessions:
            quota = self._workspaces[key[0]].terms.quota.sessions
            if quota is not None and (tenant.sessions >= quota) != (sessions >= quota):
                self._mark_workspace_dirty(key[0])
        if session is not before:
            self._count_owner(tenant, new, before, session)
            self.schedule(new)
        recover_by_ms = new.attempts.recover_by_ms
        if recover_by_ms != (old and old.attempts.recover_by_ms):
            self.recovery_deadlines.set(
                key, None if recover_by_ms == NO_DEADLINE else recover_by_ms
            )

    def add_at_rest(self, rows: list[Sandbox]) -> None:
        """Add new rows that have no session or timer, and have one workspace, pool and goal."""
        first = rows[0]
        tenant = self.tenants[first.key.workspace]
        self._count_phase(tenant, first, len(rows))
        if first.goal is not _DELETED:
            keys = tenant.stopped if first.goal is _STOPPED else tenant.unfinished
            for row in rows:
                keys[row.key] = None
            tenant.sandboxes += len(rows) if first.admission else 0

    def remove_deleted(self, sandbox: Sandbox) -> None:
        self._count_phase(self.tenants[sandbox.key.workspace], sandbox, -1)

    def schedule(self, sandbox: Sandbox) -> None:
        """Set a session's timers, which also depend on its owner's row."""
        release_ms = deadline_ms = plan_ms = advice_ms = None
        if session := sandbox.session:
            owner = self._replicas[session.replica]
            if session.phase is _RELEASING:
                confirmed = owner.applied >= session.drop_directive
                release_ms = 0 if confirmed else min(session.drop_deadline_ms, owner.deadline_ms)
            elif owner.ended:  # both times have passed, and a sandbox that is in use goes first
                release_ms = int(bool(session.activity and session.activity.idle_since_ms))
            else:
                deadline_ms = session.answer_by_ms
                if plan := session.plan:
                    plan_ms = plan.due_ms if self.is_current(plan, owner) else 0
                if session.activity:
                    advice_ms = self._advice_ms(sandbox, session.activity)
        self.releases.set(sandbox.key, release_ms)
        self.deadlines.set(sandbox.key, deadline_ms)
        if plan_ms is not None or self.plans.ranks:
            self.plans.set(sandbox.key, plan_ms)
        if advice_ms is not None or self.idle_limits.ranks:
            self.idle_limits.set(sandbox.key, advice_ms)

    def is_current(self, plan: Plan, owner: Replica) -> bool:
        """Say whether the owner's drain is the same, and any successor can still take a session."""
        successor = self._replicas.get(plan.successor or "")
        can_take = plan.successor is None or (successor is not None and successor.available)
        return can_take and owner.drain == plan.drain

    def idle_limit_s(self, sandbox: Sandbox) -> int | None:
        shared = self._workspaces[sandbox.key.workspace].terms.suspend_after_idle
        return (
            shared if sandbox.suspend_after_idle is None else sandbox.suspend_after_idle
        ) or None

    def _advice_ms(self, sandbox: Sandbox, activity: Activity) -> int | None:
        limit_s = self.idle_limit_s(sandbox)
        if activity.idle_since_ms is None or activity.advised_s == limit_s:
            return None
        return activity.idle_since_ms + 1000 * limit_s if limit_s and not activity.advised_s else 0

    def _count_goal(self, tenant: WorkspaceTally, old: Sandbox | None, new: Sandbox) -> None:
        key, goal = new.key, new.goal
        if goal in _FINISHED:
            tenant.unfinished.pop(key, None)
        else:
            tenant.unfinished[key] = None
        if goal is _STOPPED:
            tenant.stopped[key] = None
        elif old is not None and old.goal is _STOPPED:
            del tenant.stopped[key]
        for row, sign in ((old, -1), (new, 1)):
            if row is not None and row.admission is not None and row.goal is not _DELETED:
                tenant.sandboxes += sign
                if row.goal is _PENDING:
                    self.pools[row.admission.pool].running += sign
                    tenant.running[row.admission.pool, bucket_of(key[1])] += sign

    def _count_phase(self, tenant: WorkspaceTally, sandbox: Sandbox, sign: int) -> None:
        session, admission = sandbox.session, sandbox.admission
        phase = session.phase if session else sandbox.goal
        tenant.phases[phase] += sign
        if admission is None:
            return
        pool = self.pools[admission.pool]
        pool.phases[phase] += sign
        if phase is not _STOPPED and phase is not _DELETED:
            tenant.by_pool[admission.pool] += sign
        unserved = False
        if session:
            load = self.loads[session.replica]
            load.phases[phase] += sign
            if session.plan and phase is not _RELEASING:
                self._count_plan(sandbox.key, session.plan, load, pool, sign)
            elif phase is not _RELEASING:
                add_to(load.classes, self.class_of(sandbox), sign)
            elif sandbox.goal is _PENDING and sandbox.cause in _PLANNED_MOVES:
                add_to(self.moving, self.class_of(sandbox), sign)
                self.queues.mark_pool_dirty(admission.pool)
        elif phase is _PENDING:
            tenant.waiting[reason := sandbox.reason] += sign
            pool.over_quota += sign * (reason is _SESSION_QUOTA)
            pool.unserved += sign * (unserved := reason in _NO_REPLICA)
            add_to(tenant.classes, self.class_of(sandbox), sign)
        if sandbox.attempts.recover_by_ms is not None:
            pool.recovering += sign * (sandbox.has_priority and not unserved)
            tenant.sessions += sign
        elif session:
            tenant.sessions += sign

    def _count_plan(
        self, key: SandboxKey, plan: Plan, owner: ReplicaTally, pool: PoolTally, sign: int
    ) -> None:
        _include(owner.leaving, key, sign > 0)
        pool.planned += sign
        if not plan.requested:
            owner.preparing += sign
            pool.preparing += sign
        if plan.successor in self.loads:
            _include(self.loads[plan.successor].arriving, key, sign > 0)
            self._rank(self._replicas[plan.successor])

    def _count_owner(
        self,
        tenant: WorkspaceTally,
        sandbox: Sandbox,
        before: Session | None,
        after: Session | None,
    ) -> None:
        if before and after:
            if before.phase is _RESERVED:
                self._mark_replica_dirty(self._replicas[before.replica])
        elif session := before or after:
            owner = self._replicas[session.replica]
            tenant.by_domain[owner.domain] += 1 if after else -1
            if after:
                self.loads[owner.id].last_reserved = sandbox.version
            self._rank(owner)

    def _classes_of(self, replica: Replica) -> list[PlacementClass]:
        placement = self._pools[replica.pool].terms.placement
        places: list[str | SandboxKey | None] = [replica.serves]
        if placement is Placement.NODE:
            places.append(replica.node)
        return [
            PlacementClass(replica.pool, place, p) for place in places for p in {*replica.protocols}
        ]

    def _set_membership(self, replica: Replica, live: bool) -> None:
        pool, served = self.pools[replica.pool], self.loads[replica.id].serves
        _include(pool.replicas, replica.id, live)
        for placement_class in {*served, *(one._replace(protocol=ANY_PROTOCOL) for one in served)}:
            _include(self.members.setdefault(placement_class, {}), replica.id, live)
            if not self.members[placement_class]:
                del self.members[placement_class]
        # The reason why a sandbox waits may have changed. A dedicated replica affects only its own
        # sandbox, unless it is the pool's first or last.
        if replica.serves is None or len(pool.replicas) <= 1:
            self.queues.mark_pool_dirty(replica.pool)
        waiting = self.tenants[replica.serves.workspace].classes if replica.serves else ()
        for placement_class in waiting:
            if placement_class.place == replica.serves:
                self.queues.mark_dirty(placement_class)

    def _rank(self, replica: Replica) -> None:
        load = self.loads[replica.id]
        share = load.slots_taken / replica.capacity
        pressure = max(share, (replica.load or 0) / 100)
        rank = (pressure, share, load.last_reserved) if pressure < 1 and replica.available else None
        for placement_class in load.serves:
            ranked = self.candidates.get(placement_class)
            if ranked is None:
                ranked = self.candidates[placement_class] = SortedIndex()
            ranked.set(replica.id, rank)
            if not ranked:
                del self.candidates[placement_class]
        self._mark_replica_dirty(replica)

    def _mark_replica_dirty(self, replica: Replica) -> None:
        if not self.queues.classes:
            return
        if self._pools[replica.pool].terms.remote_fallback:
            self.queues.mark_pool_dirty(replica.pool)
        for placement_class in self.loads[replica.id].serves:
            self.queues.mark_dirty(placement_class)


def _include(members: dict[K, None], key: K, included: bool) -> None:
    if included:
        members[key] = None
    else:
        members.pop(key, None)
