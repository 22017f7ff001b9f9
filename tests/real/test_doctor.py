"""Each fault is made on the real servers, and the doctor must name it."""

import signal

from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType

from coordinator.clock import SystemClock
from coordinator.config import read_config
from coordinator.dev.local.processes import free_port, terminate
from coordinator.ops.doctor import examine
from coordinator.ops.doctor.kafka import partitions
from coordinator.ops.provision.topic_checks import TopicDescription, unsafe_settings
from coordinator.transport.kafka.bus import admin
from coordinator.transport.kafka.topics import topic_name, topic_settings
from coordinator.transport.ports import Topic
from tests.contract.test_golden import V1
from tests.real.conftest import coordinator, until

ONE_BROKER = {("replication", "warn"), ("in-sync replicas", "warn")}


async def problems(config, timeout_s=60, besides=ONE_BROKER):
    found = [each for each in await examine(config, timeout_s) if each.status != "ok"]
    assert all(each.remedy or ";" in each.message or each.status == "unknown" for each in found)
    return {(each.check, each.status): each for each in found if each[:2] not in besides}


async def test_the_doctor_names_each_fault_and_nothing_else(deploy, monkeypatch):
    async with deploy(lease_ms=14_000) as cell:
        config, redis = cell.config, cell.connection.projection.client
        await cell.authority.admit("box")
        assert await problems(config) == {}
        await cell.add_replica("a")
        assert (await cell.cli("doctor", "--timeout", "60"))["ok"]

        config.keys.cell.chmod(0o644)
        await redis.config_set("maxmemory-policy", "allkeys-lru", "maxmemory", "10gb")
        try:
            found = await problems(config)
        finally:
            await redis.config_set("maxmemory-policy", "noeviction", "maxmemory", "0")
            config.keys.cell.chmod(0o600)
        assert {key: each.remedy for key, each in found.items()} == {
            ("key files", "fail"): "chmod 600 it",
            ("Redis eviction", "fail"): "CONFIG SET maxmemory-policy noeviction",
        }

        with monkeypatch.context() as patch:
            true_ms = SystemClock.wall_ms
            patch.setattr(SystemClock, "wall_ms", lambda self: true_ms(self) - 90_000)
            found = await problems(config)
        assert set(found) == {("clock skew", "warn"), ("clock skew", "fail")}
        assert "behind the leader of default" in found["clock skew", "fail"].message

        hasty = read_config(cell.path, {"COORDINATOR_TIMING__LEASE_MS": "3000"})
        assert set(await problems(hasty)) == {("timing", "warn")}

        cell.workers[0].send(signal.SIGSTOP)
        assert "no worker has led" in (await problems(config, 1))["cell default", "fail"].message
        terminate(cell.workers, 0)
        await cell.connection.projection.client.hset(
            cell.connection.projection.keys.checkpoint, "halted", "the log is cut"
        )
        assert (await problems(config, 1))["cell default", "fail"].message == "the log is cut"

        nowhere = {"COORDINATOR_KAFKA__BOOTSTRAP": f"127.0.0.1:{free_port()}"}
        found = await problems(read_config(cell.path, nowhere))
        assert set(found) == {("Kafka", "fail"), ("cells", "unknown")}


async def test_the_doctor_sees_a_redis_that_the_leader_cannot_write(deploy):
    async with deploy(lease_ms=14_000) as cell:
        await cell.add_replica("a")
        await (redis := cell.connection.projection.client).config_set("maxmemory", "1")
        try:
            await cell.authority.admit("box")
            found = await problems(cell.config, 4)
        finally:
            await redis.config_set("maxmemory", "0")
        assert set(found) == {("Redis eviction", "fail"), ("lag", "fail")}


async def test_unsafe_topics_fail_the_doctor_and_stop_a_worker_unless_in_development(deploy):
    unsafe = {
        "retention.ms": "604800000",
        "cleanup.policy": "compact",
        "unclean.leader.election.enable": "true",
    }
    async with deploy(workers=0) as cell:
        name = topic_name(cell.config.kafka, Topic.LOG)
        async with admin(cell.config.kafka) as client:
            settings = topic_settings(Topic.LOG, 1) | unsafe
            await client.alter_configs([ConfigResource(ConfigResourceType.TOPIC, name, settings)])
        cell.path.write_text(cell.path.read_text().replace("development = true\n", ""))

        async def seen():
            found = await problems(read_config(cell.path, {}), 0.1)
            return found if ("retention", "fail") in found else None

        found = await until(seen)
        for check in ("replication", "in-sync replicas", "unclean election", "compaction"):
            assert (check, "fail") in found
        mend = f"kafka-configs.sh --alter --topic {name} --add-config retention.ms=-1"
        assert (found["retention", "fail"].remedy, ("key files", "warn") in found) == (mend, True)
        assert mend in coordinator("doctor", "--timeout", "0.1", config=cell.path).stdout

        refusal = await cell.cli("serve", code=1)
        assert name in refusal["message"]
        assert "--development" in refusal["message"]
        assert (await cell.connection.bus.bounds(Topic.LOG, 0))[1] == 1


def test_what_needs_three_brokers_to_go_wrong():
    def findings_for(isr, **settings):
        layout = [{"partition": 0, "leader": 1, "replicas": [1, 2, 3], "isr": isr}]
        described = TopicDescription(
            Topic.LOG, "log", layout, topic_settings(Topic.LOG, 3) | settings
        )
        [finding] = partitions(
            [described],
            read_config(V1 / "coordinator.toml", {}).model_copy(update={"cells": {"a": 0}}),
        )
        return finding.status, [hazard.check for hazard in unsafe_settings(described)]

    assert findings_for([1, 2, 3]) == ("ok", [])
    assert findings_for([1, 2]) == ("warn", [])
    assert findings_for([1]) == ("fail", [])
    assert findings_for([1, 2, 3], **{"min.insync.replicas": "3"}) == ("warn", [])
    assert findings_for([1], **{"min.insync.replicas": "1"}) == ("warn", ["in-sync replicas"])
    assert findings_for([1, 2, 3], **{"retention.bytes": "10", "max.message.bytes": "1048588"}) == (
        "ok",
        ["retention", "record format"],
    )
