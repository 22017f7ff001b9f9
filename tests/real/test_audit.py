"""The audit commands on Kafka and Redis."""

import asyncio
import json
import signal
import time
import uuid
from contextlib import aclosing
from types import SimpleNamespace

import pytest
from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType

from coordinator import Authority, Phase, SigningKey
from coordinator.config import read_config
from coordinator.dev.local.processes import python, terminate
from coordinator.ops.audit.archive import Archive
from coordinator.ops.provision.topics import create_topics
from coordinator.protocol.frames import Purpose, signed_bytes
from coordinator.protocol.records import Head
from coordinator.replay.log_reader import records
from coordinator.transport.kafka.bus import KafkaBus, admin
from coordinator.transport.kafka.topics import topic_name
from coordinator.transport.ports import Message, Topic
from coordinator.transport.redis.reader import RedisProjectionReader
from streams import siem
from tests.real.conftest import coordinator_json, until


def statuses(verdict):
    return {check["source"]: check["status"] for check in verdict["heads"]}


async def test_kafka_and_the_root_key_alone_answer_and_follow(deploy):
    async with deploy() as cell:
        await cell.add_replica("a")
        await cell.authority.admit("box")
        await cell.active("box")
        follow = (
            "audit",
            "events",
            "--follow",
            "--json",
            "--sandbox",
            "box",
            "--config",
            str(cell.path),
        )
        follower, child = cell.spawn("follower", python("coordinator", *follow))
        await until(lambda: "session_activated" in follower.output())
        await cell.authority.suspend("box")
        await until(lambda: "session_released" in follower.output())
        follower.send(signal.SIGINT)
        assert await asyncio.to_thread(child.wait) == 0
        await cell.cli("audit", "head", "--out", head := cell.directory / "head")

        terminate(cell.workers, 0)
        (auditor := cell.directory / "auditor.toml").write_text(
            f'version = 1\nroot_key = "{cell.config.root_key}"\n[redis]\nurl = "unix:///none"\n'
            f'[kafka]\nbootstrap = "{cell.config.kafka.bootstrap}"\n'
            f'prefix = "{cell.config.kafka.prefix}"'
        )
        checked = coordinator_json("audit", "verify", "--head", head, config=auditor)
        assert statuses(checked)["--head"] == "matched"
        assert statuses(checked)["redis"] == "unchecked"
        found = coordinator_json("audit", "who", "box", "--at", "now", config=auditor)
        assert (found["phase"], found["previous_owner"]) == ("suspended", "a")
        async with cell.connection.bus.writer() as writer:
            [offset] = await writer.send([Message(Topic.LOG, 0, b"inserted")])
        assert (
            coordinator_json("audit", "verify", config=auditor, code=1)["first_bad_offset"]
            == offset
        )


async def test_a_cut_tail_fails_against_the_heads_that_verify_can_reach(deploy):
    async with deploy(settings={"worker": {"snapshot_events": 5}}) as cell:
        replica, _ = await cell.start_replica("a")
        kafka, redis = cell.config.kafka, cell.connection.projection
        await cell.authority.admit("box")
        await cell.cli("audit", "archive", "--no-verify", "--out", old := cell.directory / "old")
        cut_at = Archive(old).header.end
        kept = [record async for record in records(cell.connection, Topic.LOG, 0, cut_at)]

        async def under_load(*options):
            command = asyncio.ensure_future(cell.cli("audit", "verify", *options))
            while not command.done():
                await cell.authority.revise("box")
            return command.result()

        async def every_head_is_past_the_cut():
            found = await under_load()
            return all((check["seq"] or 0) > cut_at for check in found["heads"]) and found

        found = await until(every_head_is_past_the_cut)
        assert statuses(found) == dict.fromkeys(("redis", "heartbeats", "snapshots"), "matched")
        assert set(statuses(await under_load("--archive", old)).values()) == {"unchecked"}

        terminate([replica, *cell.workers], 0)
        async with admin(kafka) as client:
            await client.delete_topics([topic_name(kafka, Topic.LOG)])
        sizes = {"cells": 1, "shared_partitions": 2, "replication": 1}
        await create_topics(kafka, **sizes, only=[Topic.LOG])
        async with cell.connection.bus.writer() as writer:
            await writer.send([Message(Topic.LOG, 0, record.value) for record in kept])
        found = await cell.cli("audit", "verify", code=1)
        assert (found["first_bad_offset"], "tail was cut" in found["problem"]) == (cut_at, True)
        assert set(statuses(found).values()) == {"missing"}

        # Whoever can write to Redis must not be able to raise the alarm.
        invented = Head(incarnation=0, seq=10**6, hash=bytes(32))
        forged = signed_bytes(SigningKey.generate(), Purpose.HEAD, "default", invented)
        await redis.client.hset(redis.keys.checkpoint, "head", forged)
        assert statuses(await cell.cli("audit", "verify", code=1))["redis"] == "none"


