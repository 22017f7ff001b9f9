"""`Replica`: the I/O by which a supervisor process joins its pool and keeps its lease."""

import asyncio
import socket
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any, Self

from cachetools import FIFOCache

from coordinator.config import Config, ConfigSource
from coordinator.errors import Dismissed, InvalidInput, Refused, TooOld, Unavailable
from coordinator.protocol.directives import Notice
from coordinator.protocol.encryption import Cipher
from coordinator.protocol.enums import Reason, ReplicaState
from coordinator.protocol.frames import Purpose, signed_bytes
from coordinator.protocol.keys import SigningKey
from coordinator.protocol.levels import LATEST_LEVEL, Software
from coordinator.protocol.reports import Reports
from coordinator.protocol.values import digest_of
from coordinator.sdk.push_sender import PushSender
from coordinator.sdk.replica.assignments import HandlerRun
from coordinator.sdk.replica.envelopes import next_envelope
from coordinator.sdk.replica.handlers import Handler, HandlerTasks, log
from coordinator.sdk.replica.parent import has_parent, leave_death_notice
from coordinator.sdk.replica.policies import PolicyCache
from coordinator.sdk.replica.preparation import Preparations, Preparer
from coordinator.sdk.replica.session import Session
from coordinator.sdk.replica.session_table import SessionTable
from coordinator.sdk.replica.sigterm import on_sigterm
from coordinator.sdk.replica.terminations import Terminations, Terminator
from coordinator.sdk.replica.work import IMMINENT_S
from coordinator.tasks import background
from coordinator.transport.connection import Connection, connect
from coordinator.transport.inbox import RETRY_S, Inbox
from coordinator.transport.ports import Channel, Message, PoolTopic, Topic, scope_of

JOIN_TIMEOUT_S = 20.0
LEAVE_S = 3.0
DRAIN_S = 20.0
"""With the time to leave, it fits in the 30 s that Kubernetes allows a pod by default."""
DRAIN_STALL_S = 5.0
NOTICES_REMEMBERED = 1024
POLLS_PER_HEARTBEAT = 4


