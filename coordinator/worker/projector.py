"""Keep Redis equal to the accepted log, and repair it after any loss.

Each write names the one before it, and Redis refuses it if that is not the last one. So a flush, a
rollback, a lost write and another worker's write all show as a refusal. The repair is the same for
each: copy the state at a newly accepted batch, and write the rows above the version through which
Redis is complete. That batch also proves that this worker still leads, so a deposed one never
starts a repair.
"""

import asyncio
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Iterable
from itertools import chain, islice

from coordinator.engine.leader.leader import Leader
from coordinator.engine.leader.signer import Publication
from coordinator.engine.rules.rows import Sandbox
from coordinator.engine.rules.state import Tables
from coordinator.engine.rules.status import encode_status, replica_status
from coordinator.errors import Unavailable
from coordinator.protocol.codec import encode
from coordinator.protocol.values import SandboxKey, first_count
from coordinator.transport.linger import AdaptiveLinger
from coordinator.transport.ports import HORIZON, Checkpoint, InPool, Write, WriteResult, scope_of
from coordinator.worker.context import WorkerContext

ROWS_PER_WRITE = 1000
ROWS_SCANNED_PER_WRITE = 20_000
POLICIES_PER_WRITE = 16
WORKSPACES_CHECKED_PER_WRITE = 8
LINGER_PER_WRITE = 24
LONGEST_LINGER_S = 0.1
FIRST_PAUSE_S = 0.05
LONGEST_PAUSE_S = 10.0
MAX_BACKLOG = 4096
"""The most batches that wait to be written. Older ones are dropped, and a repair follows."""


class _Diverged(Exception):
    pass


