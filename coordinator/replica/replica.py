"""A supervisor process's membership of its pool."""

import asyncio
import socket
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any, Self

from coordinator.config import Config, ConfigSource
from coordinator.crypto.frames import Purpose, seal
from coordinator.crypto.keys import SigningKey
from coordinator.errors import Dismissed, InvalidInput, Refused, Unavailable
from coordinator.model.directives import Notice
from coordinator.model.reports import Reports
from coordinator.model.values import digest_of
from coordinator.model.words import Reason, Standing
from coordinator.replica.envelopes import next_envelope
from coordinator.replica.handlers import Handler, Handlers, log
from coordinator.replica.ledger import Ledger, Tenure
from coordinator.replica.policies import Policies
from coordinator.replica.session import Session
from coordinator.replica.sigterm import on_sigterm
from coordinator.tasks import background
from coordinator.transport.connection import Connection, connect
from coordinator.transport.inbox import RETRY_S, Inbox
from coordinator.transport.ports import Message, Topic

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

    def __init__(self, via: Connection, enrolment_key: SigningKey, pool: str, **about: Any) -> None:
        """Use `connect`. `about` holds the fields of `Join`."""
        self.name: str = about["name"]
        self.pool, self._about = pool, about
        self._load: int | None = None
        self._was_leased = False
        self._via, self._enrolment_key = via, enrolment_key
        self._trust = via.trust()
        self._leaving = self._draining = False
        self._ledger = self._new_ledger()
        self._inbox = Inbox(via, Topic.OWNERSHIP)
        self._policies = Policies(via)
        self._handlers = Handlers(via.clock)
        self._seen: dict[bytes, None] = {}
        self._failure: Exception | None = None
        self._trouble: Unavailable | None = None
        self._to_send, self._retime = asyncio.Event(), asyncio.Event()
        self._joined, self._over = asyncio.Event(), asyncio.Event()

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
        timeout: float = JOIN_TIMEOUT_S,
    ) -> AsyncIterator[Self]:
        """Enter once the pool has accepted this replica. `name` defaults to the host's.

        `protocols` are the versions that it can speak to a runtime, and `domain` is its failure
        domain. A per-node pool needs its `node`, and a dedicated pool its one `sandbox`.
        """
        settings = Config.load(config)
        name = socket.gethostname() if name is None else name
        serves = {"workspace": workspace or settings.workspace, "sandbox": sandbox}
        async with connect(settings) as via:
            replica = cls(
                *(via, settings.key("enrolment"), pool),
                name=name,
                capacity=capacity,
                protocols=protocols,
                domain=domain,
                node=node,
                serves=None if sandbox is None else serves,
            )
            async with replica._membership(timeout), on_sigterm(replica._drain_and_leave):
                yield replica

    @property
    def id(self) -> str:
        return self._ledger.id

    @property
    def ready(self) -> bool:
        """Whether it holds a lease, and so can take new sessions."""
        return self._ledger.leased and self._via.clock.now() < self._ledger.lease.until

    @property
    def receipts(self) -> str | None:
        """Its pool's `receipts`, "required" or "waived", as its latest lease gave it."""
        return self._ledger.receipts

    def report_load(self, load: float | None) -> None:
        """Say how busy this process is, from 0 to 1. At 1 it is given no new sessions."""
        if load is not None and not load >= 0:
            raise InvalidInput("load: must be from 0 to 1")
        self._ledger.load = self._load = None if load is None else int(min(load, 1) * 100)

    async def drain(self, timeout: float | None = None) -> bool:
        """Take no new sessions, and have the others moved in batches as the pool has room.

        Call it before stopping, while `serve` runs. Returns whether all had moved in time. With no
        `timeout`, it waits for up to 20 s, but gives up once no session has moved for 5 s.
        """
        clock = self._via.clock
        longest_s, stall_s = (DRAIN_S, DRAIN_STALL_S) if timeout is None else (timeout, timeout)
        began = moved = clock.now()
        self._ledger.draining = self._draining = True
        self._ledger.beat(began)
        self._settle()
        while held := self._ledger.sessions:
            left_s = min(began + longest_s, moved + stall_s) - clock.now()
            if left_s <= 0 or await clock.wait(self._over, min(left_s, RETRY_S)):
                break
            if self._ledger.sessions < held:
                moved = clock.now()
        return not self._ledger.sessions

    async def serve(self, handler: Handler) -> None:
        """Run `handler` for each session, and cancel it when ownership ends.

        A handler that returns or raises gives its session back. This runs until it is cancelled,
        which leaves the pool, or raises `Dismissed`.
        """
        self._handlers.serve_with(handler)
        try:
            await self._over.wait()
        finally:
            self._leave()
        if self._failure is not None:
            raise self._failure

    @asynccontextmanager
    async def _membership(self, timeout: float) -> AsyncIterator[None]:
        clock = self._via.clock
        give_up = clock.now() + timeout
        await self._open_inbox(timeout)
        loops = self._inbox.follow(self._on_record), self._poll(), self._time(), self._send_all()
        async with background(*loops):
            try:
                if not await clock.wait(self._joined, give_up - clock.now()):
                    if refusal := self._ledger.refusal:
                        raise Refused(refusal.reason, refusal.detail)
                    nobody = f"no worker of cell {self._via.cell} answered within {timeout:g} s"
                    raise self._trouble or Unavailable("worker", nobody)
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
            await self._via.clock.wait(self._over, LEAVE_S)
        await self._handlers.finish()

    async def _open_inbox(self, timeout: float) -> None:
        with suppress(TimeoutError):
            async with self._via.clock.timeout(timeout):
                while True:
                    try:
                        return await self._inbox.open()
                    except Unavailable as error:
                        self._trouble = error
                    await self._via.clock.sleep(RETRY_S)
        raise self._trouble or Unavailable("kafka", f"Kafka did not answer within {timeout:g} s")

    def _new_ledger(self) -> Ledger:
        key = SigningKey.from_seed(self._via.entropy(32))
        ledger = Ledger(self._trust, key, self._enrolment_key, self.pool, **self._about)
        ledger.load, ledger.draining = self._load, self._draining
        return ledger

    def _leave(self) -> None:
        if not self._leaving:
            self._leaving = True
            self._ledger.leave(self._via.clock.now())
            self._settle()

    def _settle(self) -> None:
        """Carry out whatever the ledger has decided."""
        ledger = self._ledger
        changed, ledger.changed = ledger.changed, {}
        for tenure in changed:
            self._handlers.update(tenure, self._session)
        if ledger.outbox:
            self._to_send.set()
        if ledger.leased != self._was_leased and self._joined.is_set() and not self._leaving:
            log.warning("replica %s %s its lease", ledger.id, "holds" if ledger.leased else "lost")
        self._was_leased = ledger.leased
        if ledger.ready:
            self._joined.set()
        if ledger.ended and not self._over.is_set():
            self._end(ledger)

    def _end(self, ledger: Ledger) -> None:
        refusal = ledger.refusal
        if refusal is not None and refusal.reason != Reason.UNKNOWN_REPLICA:
            self._failure = Refused(refusal.reason, refusal.detail)
        elif ledger.ended in (Standing.EVICTED, Standing.DEAD):
            self._failure = Dismissed(f"an operator ended replica {ledger.id}: {ledger.ended}")
        elif not self._leaving:
            self._ledger = self._new_ledger()
            log.warning("replica %s has expired; joining as %s", ledger.id, self.id)
            self._ledger.beat(self._via.clock.now())
            self._to_send.set()
            return
        self._joined.set()
        self._over.set()

    def _session(self, tenure: Tenure) -> Session:
        return Session(self._ledger, tenure, self._policies, self._via.clock.now, self._settle)

    def _on_record(self, recipient: bytes | None, data: bytes) -> None:
        if recipient == self.id.encode():
            self._receive(data)

    def _receive(self, data: bytes) -> None:
        digest = digest_of(data)
        if digest in self._seen:  # most notices come by both routes
            return
        self._seen[digest] = None
        if len(self._seen) > NOTICES_REMEMBERED:
            del self._seen[next(iter(self._seen))]
        try:
            notice = self._trust.open(Notice, Purpose.NOTICE, data)
        except InvalidInput as error:
            why = f"a notice does not verify against root_key ({error})"
            self._trouble = Unavailable("worker", why)
            return
        if notice.policy is not None:
            self._policies.add(notice.policy)
        lease = self._ledger.lease
        before = lease.until, lease.grace_until
        self._ledger.receive(notice, self._via.clock.now())
        if not notice.directives or before != (lease.until, lease.grace_until):
            self._retime.set()
        self._settle()

    async def _poll(self) -> None:
        while not self._over.is_set():
            applied = self._ledger.applied
            with suppress(Unavailable):  # the ownership topic alone is enough
                for data in await self._via.lookups.notices(self.id, applied):
                    self._receive(data)
                if self._ledger.applied > applied:
                    continue
            await self._via.clock.sleep(self._ledger.heartbeat_s / POLLS_PER_HEARTBEAT)

    async def _time(self) -> None:
        """Send heartbeats, and stop the sessions at the moment when the lease runs out."""
        clock, last_beat = self._via.clock, float("-inf")
        while not self._over.is_set():
            ledger, now = self._ledger, clock.now()
            if now >= last_beat + ledger.heartbeat_s:
                ledger.beat(now)
                last_beat = now
            ledger.tick(now)
            self._settle()
            wake_at = last_beat + ledger.heartbeat_s
            for deadline in (ledger.lease.until, ledger.lease.grace_until):
                wake_at = min(wake_at, deadline) if now < deadline else wake_at
            self._retime.clear()
            await clock.doze(self._retime, wake_at - now)

    async def _send_all(self) -> None:
        via = self._via
        async with via.bus.writer() as writer:
            while True:
                ledger = self._ledger
                if not (reports := next_envelope(ledger.outbox)):
                    self._to_send.clear()
                    await self._to_send.wait()
                    continue
                partition = self._inbox.partition
                body = Reports(ownership_partition=partition, reports=tuple(reports.values()))
                data = seal(ledger.key, Purpose.REPORTS, via.cell, body)
                try:
                    await writer.send([Message(Topic.REPORTS, via.partition, data)])
                except Unavailable as error:
                    if self._trouble is None:
                        log.warning("%s; retrying", error)
                    self._trouble = error
                    await via.clock.sleep(RETRY_S)
                    continue
                if self._trouble is not None and self._trouble.service == "kafka":
                    self._trouble = None
                for subject, report in reports.items():
                    if ledger.outbox.get(subject) is report:
                        del ledger.outbox[subject]