async def test_diff_finds_what_a_worker_would_not_and_repairs_it_with_or_without_one(deploy):
    async with (
        deploy() as cell,
        aclosing(RedisProjectionReader(cell.config.redis, "default")) as projection,
    ):
        handler, redis, rows = (
            await cell.add_replica("a"),
            projection.client,
            projection.keys.sandboxes + "default",
        )
        for sandbox in ("box", "busy"):
            await cell.authority.admit(sandbox, policy=b"p")
        await cell.active("box")
        stale = await redis.hget(rows, "box")
        await cell.authority.revoke("box", generation="1")
        await cell.authority.wait_for("box", Phase.STOPPED)

        async def under_load(*options, code=0):
            command = asyncio.ensure_future(cell.cli("audit", "diff", *options, code=code))
            while not command.done():
                await cell.authority.revise("busy")
            return [(found["name"], found["problem"]) for found in command.result()["differences"]]

        assert await under_load() == []
        await redis.hset(rows, "box", stale)
        [(name, problem)] = await under_load(code=1)
        assert (name, "phase is active, not stopped" in problem) == ("default/box", True)
        assert await under_load("--repair") == [(name, problem)]
        assert ((await cell.authority.lookup("box")).phase, len(handler.cancelled)) == (
            "stopped",
            1,
        )

        terminate(cell.workers, 0)
        await redis.flushall()
        await redis.hset(rows, "ghost", stale)
        found = await cell.cli("audit", "diff", "--repair", "--timeout", 1)
        assert {d["kind"] for d in found["differences"]} == {
            "redis",
            "sandbox",
            "policy",
            "replica",
        }
        await cell.redis_equals_the_log()


async def test_the_log_is_trimmed_only_behind_an_archive_and_a_snapshot(deploy):
    async with (
        deploy(workers=2, lease_ms=10_000) as cell,
        aclosing(RedisProjectionReader(cell.config.redis, "default")) as projection,
    ):
        await cell.add_replica("a")
        await cell.authority.admit("box")
        await cell.active("box")
        first, second = (
            ("--archive", cell.directory / "first"),
            ("--archive", cell.directory / "second"),
        )
        leader, standby = await cell.leader_and_standby()
        before = await cell.cli("audit", "archive", "--out", first[1])
        await cell.authority.restart("box", generation="2")
        grown = await cell.cli("audit", "archive", "--out", first[1])
        assert grown["added"] == grown["end_offset"] - before["end_offset"] > 0
        planned = await cell.cli("audit", "trim", *first)
        assert (await cell.connection.bus.bounds(Topic.LOG, 0))[0] == 0
        assert (await cell.cli("audit", "trim", *first, "--yes"))["before"] == planned["before"] > 0
        assert "give the archives" in (await cell.cli("audit", "who", "box", code=1))["message"]

        assert "give the archives" in (await cell.cli("audit", "stream", code=1))["message"]

        terminate([leader, standby], 0)
        await projection.client.flushall()
        await cell.add_worker()
        await cell.authority.restart("box", generation="3")
        assert (await cell.active("box", above=2)).generation == "3"
        await cell.cli("audit", "archive", *first, "--out", second[1])
        assert (await cell.cli("audit", "who", "box", *first, *second))["generation"] == "3"
        assert (await cell.cli("audit", "verify", *first, "--live"))["ok"]

        first[1].write_bytes(first[1].read_bytes()[:-1])
        assert (await cell.cli("audit", "trim", *first, *second, "--yes", code=1))[
            "error"
        ] == "damaged"
        assert (await cell.connection.bus.bounds(Topic.LOG, 0))[0] == planned["before"]


@pytest.mark.parametrize("complete", [True, False])
@pytest.mark.long
async def test_a_cell_is_restored_into_an_empty_kafka_and_epochs_never_restart(deploy, complete):
    async with deploy(lease_ms=2000) as cell:
        replica, _ = await cell.start_replica("a")
        await cell.authority.admit("box")
        await cell.authority.delete("gone")
        await cell.active("box")
        await cell.authority.suspend("box")
        archive = "--archive", cell.directory / "archive"
        if complete:
            terminate([replica, *cell.workers], 5)
        await cell.cli("audit", "archive", "--out", archive[1])
        options = "audit", "restore", *archive, "--replication", 1, *["--complete"] * complete
        if not complete:
            await cell.authority.resume("box")
            await cell.active("box", above=1)
            assert "workers are running" in (await cell.cli(*options, code=1))["message"]
            terminate([replica, *cell.workers], 0)

        cell.path.write_text(
            cell.path.read_text().replace(cell.config.kafka.prefix, f"t{uuid.uuid4().hex[:8]}")
        )
        cell.config = read_config(cell.path, {})
        assert (await cell.cli(*options))["sealed"] is not complete
        if not complete:
            assert "never overwritten" in (await cell.cli(*options, code=1))["message"]
            await cell.cli("recover", "--yes")
        await cell.add_worker()
        await cell.add_replica("b")
        async with Authority.connect(cell.config, timeout=60) as authority:
            assert (await authority.inspect("gone")).phase == "deleted"
            await (
                authority.resume("box") if complete else authority.restart("box", generation="2")
            )
            epoch = (await authority.wait_for("box")).epoch
        assert epoch == 2 if complete else epoch > 2**40