class Projector:
    def __init__(
        self,
        context: WorkerContext,
        leader: Leader,
        state_copy: Callable[[], Awaitable[Publication]],
    ) -> None:
        self._context, self._leader, self._state_copy = context, leader, state_copy
        self._backlog: deque[Publication] = deque(maxlen=MAX_BACKLOG)
        self._wake = asyncio.Event()
        self._checkpoint = Checkpoint()
        self._name, self._writes = context.entropy(8).hex(), 0
        self._version = self._level = 0
        self._population: dict[str, int] = {}
        self._unchecked: list[str] = []
        self._written_since: set[object] | None = None
        self._collecting = False
        self.idle = asyncio.Event()
        self.failing = False

    @property
    def seq(self) -> int:
        return self._checkpoint.seq

    def publish(self, publication: Publication) -> None:
        if self._collecting:
            self._backlog.append(publication)
            self.idle.clear()
            self._wake.set()

    async def run(self) -> None:
        context, pause_s = self._context, 0.0
        while True:
            began = context.clock.now()
            try:
                await self._repair()
                await self._keep_up()
            except _Diverged as why:
                context.log.warning(
                    "Redis is %s; repairing it",
                    why,
                    extra={"event": "redis_repair"},
                )
                # Each repair costs a batch and a state copy, so repeated ones back off.
                lasted = context.clock.now() - began > LONGEST_PAUSE_S
                pause_s = 0 if lasted else min(2 * pause_s + FIRST_PAUSE_S, LONGEST_PAUSE_S)
                await context.clock.sleep(pause_s)
            except Unavailable as error:
                if not self.failing:
                    context.log.warning("%s; lookups fail until it is back", error)
                self.failing, self._collecting = True, False
                self._backlog.clear()
                self.idle.set()
                await context.clock.sleep(context.heartbeat_s / 2)

    async def _keep_up(self) -> None:
        clock = self._context.clock
        linger = AdaptiveLinger(clock, LINGER_PER_WRITE, LONGEST_LINGER_S)
        while True:
            with linger:
                write = self._from_backlog()
                caught_up = not self._backlog
                await self._write(write)
            if self.failing:
                self._context.log.info("Redis answers again, and is up to date")
            self.failing = False
            if not self._backlog:
                self._wake.clear()
                self.idle.set()
                # An idle cell writes too, since only a write finds that Redis has lost something.
                await clock.sleep_until_set(self._wake, self._context.heartbeat_s / 2)
            if caught_up:  # a busy cell changes a row often, and only the last change is written
                await linger.wait()

    async def _repair(self) -> None:
        found = await self._context.projection.checkpoint()
        head = self._leader.check_head(found.head)
        self._collecting = True
        first = await self._state_copy()
        tables = first.state_copy
        if tables is None:
            raise RuntimeError("a repair needs a copy of the state")
        signed = head is not None and head.seq == found.seq
        # A copy of the state cannot say which rows a compaction removed, so Redis must have it.
        lowest = max(first_count(tables.incarnation), tables.tombstones.compacted_at)
        plausible = lowest <= (found.complete_through or 0) <= tables.version
        complete_through = found.complete_through if signed and plausible else None
        while self._backlog and self._backlog[0].tip.seq < first.tip.seq:
            self._backlog.popleft()  # their rows are in the state copy
        self._checkpoint = Checkpoint(
            stamp=found.stamp, seq=first.tip.seq - 1, complete_through=complete_through or 0
        )
        written: set[object] = set()
        self._written_since, self._population, self._level = written, {}, first.level
        clear = list(tables.workspaces) if complete_through is None else None
        await self._write(self._from_backlog(Write(restart=list(tables.pools), clear=clear)))
        population = await self._write_copy(tables, complete_through or 0, written)
        self._population = {**dict.fromkeys(tables.workspaces, 0), **population, **self._population}
        self._written_since = None

    async def _write_copy(self, tables: Tables, version: int, newer: set[object]) -> Counter[str]:
        """Write the state copy's rows above `version`, and return each workspace's row count.

        Later batches are written in between. Their rows are added to `newer`, and skipped here.
        """
        population: Counter[str] = Counter()
        sessions: Counter[str] = Counter()
        used: dict[InPool[bytes], None] = {}
        sandboxes = iter(tables.sandboxes.values())
        while (sandbox := next(sandboxes, None)) is not None:
            rows: list[Sandbox] = []
            for row in chain([sandbox], islice(sandboxes, ROWS_SCANNED_PER_WRITE)):
                population[row.key.workspace] += 1
                if row.session is not None:
                    sessions[row.session.replica] += 1
                if digest := row.revision.policy_digest:
                    used[scope_of(row.admitted.pool, tables.level), digest] = None
                if row.version > version and row.key not in newer:
                    rows.append(row)
                    if len(rows) == ROWS_PER_WRITE:
                        break
            await self._write(self._from_backlog(Write(sandboxes=_encoded(rows))))
        policies = iter(used)
        while some := list(islice(policies, POLICIES_PER_WRITE)):
            part = Write(policies={at: tables.policies[at[1]] for at in some if at not in newer})
            await self._write(self._from_backlog(part))
        horizons = tables.tombstones.horizons
        population.update(horizons.keys())
        markers = _horizon_rows({w: v for w, v in horizons.items() if (w, HORIZON) not in newer})
        replicas: dict[str, bytes | None] = {
            replica.id: encode(replica_status(replica, sessions[replica.id]))
            for replica in tables.replicas.values()
            if replica.id not in newer
        }
        await self._write(self._from_backlog(Write(sandboxes=markers, replicas=replicas)))
        return population

    def _from_backlog(self, write: Write | None = None) -> Write:
        """Add the oldest batches to `write`. Of several changes to a row, the last one is sent."""
        write, checkpoint = write or Write(), self._checkpoint
        rows: dict[SandboxKey, Sandbox | None] = {}
        horizons: dict[str, int] = {}
        while self._backlog and len(rows) < ROWS_PER_WRITE:
            batch = self._backlog.popleft()
            if batch.tip.seq != checkpoint.seq + 1:
                raise _Diverged("too far behind")
            if batch.level != self._level:
                raise _Diverged(f"laid out for an earlier format level than {batch.level}")
            changes, self._version = batch.changes, batch.changes.version
            checkpoint = checkpoint._replace(
                seq=batch.tip.seq, head=batch.head, wall_ms=batch.wall_ms, read=changes.read
            )
            rows.update(changes.sandboxes)
            horizons.update(changes.horizons)
            for workspace, count in changes.population.items():
                write.population[workspace] = count + (workspace in changes.horizons)
            write.policies.update(changes.policies)
            for replica, status in changes.replicas.items():
                write.replicas[replica] = None if status is None else encode(status)
            for notice in batch.notices:
                to = notice.pool, notice.replica
                if notice.replaces_lease:
                    write.leases[to] = notice.data
                if notice.last_directive is not None:
                    write.directives.append((to, notice.last_directive, notice.data))
                if notice.applied:
                    write.applied[to] = notice.applied
            if self._written_since is not None:
                self._written_since.update(rows, changes.policies, changes.replicas)
                self._written_since.update((workspace, HORIZON) for workspace in horizons)
        write.sandboxes += _encoded(filter(None, rows.values())) + _horizon_rows(horizons)
        write.compacted = [key for key, row in rows.items() if row is None]
        self._population.update(write.population)
        if self._written_since is None:
            checkpoint = checkpoint._replace(complete_through=self._version, ready=True)
            self._unchecked = self._unchecked or list(self._population)
            for _ in range(min(WORKSPACES_CHECKED_PER_WRITE, len(self._unchecked))):
                workspace = self._unchecked.pop()
                write.population[workspace] = self._population[workspace]
        else:
            write.population = {}
        self._writes += 1
        write.after = checkpoint.stamp
        write.checkpoint = checkpoint._replace(stamp=f"{self._name}.{self._writes}")
        return write

    async def _write(self, write: Write) -> None:
        result = await self._context.projection.write(write)
        if result is not WriteResult.DONE:
            raise _Diverged(_WHY_REFUSED[result])
        self._checkpoint = write.checkpoint


_WHY_REFUSED = {
    WriteResult.STALE: "ahead of this worker",
    WriteResult.DIVERGED: "not as this worker left it (flushed, rolled back or written by another)",
    WriteResult.DAMAGED: "missing rows (is its maxmemory-policy noeviction?)",
}


def _encoded(rows: Iterable[Sandbox]) -> list[tuple[str, str, int, bytes]]:
    return [(*row.key, row.version, encode_status(row)) for row in rows]


def _horizon_rows(horizons: dict[str, int]) -> list[tuple[str, str, int, bytes]]:
    return [(workspace, HORIZON, version, b"") for workspace, version in horizons.items()]
