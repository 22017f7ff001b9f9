"""A thousand replicas in one process: the SDK's own ledgers, sharing one connection to Kafka.

Each has its key, signs its reports and verifies its notices, so the worker's load is the real one.
Kafka's and Redis's are lighter, since nobody polls Redis and one reader stands for all.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from benchmarks.ours import CAPACITY, Ours
from benchmarks.servers import until
from coordinator import SigningKey
from coordinator.crypto.frames import Purpose, seal
from coordinator.model.directives import Notice
from coordinator.model.reports import Reports
from coordinator.replica.envelopes import next_envelope
from coordinator.replica.ledger import Ledger
from coordinator.tasks import background
from coordinator.transport.connection import Connection, connect
from coordinator.transport.inbox import Inbox
from coordinator.transport.ports import Message, Topic


class Fleet:
    def __init__(self, cell: Ours, via: Connection, size: int) -> None:
        self._via, self._sandboxes, self._trust = via, cell.sandboxes, via.trust()
        self._heartbeat_s = cell.config.timing.heartbeat_ms / 1000
        enrolment, about = cell.config.key("enrolment"), {"name": "fleet", "capacity": CAPACITY}
        keys = (SigningKey.generate() for _ in range(size))
        made = (Ledger(self._trust, key, enrolment, "default", **about) for key in keys)
        self.ledgers = {ledger.id.encode(): ledger for ledger in made}
        self.inbox = Inbox(via, Topic.OWNERSHIP)
        self.lapsed: set[str] = set()
        self.least_lease_s = float("inf")
        """The least that any replica's lease has had left."""
        self._to_send: dict[Ledger, None] = {}
        self._wake = asyncio.Event()

    def receive(self, recipient: bytes | None, data: bytes) -> None:
        ledger, now = self.ledgers[recipient or b""], self._via.clock.now()
        self._note_lease(ledger, now)
        ledger.receive(self._trust.open(Notice, Purpose.NOTICE, data), now)
        self._settle(ledger)

    async def beat(self) -> None:
        """Spread evenly over the interval, as the heartbeats of separate processes would be."""
        clock = self._via.clock
        due = clock.now()
        while True:
            for ledger in self.ledgers.values():
                due = max(due + self._heartbeat_s / len(self.ledgers), clock.now() - 1)
                if due > clock.now():
                    await clock.sleep(due - clock.now())
                self._note_lease(ledger, clock.now())
                ledger.beat(clock.now())
                self._settle(ledger)
            await asyncio.sleep(0)

    async def send(self) -> None:
        via = self._via
        async with via.bus.writer() as writer:
            while await self._wake.wait():
                self._wake.clear()
                senders, self._to_send, messages = self._to_send, {}, []
                for ledger in senders:
                    while chosen := next_envelope(ledger.outbox):
                        reports = tuple(map(ledger.outbox.pop, chosen))
                        body = Reports(ownership_partition=self.inbox.partition, reports=reports)
                        data = seal(ledger.key, Purpose.REPORTS, via.cell, body)
                        messages.append(Message(Topic.REPORTS, via.partition, data))
                await writer.send(messages)

    def _note_lease(self, ledger: Ledger, now: float) -> None:
        if ledger.ready:
            self.least_lease_s = min(self.least_lease_s, ledger.lease.until - now)
            if ledger.lease.until <= now:
                self.lapsed.add(ledger.id)

    def _settle(self, ledger: Ledger) -> None:
        """Do for each tenure what a handler would."""
        for tenure in list(ledger.changed):
            name = tenure.assignment.take.sandbox
            if tenure.ended:
                self._sandboxes.detach(name)
            elif tenure.assignment.begin is None:
                ledger.request_activation(tenure, None)
            elif not tenure.attached:
                ledger.acknowledge(tenure, tenure.assignment.revision.number)
                ledger.attach(tenure)
                self._sandboxes.begin(name)
        ledger.changed.clear()
        if ledger.outbox:
            self._to_send[ledger] = None
            self._wake.set()


@asynccontextmanager
async def joined(cell: Ours, size: int) -> AsyncIterator[Fleet]:
    async with connect(cell.config) as via:
        fleet = Fleet(cell, via, size)
        await fleet.inbox.open()
        async with background(fleet.inbox.follow(fleet.receive), fleet.beat(), fleet.send()):
            await until(lambda: all(ledger.ready for ledger in fleet.ledgers.values()))
            yield fleet
