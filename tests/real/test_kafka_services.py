"""Managed services' topic settings, batches that are stored as sent, and a planned leader move.

Redpanda and Confluent Cloud are not run. A real Kafka stands in, with its answers about settings
changed to what their documentation and source describe.
"""

from contextlib import aclosing, closing
from types import SimpleNamespace

import pytest
from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from aiokafka.errors import PolicyViolationError
from aiokafka.protocol.admin import AlterPartitionReassignmentsRequest
from aiokafka.protocol.api import Request, RequestStruct, Response
from aiokafka.protocol.fetch import FetchRequest
from aiokafka.protocol.produce import ProduceRequest
from aiokafka.protocol.types import Array, Int16, Int32, Schema, String

from coordinator.chaos.real.fault_proxy import LoopThread
from coordinator.chaos.real.kafka import KafkaServers
from coordinator.config import read_config
from coordinator.dev.local.processes import ProcessGroup
from coordinator.ops.doctor import kafka as doctor
from coordinator.ops.provision import topic_checks
from coordinator.ops.provision.cells import provision
from coordinator.transport.kafka.bus import KafkaBus, admin
from coordinator.transport.kafka.topics import topic_name
from coordinator.transport.ports import Message, Topic
from tests.real.conftest import plan_for, until
from tests.test_costly_refusals import record_batch

ELECTIONS = "unclean.leader.election.enable"


@pytest.fixture
def reporting(monkeypatch):
    """Make Kafka report three replicas, and these settings. None leaves a setting out."""
    changes, describe = {}, topic_checks.describe

    async def changed(*arguments):
        found = []
        for each in await describe(*arguments):
            settings = {k: v for k, v in (each.settings | changes).items() if v is not None}
            layout = [p | {"replicas": [1, 2, 3], "isr": [1, 2, 3]} for p in each.partitions]
            found.append(each._replace(settings=settings, partitions=layout))
        return found

    monkeypatch.setattr(topic_checks, "describe", changed)
    return changes


async def problems(config):
    config = config.model_copy(update={"development": False})
    return {
        (f.check, f.status): f.message async for f in doctor.examine(config) if f.status != "ok"
    }


async def test_redpanda_is_checked_by_what_it_reports(stack, tmp_path, reporting, caplog):
    config = read_config(await provision(tmp_path, plan_for(stack)), {})
    reporting |= {"min.insync.replicas": None, ELECTIONS: None, "compression.type": "none"}
    await topic_checks.require_safe(config.kafka)
    assert "does not report min.insync.replicas" in caplog.text
    found = await problems(config)
    assert set(found) == {("in-sync replicas", "warn"), ("unclean election", "warn")}
    assert f"does not report {ELECTIONS}" in found["unclean election", "warn"]

    reporting |= {"redpanda.remote.write": "false", "write.caching": "false"}
    assert await problems(config) == {}

    for key, value in (("write.caching", "true"), ("retention.ms", "60000")):
        reporting |= {"write.caching": "false", key: value}
        assert [status for _, status in await problems(config)] == ["fail"]
        with pytest.raises(topic_checks.UnsafeTopics, match=f"{key} is {value}"):
            await topic_checks.require_safe(config.kafka)


@pytest.fixture
def confluent(monkeypatch):
    """Refuse a topic for its first fixed or oversized setting, by name."""
    create, fixed = AIOKafkaAdminClient.create_topics, {"compression.type", ELECTIONS}

    def complaint(settings):
        if int(settings.get("max.message.bytes", 0)) > 8_388_608:
            return "Config property 'max.message.bytes' exceeded max limit of 8388608."
        return next(
            (f"Config property '{key}' is disallowed." for key in fixed & {*settings}), None
        )

    async def by_policy(client, topics):
        refused = {t.name: why for t in topics if (why := complaint(t.topic_configs))}
        errors = [(name, PolicyViolationError.errno, why) for name, why in refused.items()]
        if allowed := [topic for topic in topics if topic.name not in refused]:
            errors += (await create(client, allowed)).topic_errors
        return SimpleNamespace(topic_errors=errors)

    monkeypatch.setattr(AIOKafkaAdminClient, "create_topics", by_policy)
    return fixed


