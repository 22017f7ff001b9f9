"""A thousand replicas in one process: real session tables that share one Kafka connection.

Each has its key, signs its reports and verifies its notices, so the worker's load is the real one.
Kafka's and Redis's are lighter, since nobody polls Redis and one reader stands for all.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from benchmarks.cell import CAPACITY, BenchCell
from benchmarks.servers import until
from coordinator import SigningKey
from coordinator.protocol.directives import Notice
from coordinator.protocol.frames import Purpose, signed_bytes
from coordinator.protocol.reports import Reports
from coordinator.sdk.replica.envelopes import next_envelope
from coordinator.sdk.replica.session_table import SessionTable
from coordinator.tasks import background
from coordinator.transport.connection import Connection, connect
from coordinator.transport.inbox import Inbox
from coordinator.transport.ports import Message, PoolTopic, Topic


class Fleet:
    def __init__(self, cell: BenchCell, connection: Connection, size: int) -> None:
        self._connection = connection
        self._sandboxes = cell.sandboxes
        self._trust = connection.trust()
        self._heartbeat_s = cell.config.timing.heartbeat_ms / 1000
        enrolment, about = cell.config.key("enrolment"), {"name": "fleet", "capacity": CAPACITY}
        keys = (SigningKey.generate() for _ in range(size))
        made = (SessionTable(self._trust, key, enrolment, "default", **about) for key in keys)
        self.tables = {table.id.encode(): table for table in made}
        self.inbox = Inbox(connection, PoolTopic(connection.cell, "default"), choice=0)
        self.lapsed: set[str] = set()
        self.least_lease_s = float("inf")
        """The least that any replica's lease has had left."""
        self._to_send: dict[SessionTable, None] = {}
        self._wake = asyncio.Event()

    def receive(self, recipient: bytes | None, data: bytes) -> None:
        table, now = self.tables[recipient or b""], self._connection.clock.now()
        self._note_lease(table, now)
        table.receive(self._trust.open(Notice, Purpose.NOTICE, data), now)
        self._settle(table)

    async def beat(self) -> None:
        """Send heartbeats evenly over the interval, as separate processes would."""
        clock = self._connection.clock
        due = clock.now()
        while True:
            for table in self.tables.values():
                due = max(due + self._heartbeat_s / len(self.tables), clock.now() - 1)
                if due > clock.now():
                    await clock.sleep(due - clock.now())
                self._note_lease(table, clock.now())
                table.send_heartbeat(clock.now())
                self._settle(table)
            await asyncio.sleep(0)

    async def send(self) -> None:
        connection = self._connection
        async with connection.bus.writer() as writer:
            while await self._wake.wait():
                self._wake.clear()
                senders, self._to_send, messages = self._to_send, {}, []
                for table in senders:
                    while chosen := next_envelope(table.outbox):
                        reports = tuple(map(table.outbox.pop, chosen))
                        body = Reports(ownership_partition=self.inbox.partition, reports=reports)
                        data = signed_bytes(table.key, Purpose.REPORTS, connection.cell, body)
                        messages.append(Message(Topic.REPORTS, connection.partition, data))
                await writer.send(messages)

    def _note_lease(self, table: SessionTable, now: float) -> None:
        if table.ready:
            self.least_lease_s = min(self.least_lease_s, table.lease.until - now)
            if table.lease.until <= now:
                self.lapsed.add(table.id)

    def _settle(self, table: SessionTable) -> None:
        """Do for each changed session what its handler would."""
        for handler_run in list(table.changed):
            name = handler_run.assignment.take.sandbox
            if handler_run.ended:
                self._sandboxes.detach(name)
            elif handler_run.assignment.begin is None:
                table.request_activation(handler_run, None)
            elif not handler_run.attached:
                table.acknowledge(handler_run, handler_run.assignment.revision.number)
                table.attach(handler_run)
                self._sandboxes.begin(name)
        table.changed.clear()
        if table.outbox:
            self._to_send[table] = None
            self._wake.set()


@asynccontextmanager
async def joined(cell: BenchCell, size: int) -> AsyncIterator[Fleet]:
    async with connect(cell.config) as connection:
        fleet = Fleet(cell, connection, size)
        async with background(fleet.inbox.follow(fleet.receive), fleet.beat(), fleet.send()):
            await until(lambda: all(table.ready for table in fleet.tables.values()))
            yield fleet