async def test_the_siem_stream_loses_nothing_across_a_crash_and_a_rebalance(deploy):
    async with deploy(lease_ms=20_000) as cell:
        kafka, streamed, read_to = cell.config.kafka, [], 0

        def start(name):
            return cell.spawn(
                name, python("coordinator", "audit", "stream", "--config", str(cell.path))
            )[0]

        async def arrived(sandbox):
            nonlocal read_to
            _, end_offset = await cell.connection.bus.bounds(Topic.OCSF, 0)
            streamed.extend(
                [
                    json.loads(r.value)
                    async for r in records(cell.connection, Topic.OCSF, read_to, end_offset)
                ]
            )
            read_to = end_offset
            return any(event["entity"]["uid"] == sandbox for event in streamed)

        async def load_until_exported(name):
            async def one_more():
                await cell.authority.admit(f"{name}-{uuid.uuid4().hex}")
                return await arrived(name) and await siem.committed(kafka, 0)

            await cell.authority.admit(name)
            await until(one_more)

        first = start("first")
        await load_until_exported("before")
        async with admin(kafka) as client:  # so that it dies holding messages that it cannot send
            await client.alter_configs([limit_on_size(topic_name(kafka, Topic.OCSF), 1)])
            while "retrying" not in first.output():
                await cell.authority.admit(uuid.uuid4().hex)
            terminate([first], 0)
            await client.alter_configs([limit_on_size(topic_name(kafka, Topic.OCSF), 10**6)])
        second = start("second")
        await load_until_exported("after-the-crash")
        start("third")
        await load_until_exported("with-two")
        second.send(signal.SIGTERM)
        await load_until_exported("after-the-rebalance")
        await cell.authority.admit("last")
        await until(lambda: arrived("last"))

        await cell.cli(
            "audit", "export", "--format", "ocsf", "--out", out := cell.directory / "all"
        )
        expected = [json.loads(line) for line in out.read_text().splitlines()]

        async def all_there():
            await arrived("last")
            return (
                list({event["metadata"]["uid"]: event for event in streamed}.values()) == expected
            )

        await until(all_there)
        assert "exporting from log offset 0\n" not in second.output()
        assert await expiry_of_position(kafka) > time.time() + 50 * 365 * 86_400


async def expiry_of_position(kafka):
    """Read from Kafka's own records when it will drop the SIEM agents' last commit."""
    async with aclosing(KafkaBus(kafka)) as bus:
        bus.place = lambda *_: TopicPartition("__consumer_offsets", 0)
        first, end_offset = await bus.bounds(Topic.LOG, 0)
        stored = records(SimpleNamespace(bus=bus, partition=0), Topic.LOG, first, end_offset)
        commits = [
            record.value
            async for record in stored
            if siem.group(kafka).encode() in record.key and record.key.startswith(b"\0\1")
        ]
    assert commits[-1][:2] == b"\0\1"  # the only version of the record that has its own expiry
    return int.from_bytes(commits[-1][-8:]) / 1000


async def test_trim_waits_for_an_agent_whose_position_is_old_or_lost(deploy):
    async with deploy() as cell:
        kafka, archive = cell.config.kafka, cell.directory / "archive"
        for name in ("one", "two", "three"):
            await cell.authority.admit(name)
        await cell.cli("audit", "archive", "--no-verify", "--out", archive)

        async def limit(*options):
            found = await cell.cli("audit", "trim", "--archive", archive, *options)
            return found["before"], found["limited_by"]

        async with cell.connection.bus.writer() as writer:
            await writer.send([Message(Topic.OCSF, 0, b"{}")])
        await cell.connection.bus.trim(Topic.OCSF, 0, 1)
        assert await limit() == (0, "`audit stream`")
        assert (await limit("--ignore-stream"))[0] > 2

        # With the broker's own retention, as the first release committed it.
        consumer = AIOKafkaConsumer(bootstrap_servers=kafka.bootstrap, group_id=siem.group(kafka))
        async with consumer:
            consumer.assign([at := cell.connection.bus.place(Topic.LOG, 0)])
            await consumer.commit({at: 2})
        assert await limit() == (2, "`audit stream`")


def limit_on_size(topic, size):
    return ConfigResource(ConfigResourceType.TOPIC, topic, {"max.message.bytes": str(size)})
