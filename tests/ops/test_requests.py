"""Decision records, from a session to their readers, on a cell in memory."""

import asyncio
import json
import sys
import uuid
from contextlib import asynccontextmanager
from dataclasses import replace

import pytest

from coordinator import SigningKey
from coordinator.ops.requests import writer as writers
from coordinator.ops.requests.batches import BatchVerifier
from coordinator.ops.requests.reader import Cursor, RequestReader, Selection
from coordinator.ops.requests.rows import RequestRow
from coordinator.ops.requests.writer import RequestWriter
from coordinator.protocol import request_records
from coordinator.protocol.frames import Purpose, signed_bytes
from coordinator.protocol.request_records import RequestBatch, compressed, message_key
from coordinator.protocol.values import SandboxKey
from coordinator.testing import MemoryCell
from coordinator.testing.servers import MemoryTransport
from coordinator.transport.ports import Message, Record, Topic
from tests.contract.test_golden import GOLDEN
from tests.real.conftest import until
from tests.story import KEYS

BOX = SandboxKey("default", "box")


def line(path, action="Allowed", **more):
    uid = str(uuid.uuid4())
    event = {"time": 5, "action": action, "metadata": {"uid": uid, "correlation_uid": uid}}
    event |= {"http_request": {"url": {"path": path}}, "unmapped": {}, **more}
    return json.dumps(event).encode() + b"\n"


class Fixture:
    def __init__(self, cell, sessions):
        self.cell, self._sessions, self.connection = (
            cell,
            sessions,
            cell._connect(MemoryTransport(cell._servers)),
        )
        self.reader = RequestReader(self.connection)

    async def session(self, name="box"):
        """Return the sandbox's next session."""
        if await self.cell.authority.lookup(name) is None:
            await self.cell.authority.admit(name, runtime_key=SigningKey.generate().public)
        else:
            await self.cell.authority.suspend(name)
            await self.cell.advance(1)
            await self.cell.authority.resume(name)
        await self.cell.settle()
        return self._sessions.get_nowait()

    async def send(self, session, number, *lines, last=False, key=None, name="box"):
        batch = RequestBatch(
            grant=session.grant, run=0, number=number, last=last, records=compressed(lines)
        )
        value = signed_bytes(key or session.key, Purpose.REQUESTS, "default", batch, 2)
        await self.connection.bus.send(
            [Message(Topic.REQUESTS, 0, value, message_key("default", "default", name))]
        )

    async def listed(self, below=None, denied=False, limit=10_000):
        pages, cursor = [], Cursor(sys.maxsize, below)
        while cursor:
            page = await self.reader.newest(BOX, Selection(denied), limit, cursor)
            pages, cursor = page.rows + pages, page.next
        return [row.path or (row.action, row.epoch) for row in pages]


@asynccontextmanager
async def started():
    sessions = asyncio.Queue()

    async def hold(session):
        sessions.put_nowait(session)
        await asyncio.Future()

    async with MemoryCell(receipts=True) as cell:
        await cell.add_replica("a", hold)
        yield Fixture(cell, sessions)


async def test_every_record_arrives_in_order_and_a_session_that_ends_leaves_no_gap():
    async with started() as it:
        session, writer, paths = (
            await it.session(),
            RequestWriter(it.connection),
            [f"/{n}" for n in range(700)],
        )
        async with writer.running():
            with writer.recording(session):
                for path in paths:
                    writer.add(
                        session,
                        line(path, "Denied" if path == "/3" else "Allowed", message="x" * 2000),
                    )
        assert await it.listed(below=2) == await it.listed(below=2, limit=1) == paths
        assert await it.listed(below=2, denied=True) == ["/3"]
        assert [each.row.path async for each in it.reader.every((), Selection())] == paths
        assert [each async for each in it.reader.every(("defaul",), Selection())] == []


async def test_while_kafka_refuses_records_only_the_tenant_with_too_many_waits(monkeypatch, caplog):
    monkeypatch.setattr(writers, "MAX_WORKSPACE_BYTES", 1000)
    async with started() as it:
        session, writer = await it.session(), RequestWriter(it.connection)
        async with writer.running():
            it.connection.bus.unwritable.add(Topic.REQUESTS)
            writer.add(session, line("/kept", message=uuid.uuid4().hex * 40))
            waiting = asyncio.create_task(writer.wait_for_room("default"))
            await until(lambda: "waiting to be sent" in caplog.text)
            await writer.wait_for_room("another")
            assert not waiting.done()
            it.connection.bus.heal()
            await waiting
            assert await it.listed() == ["/kept"]

            monkeypatch.setattr(writers, "FLUSH_S", 0.01)
            it.connection.bus.unwritable.add(Topic.REQUESTS)
            writer.add(session, line("/lost"))
        assert "1 decision records did not reach Kafka" in caplog.text


