"""The usage agent and `coordinator usage`, on Kafka."""

import csv
import signal
import uuid

import httpx

from coordinator.dev.local.processes import python, terminate
from coordinator.ops.audit.source import LogSource
from coordinator.ops.usage import reader
from coordinator.replay.log_reader import empty_chain, records
from coordinator.transport.ports import Topic
from streams.usage import UsageCounter
from tests.ops.test_usage import plain_replay, totals_of
from tests.real.conftest import coordinator, until

ALWAYS = reader.Wanted(0, 2**50)


async def wake_one(cell):
    await cell.authority.admit(name := uuid.uuid4().hex)
    await cell.active(name)
    await cell.authority.suspend(name)
    await cell.authority.wait_for(name, "suspended")
    await cell.authority.resume(name)
    await cell.active(name, above=1)


async def replayed(cell):
    _, end = await cell.connection.bus.bounds(Topic.LOG, 0)
    log = [record async for record in records(cell.connection, Topic.LOG, 0, end)]
    return plain_replay(empty_chain(cell.connection), log)


async def test_totals_equal_a_plain_replay_across_a_crash_and_a_rebalance(deploy):
    async with deploy(lease_ms=20_000) as cell:
        wakes = 0

        def start(name):
            serve = python("coordinator", "usage", "serve", "--config", str(cell.path))
            return cell.spawn(name, serve)[0]

        async def wake_until_counted():
            nonlocal wakes
            await wake_one(cell)
            wakes += 1

            async def counted():
                hours, _ = await reader.stored(cell.connection, ALWAYS)
                return sum(row.wakes for row in hours) == wakes

            await until(counted)

        assert "usage serve" in (await cell.cli("usage", code=3))["message"]
        first, (replica, _) = start("first"), await cell.start_replica("a")
        await wake_until_counted()
        terminate([first, replica], 0)
        second = start("second")
        await cell.operator.attest_death((await cell.operator.replicas())[0].id)
        await cell.add_replica("b")
        await wake_until_counted()
        third = start("third")
        await until(lambda: "assigned cells" in third.output())
        await wake_until_counted()
        for agent in (second, third):
            if agent.output().rpartition("assigned cells: ")[2].startswith("default"):
                agent.send(signal.SIGTERM)
        await wake_until_counted()
        assert "from log offset 0\n" not in second.output() + third.output()

        url = await cell.start_api()
        terminate(cell.workers, 0)
        expected = await replayed(cell)

        async def agrees():
            return totals_of((await reader.stored(cell.connection, ALWAYS)).hours) == expected

        await until(agrees)
        assert (expected["default", "wakes"], expected["default", "takeovers"]) == (4, 1)
        for by in ("hour", "day"):
            listed = await cell.cli("usage", "--from", "yesterday", "--by", by)
            assert totals_of(listed) == expected
        assert await cell.cli("usage", "--by", "day", "--from-log") == listed
        assert (await cell.cli("usage", "--workspace", "typo", code=1))["error"] == "unknown_name"
        assert await cell.cli("usage", "--workspace", "default", "--to", "2020-01-02") == []
        assert await cell.cli("usage", "--from", "2020-01-01", "--to", "2020-01-02") == []
        table = coordinator("usage", "--format", "csv", config=cell.path).stdout.splitlines()
        assert sum(int(row["wakes"]) for row in csv.DictReader(table)) == 4
        assert "WAKES" in coordinator("usage", config=cell.path).stdout

        def get(key, **query):
            headers = {"Authorization": f"Bearer {cell.token(key)}"}
            return httpx.get(f"{url}/v1/usage", params=query, headers=headers, timeout=60)

        assert totals_of(get("authority", workspace="default").json()["windows"]) == expected
        assert totals_of(get("operator", by="day").json()["workspaces"]) == expected
        assert get("authority").status_code == get("authority", workspace="x").status_code == 403


async def test_rows_of_ended_windows_are_the_same_whoever_writes_them(deploy):
    async with deploy(lease_ms=20_000) as cell, cell.connection.bus.writer() as writer:
        connection = cell.connection
        source = LogSource("default", 0, connection.root, connection=connection)

        def new_counter():
            return UsageCounter(connection, source, writer, window_ms=1000)

        await cell.add_replica("a")
        await (deposed := new_counter()).advance(None)
        while (await connection.bus.bounds(Topic.USAGE, 0))[1] < 3:
            await wake_one(cell)
            await new_counter().advance(None)
        terminate(cell.workers, 0)
        await deposed.advance(None)
        await deposed.save()
        _, end = await connection.bus.bounds(Topic.USAGE, 0)
        written = [(r.key, r.value) async for r in records(connection, Topic.USAGE, 0, end)]
        assert len(dict(written)) == len(set(written)) < len(written)
        assert totals_of((await reader.stored(connection, ALWAYS)).hours) == await replayed(cell)


async def test_a_trim_waits_for_the_agent_which_then_goes_on_from_the_snapshot(deploy):
    async with deploy(lease_ms=20_000) as cell, cell.connection.bus.writer() as writer:
        connection, archive = cell.connection, cell.directory / "archive"
        source = LogSource("default", 0, connection.root, connection=connection)
        await cell.add_replica("a")
        await (counter := UsageCounter(connection, source, writer)).advance(None)
        await wake_one(cell)
        await cell.cli("audit", "archive", "--no-verify", "--out", archive)
        trim = "audit", "trim", "--archive", archive
        assert (await cell.cli(*trim))["limited_by"] == "`usage serve`"
        await counter.advance(None)
        await counter.save()
        assert (await cell.cli(*trim, "--yes"))["records"] > 0
        await wake_one(cell)
        terminate(cell.workers, 0)
        await UsageCounter(connection, source, writer).advance(None)
        listed = await cell.cli("usage")
        assert listed == await cell.cli("usage", "--from-log", "--archive", archive)
        assert sum(row["wakes"] for row in listed) == 2