async def test_init_accepts_fixed_settings_and_refuses_an_unsafe_result(
    stack, tmp_path, confluent, reporting, monkeypatch
):
    async def init(folder):
        return read_config(await provision(tmp_path / folder, plan_for(stack)), {})

    monkeypatch.setattr(
        "coordinator.ops.provision.cells.SAFE_REPLICATION", 1
    )  # so that it is not development
    reporting["min.insync.replicas"] = "2"
    config = await init("safe")
    [log] = await topic_checks.describe(config.kafka, [Topic.LOG])
    assert [
        log.settings[key] for key in ("compression.type", "max.message.bytes", "retention.ms")
    ] == [*("producer", "8388608", "-1")]
    assert await problems(config) == {}

    confluent.add("retention.ms")
    with pytest.raises(topic_checks.UnsafeTopics, match=r"\.log, retention\.ms is 604800000"):
        await init("unsafe")


async def test_a_batch_that_a_reader_cannot_unpack_does_not_stall_its_lane(
    stack, tmp_path, confluent
):
    kafka = read_config(await provision(tmp_path, plan_for(stack)), {}).kafka
    async with aclosing(KafkaBus(kafka)) as bus:
        await bus.partitions(Topic.COMMANDS)
        connection = await bus.brokers.dial(1)
        for values in ([bytes(20_000_000), b"lost with it"], [b"compressed"]):
            batch = [(topic_name(kafka, Topic.COMMANDS), [(0, record_batch(values, codec=1))])]
            await connection.send(ProduceRequest(None, -1, 30_000, batch))
        connection.close()
        found = []
        async with bus.reader(Topic.COMMANDS, 0, 0) as reader:
            while reader.position < 3:
                found += await reader.read(30)
    assert [(record.offset, record.value) for record in found] == [(1, b""), (2, b"compressed")]


class Elected(Response):
    API_KEY, API_VERSION = 43, 0
    _PARTITION = Array(("partition", Int32), ("error", Int16), ("message", String("utf-8")))
    SCHEMA = Schema(
        ("throttle_ms", Int32),
        ("topics", Array(("topic", String("utf-8")), ("partitions", _PARTITION))),
    )


class Election(RequestStruct):
    API_KEY, API_VERSION, RESPONSE_TYPE = 43, 0, Elected
    SCHEMA = Schema(
        ("topics", Array(("topic", String("utf-8")), ("partitions", Array(Int32)))),
        ("timeout_ms", Int32),
    )


class ElectPreferredLeaders(Request[Election]):
    """What `kafka-leader-election.sh` sends, which aiokafka lacks."""

    API_KEY = 43

    def build(self, request_struct_class):
        return request_struct_class(None, 30_000)


@pytest.fixture
async def two_brokers(tmp_path):
    processes = ProcessGroup(tmp_path / "logs")
    with closing(LoopThread()) as proxy_thread:
        try:
            await (brokers := KafkaServers(2, tmp_path, processes, proxy_thread)).start()
            yield brokers
        finally:
            processes.kill_all()


@pytest.mark.long
async def test_a_reader_follows_the_leader_after_a_planned_move(two_brokers):
    kafka = two_brokers.settings().model_copy(update={"timeout_ms": 30_000})
    name = topic_name(kafka, Topic.LOG)
    async with admin(kafka) as client:
        await client.create_topics([NewTopic(name, -1, -1, {0: [1, 2]})])

    async def move():
        async with admin(kafka) as client:
            order = [(name, [(0, [2, 1], {})], {})]
            await client._send_request(AlterPartitionReassignmentsRequest(30_000, order, {}))
            await client._send_request(ElectPreferredLeaders())
        return (await two_brokers.log(kafka.prefix))["leader"] == 2

    # Separate buses, so that the reader cannot learn of the move from the writer.
    async with aclosing(KafkaBus(kafka)) as writing, aclosing(KafkaBus(kafka)) as reading:

        async def append(value):
            async with writing.writer() as writer:
                await writer.send([Message(Topic.LOG, 0, value)])

        await until(lambda: writing.bounds(Topic.LOG, 0))
        await until(lambda: reading.bounds(Topic.LOG, 0))
        await append(b"before")
        async with reading.reader(Topic.LOG, 0, 0) as reader:
            assert [record.value for record in await reader.read(30)] == [b"before"]
            await until(move)
            await append(b"after")
            await until(lambda: holds_two_records(reading, 1, name))
            assert [record.value for record in await reader.read(30)] == [b"after"]
        assert reading.brokers.views[name, 0].leader == 2


async def holds_two_records(bus, node, name):
    """Whether the old leader would now serve the new record to a fetch that allows followers."""
    connection = await bus.brokers.dial(node)
    answer = await connection.send(FetchRequest(0, 1, 4096, 0, [(name, [(0, 0, 4096)])]))
    connection.close()
    [(_, [(_, _, high_watermark, *_)])] = answer.topics
    return high_watermark == 2