@pytest.mark.parametrize("limit", [1, 100])
async def test_each_way_to_lose_records_is_shown(limit):
    async with started() as it:
        _, second, _, fourth, fifth = [await it.session() for _ in range(5)]
        await it.send(second, 0, line("/killed-after-this"))
        await it.send(fourth, 0)
        await it.send(fifth, 0)
        await it.send(fourth, 1, last=True)  # a successor may be quicker than the last batch
        await it.send(fifth, 2, line("/after-a-hole"))
        found = await it.listed(below=5, limit=limit)
        assert {each[1] for each in found if each[0] == "missing"} >= {1, 2, 3}
        assert ("missing", 4) not in found
        assert ("missing", 5) in await it.listed(below=5)


@pytest.mark.parametrize(("earlier", "gaps"), [("killed", [1]), ("silent", [1]), ("finished", [])])
async def test_a_gap_is_shown_in_a_period_that_has_nothing_else_of_its_epoch(earlier, gaps):
    async with started() as it:
        first = await it.session()
        if earlier != "silent":
            await it.send(first, 0, line("/long-ago"), last=earlier == "finished")
        await it.send(await it.session("other"), 0, name="other")
        await it.cell.advance(120)
        since = Selection(since_ms=it.connection.clock.wall_ms())
        await it.send(await it.session(), 0)
        page = await it.reader.newest(BOX, since, 10, Cursor(sys.maxsize, 2))
        assert [(row.action, row.epoch) for row in page.rows] == [("missing", n) for n in gaps]
        assert [each.row async for each in it.reader.every((), since)] == page.rows


async def test_a_repeated_batch_is_listed_once_and_the_current_epoch_is_no_gap():
    async with started() as it:
        session, same = await it.session(), line("/once")
        for _ in range(2):
            await it.send(session, 0, same)
        assert await it.listed(below=1) == ["/once"]
        assert await it.listed(below=2) == ["/once", ("missing", 1)]


async def test_only_the_owner_can_write_a_sandboxs_records():
    async with started() as it:
        session, other = await it.session(), await it.session("other")
        await it.send(session, 0, line("/stranger"), key=SigningKey.generate())
        await it.send(other, 0, line("/wrong-grant"))
        await it.send(session, 0, b"[" * 5000 + b"\n")
        await it.send(session, 0, line("/late", time=10**18))
        await it.send(session, 0, b" " * 10 * request_records.MAX_BYTES)
        await it.send(other, 0, line("/claims", src_endpoint={"uid": "box"}), name="other")
        assert (await it.listed(), it.reader.verifier.refused) == ([], 5)
        [(row, event)] = [each async for each in it.reader.every(("default", "other"), Selection())]
        assert row.sandbox == event["src_endpoint"]["uid"] == "other"
        foreign = RequestReader(replace(it.connection, root=KEYS.root.public, roots=()))
        assert [each async for each in foreign.every((), Selection())] == []


def test_a_stored_batch_opens():
    record = Record(
        0, message_key("default", *BOX), (GOLDEN / "v2" / "requests.msgpack").read_bytes()
    )
    [(row, _)] = BatchVerifier([KEYS.root.public], "default").open(record).records
    assert (row.sandbox, row.action, row.request) == ("box", "denied", "example.com:443")


@pytest.mark.parametrize(
    ("rule", "port", "described"),
    [
        ("inbound", 8080, "inbound request to port 8080"),
        ("forward", 5432, "inbound forward to port 5432"),
        ("ssh", 0, "inbound ssh"),
    ],
)
def test_a_connection_into_a_sandbox_is_described_by_its_kind(rule, port, described):
    whose = {"id": "a", "time_ms": 5, "workspace": "default", "sandbox": "box", "epoch": 1}
    row = RequestRow(**whose, action="allowed", host="localhost", port=port, rule=rule, caller="k")
    assert row.request == described