class Replica:
    """Joins a pool, keeps its lease, and runs a handler for each session that it is given.

    Leaving the `connect` block stops every session and hands them over at once. If the cell expires
    this replica, it joins again under a new key and id. Unless the program handles SIGTERM itself,
    that signal drains the replica before it ends the process.
    """

    def __init__(
        self, connection: Connection, enrolment_key: SigningKey, pool: str, **about: Any
    ) -> None:
        """Use `Replica.connect` instead. `about` holds the fields of `Join`."""
        self.name: str = about["name"]
        self.pool, self._join_fields = pool, about
        self._load: int | None = None
        self._was_leased = False
        self._connection, self._enrolment_key = connection, enrolment_key
        self._trust = connection.trust()
        self._leaving = self._draining = self._reports_activity = False
        self._table = self._new_table()
        self._inbox = Inbox(connection, Topic.OWNERSHIP)
        self._pool_inbox: Inbox | None = None
        self._policies = PolicyCache(connection, self._redis_scope)
        self._handlers = HandlerTasks(connection.clock)
        self._preparations = Preparations(connection.clock, self._policies, self._apply_changes)
        self._terminations = Terminations(connection.clock)
        self._seen: FIFOCache[bytes, None] = FIFOCache(NOTICES_REMEMBERED)
        self._failure: Exception | None = None
        self._last_error: Unavailable | None = None
        self._to_send, self._timers_changed = asyncio.Event(), asyncio.Event()
        self._pusher, self._to_push = PushSender(connection), asyncio.Event()
        self._joined, self._stopped = asyncio.Event(), asyncio.Event()

    @classmethod
    @asynccontextmanager
    async def connect(
        cls,
        config: ConfigSource = None,
        *,
        pool: str = "default",
        capacity: int = 1000,
        name: str | None = None,
        protocols: Sequence[int] = (1,),
        domain: str | None = None,
        node: str | None = None,
        sandbox: str | None = None,
        workspace: str | None = None,
        address: str | None = None,
        timeout: float = JOIN_TIMEOUT_S,
    ) -> AsyncIterator[Self]:
        """Enter once the pool has accepted this replica. `name` defaults to the host's.

        `protocols` are the versions that it can speak to a runtime, and `domain` is its failure
        domain. A per-node pool needs its `node`, and a dedicated pool its one `sandbox`. Routers
        see `address`, a HOST:PORT, in the statuses of its sandboxes.
        """
        settings = Config.load(config)
        name = socket.gethostname() if name is None else name
        serves = {"workspace": workspace or settings.workspace, "sandbox": sandbox}
        async with connect(settings) as connection:
            replica = cls(
                *(connection, settings.key("enrolment"), pool),
                name=name,
                capacity=capacity,
                protocols=protocols,
                domain=domain,
                node=node,
                address=address,
                serves=None if sandbox is None else serves,
            )
            async with replica._membership(timeout), on_sigterm(replica._drain_and_leave):
                yield replica

    @property
    def id(self) -> str:
        return self._table.id

    @property
    def ready(self) -> bool:
        """Whether it holds a lease, and so can take new sessions."""
        return self._table.leased and self._connection.clock.now() < self._table.lease.until

    @property
    def receipts(self) -> str | None:
        """Its pool's `receipts`, "required" or "waived", as its latest lease gave it."""
        return self._table.receipts

    def report_load(self, load: float | None) -> None:
        """Say how busy this process is, from 0 to 1. At 1 it is given no new sessions."""
        if load is not None and not load >= 0:
            raise InvalidInput("load: must be from 0 to 1")
        self._table.load = self._load = None if load is None else int(min(load, 1) * 100)

    async def drain(self, timeout: float | None = None) -> bool:
        """Take no new sessions, and move each of the others when it has no work in flight.

        Call it before stopping, while `serve` runs. Returns whether all had moved in time. With no
        `timeout` it waits for up to 20 s. If the pool has had no room for 5 s, it then waits only
        for the work in flight.
        """
        clock = self._connection.clock
        longest_s, stall_s = (DRAIN_S, DRAIN_STALL_S) if timeout is None else (timeout, timeout)
        now = moved = clock.now()
        give_up, held = now + longest_s, self._table.sessions
        self._table.draining = self._draining = True
        self._table.work.stop_within(longest_s, now)
        self._table.send_heartbeat(now)
        self._apply_changes()
        self._timers_changed.set()
        while (table := self._table).sessions and (now := clock.now()) < give_up:
            if table.sessions < held or table.work.any_requested:
                moved, held = now, table.sessions
            elif now >= moved + stall_s:
                if not table.work.any_in_flight:
                    break
                give_up = min(give_up, now + IMMINENT_S)
                table.work.stop_within(0, now)
                self._timers_changed.set()
            if await clock.wait(self._stopped, min(give_up - now, RETRY_S)):
                break
        return not self._table.sessions

    async def serve(
        self,
        handler: Handler,
        *,
        prepare: Preparer | None = None,
        terminate: Terminator | None = None,
        reports_activity: bool = False,
    ) -> None:
        """Run `handler` for each session, and cancel it when ownership ends.

        A handler that returns or raises gives its session back. This runs until it is cancelled,
        which leaves the pool, or raises `Dismissed` or `TooOld`. `prepare` is awaited before a
        planned move to this replica, and `terminate` when it is to tell a runtime that its
        generation has stopped. With `reports_activity`, a session is idle outside its `busy`
        blocks.
        """
        self._handlers.serve_with(handler)
        self._preparations.preparer, self._terminations.terminator = prepare, terminate
        self._table.reports_activity = self._reports_activity = reports_activity
        try:
            await self._stopped.wait()
        finally:
            self._leave()
        if self._failure is not None:
            raise self._failure

    @asynccontextmanager
    async def _membership(self, timeout: float) -> AsyncIterator[None]:
        clock = self._connection.clock
        give_up = clock.now() + timeout
        await self._open_inbox(timeout)
        # From level 2 the shared topic carries only what the cell cannot address to a pool.
        topic = PoolTopic(self._connection.cell, self.pool)
        pool_inbox = self._pool_inbox = Inbox(self._connection, topic, self._inbox.partition)
        with suppress(Unavailable):  # the leader creates it for the pool's first replica
            await pool_inbox.open()
        loops = (
            self._inbox.follow(self._on_record),
            pool_inbox.follow(self._on_record),
            self._pusher.link.run(lambda: Channel(replica=(self.pool, self.id)), self._on_push),
            self._poll(),
            self._run_timers(),
            self._send_all(),
            self._push_all(),
            self._preparations.run(),
            self._terminations.run(),
        )
        async with background(*loops):
            try:
                if not await clock.wait(self._joined, give_up - clock.now()):
                    if refusal := self._table.refusal:
                        raise Refused(refusal.reason, refusal.detail)
                    nobody = (
                        f"no worker of cell {self._connection.cell} answered within {timeout:g} s"
                    )
                    if pool_inbox.error is not None:
                        nobody += f", and the pool's topic cannot be read: {pool_inbox.error}"
                    raise self._last_error or Unavailable("worker", nobody)
                if self._failure is not None:
                    raise self._failure
                yield
            finally:
                await self._leave_and_wait()

    async def _drain_and_leave(self) -> None:
        await self.drain()
        await self._leave_and_wait()

    async def _leave_and_wait(self) -> None:
        self._leave()
        if self._joined.is_set():
            await self._connection.clock.wait(self._stopped, LEAVE_S)
        await self._handlers.finish()

    async def _open_inbox(self, timeout: float) -> None:
        with suppress(TimeoutError):
            async with self._connection.clock.timeout(timeout):
                while True:
                    try:
                        return await self._inbox.open()
                    except Unavailable as error:
                        self._last_error = error
                    await self._connection.clock.sleep(RETRY_S)
        raise self._last_error or Unavailable("kafka", f"Kafka did not answer within {timeout:g} s")

    def _new_table(self) -> SessionTable:
        key = SigningKey.from_seed(self._connection.entropy(32))
        table = SessionTable(self._trust, key, self._enrolment_key, self.pool, **self._join_fields)
        table.load, table.draining, self._cipher = self._load, self._draining, Cipher(key)
        table.reports_activity = self._reports_activity
        return table

    def _leave(self) -> None:
        if not self._leaving:
            self._leaving = True
            self._table.leave(self._connection.clock.now())
            self._apply_changes()

    def _apply_changes(self) -> None:
        """Start or cancel handlers and send reports, as the session table has decided."""
        table = self._table
        changed = list(table.changed)
        table.changed.clear()
        for run in changed:
            self._handlers.update(run, self._session)
        while table.to_prepare:
            self._preparations.add(table, table.to_prepare.pop(0))
        while table.to_terminate:
            self._terminations.add(table.to_terminate.pop(), table.key)
        if table.outbox:
            self._to_send.set()
        if table.push_outbox.waiting:
            self._to_push.set()
        if table.leased != self._was_leased and self._joined.is_set() and not self._leaving:
            log.warning("replica %s %s its lease", table.id, "holds" if table.leased else "lost")
        if table.leased and not self._was_leased and has_parent():
            leave_death_notice(self, table.death_notice())
        self._was_leased = table.leased
        if table.ready:
            self._joined.set()
        if table.ended and not self._stopped.is_set():
            self._end(table)

    def _end(self, table: SessionTable) -> None:
        refusal = table.refusal
        leave_death_notice(self, None)
        if refusal is not None and refusal.reason != Reason.UNKNOWN_REPLICA:
            self._failure = Refused(refusal.reason, refusal.detail)
        elif table.ended in (ReplicaState.EVICTED, ReplicaState.DEAD):
            self._failure = Dismissed(f"an operator ended replica {table.id}: {table.ended}")
        elif not self._leaving:
            self._table = self._new_table()
            self._pusher.link.drop()  # its channel is named after its id
            log.warning(
                "replica %s has expired; joining as %s",
                table.id,
                self.id,
                extra={"event": "replica_rejoining"},
            )
            self._table.send_heartbeat(self._connection.clock.now())
            self._to_send.set()
            return
        self._joined.set()
        self._stopped.set()

    def _session(self, run: HandlerRun) -> Session:
        return Session(
            self._table, run, self._policies, self._connection.clock.now, self._apply_changes
        )

    def _on_record(self, recipient: bytes | None, data: bytes) -> None:
        if recipient == self.id.encode():
            self._receive(data)

    def _on_push(self, data: bytes) -> None:
        self._receive(data, pushed=True)

    def _receive(self, data: bytes, pushed: bool = False) -> None:
        digest = digest_of(data)
        if digest in self._seen:  # most notices come through both Kafka and Redis
            return
        self._seen[digest] = None
        try:
            notice = self._trust.open(Notice, Purpose.NOTICE, data, self._cipher)
        except TooOld as error:
            self._failure = error
            self._leave()
            self._joined.set()
            self._stopped.set()
            return
        except InvalidInput as error:
            why = f"a notice does not verify against root_key ({error})"
            if pushed:
                self._pusher.link.drop()
            else:
                self._last_error = Unavailable("worker", why)
            return
        if notice.directives:  # they are answered by the route that brought them first
            self._pusher.ticket = notice.ticket
            self._table.push_outbox.enabled = pushed and self._pusher.is_usable
        if notice.policy is not None:
            self._policies.add(notice.policy)
        lease, work = self._table.lease, self._table.work
        before = lease.until, lease.grace_until, work.next_change_at
        self._table.receive(notice, self._connection.clock.now())
        if not notice.directives or before != (lease.until, lease.grace_until, work.next_change_at):
            self._timers_changed.set()
        self._apply_changes()

    def _redis_scope(self) -> str | None:
        return scope_of(self.pool, self._trust.level or LATEST_LEVEL)

    async def _poll(self) -> None:
        projection = self._connection.projection
        while not self._stopped.is_set():
            applied = self._table.applied
            # At level 1 both places are read, as the level may rise at any moment.
            for scope in dict.fromkeys([self._redis_scope(), self.pool]):
                with suppress(Unavailable):  # the ownership topic alone is enough
                    for data in await projection.notices((scope, self.id), applied):
                        self._receive(data)
            if self._table.applied > applied:
                continue
            await self._connection.clock.sleep(self._table.heartbeat_s / POLLS_PER_HEARTBEAT)

    async def _run_timers(self) -> None:
        """Send heartbeats, and stop the sessions at the moment when the lease runs out."""
        clock, last_beat = self._connection.clock, float("-inf")
        while not self._stopped.is_set():
            table, now = self._table, clock.now()
            if now >= last_beat + table.heartbeat_s:
                table.send_heartbeat(now)
                last_beat = now
            table.tick(now)
            self._apply_changes()
            wake_at = min(last_beat + table.heartbeat_s, table.work.next_change_at)
            for deadline in (table.lease.until, table.lease.grace_until):
                wake_at = min(wake_at, deadline) if now < deadline else wake_at
            self._timers_changed.clear()
            await clock.sleep_until_set(self._timers_changed, wake_at - now)

    async def _push_all(self) -> None:
        clock = self._connection.clock
        while True:
            table, outbox, now = self._table, self._table.push_outbox, clock.now()
            while reports := outbox.take(now):
                body = Reports(ownership_partition=self._inbox.partition, reports=reports)
                self._pusher.send(table.key, body)
            self._to_push.clear()
            if (due_at := outbox.due_at(now)) is None:
                await self._to_push.wait()
            elif now < due_at:
                await clock.sleep_until_set(self._to_push, due_at - now)
            else:
                self._pusher.missed()
                table.outbox.update(outbox.give_up())
                self._apply_changes()

    async def _send_all(self) -> None:
        connection = self._connection
        async with connection.bus.writer() as writer:
            while True:
                table = self._table
                if not (reports := next_envelope(table.outbox)):
                    self._to_send.clear()
                    await self._to_send.wait()
                    continue
                partition = self._inbox.partition
                body = Reports(ownership_partition=partition, reports=tuple(reports.values()))
                data = signed_bytes(table.key, Purpose.REPORTS, connection.cell, body)
                moved = self._pool_inbox is not None and self._pool_inbox.is_open
                software = Software(reads_pool_topic=moved).encode()
                try:
                    await writer.send(
                        [Message(Topic.REPORTS, connection.partition, data, software)]
                    )
                except Unavailable as error:
                    if self._last_error is None:
                        log.warning("%s; retrying", error)
                    self._last_error = error
                    await connection.clock.sleep(RETRY_S)
                    continue
                if self._last_error is not None and self._last_error.service == "kafka":
                    self._last_error = None
                for subject, report in reports.items():
                    if table.outbox.get(subject) is report:
                        del table.outbox[subject]
