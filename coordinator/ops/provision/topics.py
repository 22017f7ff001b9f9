"""Create a deployment's topics, with the settings that the guarantees depend on."""

import asyncio
from collections.abc import Iterable
from contextlib import aclosing

from aiokafka.admin import AIOKafkaAdminClient, NewPartitions, NewTopic
from aiokafka.errors import (
    InvalidConfigurationError,
    PolicyViolationError,
    TopicAlreadyExistsError,
    for_code,
)

from coordinator.config import KafkaSettings
from coordinator.engine.leader.inputs import MAX_EXAMINED_BYTES
from coordinator.errors import InvalidInput, Unavailable
from coordinator.protocol.codec import printable
from coordinator.protocol.values import MAX_RECORD_BYTES
from coordinator.transport.kafka.bus import KafkaBus, admin, topic_name
from coordinator.transport.ports import SHARED_TOPICS, Topic

HOUR_MS = 60 * 60 * 1000
SHARED_PARTITIONS = 16
SAFE_REPLICATION = 3
LEAST_RECORD_LIMIT = 8 * 1024 * 1024
"""The lowest `max.message.bytes` that works, and the most that Confluent Cloud's shared clusters
allow. A batch's inputs and declaration take under 5 MiB, and ending every replica of a full cell
takes 2 MiB."""
READY_S = 30.0
POLL_S = 0.05

_RETENTION_MS = {
    Topic.LOG: -1,
    Topic.SNAPSHOTS: -1,
    Topic.REVOCATIONS: -1,  # they never expire, however long the workers are away
    Topic.COMMANDS: 24 * HOUR_MS,
    Topic.REPORTS: 24 * HOUR_MS,
    Topic.OCSF: 7 * 24 * HOUR_MS,
    Topic.CELLS: HOUR_MS,
    Topic.OWNERSHIP: HOUR_MS,
    Topic.REPLIES: HOUR_MS,
}
_INPUTS = (Topic.COMMANDS, Topic.REVOCATIONS, Topic.REPORTS)


def workers_group(kafka: KafkaSettings) -> str:
    return f"{kafka.prefix}.workers"


def topic_settings(topic: Topic, replication: int) -> dict[str, str]:
    return {
        "cleanup.policy": "delete",
        "retention.ms": str(_RETENTION_MS[topic]),
        "retention.bytes": "-1",
        "min.insync.replicas": str(min(2, replication)),
        "unclean.leader.election.enable": "false",
        "max.message.bytes": str(MAX_EXAMINED_BYTES if topic in _INPUTS else MAX_RECORD_BYTES),
        # A record in a codec that the reader lacks would stall its lane, so the broker unpacks all.
        "compression.type": "uncompressed",
        # With producers' timestamps, a wrong clock would move retention or be refused.
        "message.timestamp.type": "LogAppendTime",
    }


async def create_topics(
    kafka: KafkaSettings,
    *,
    cells: int,
    shared_partitions: int,
    replication: int,
    only: Iterable[Topic] = Topic,
) -> None:
    """Make what is missing. An existing topic gains partitions, and keeps its settings."""
    wanted = {topic: shared_partitions if topic in SHARED_TOPICS else cells for topic in only}
    async with admin(kafka) as client:
        brokers = len((await client.describe_cluster())["brokers"])
        if brokers < replication:
            raise InvalidInput(
                f"replication {replication} needs as many brokers, and Kafka has {brokers}; "
                "for development only, pass --replication 1"
            )
        await _create(client, kafka, wanted, replication)
    async with aclosing(KafkaBus(kafka)) as bus:
        for topic, count in wanted.items():
            await _until_ready(bus, topic, 0)
            if await bus.partitions(topic) < count:
                async with admin(kafka) as client:
                    await client.create_partitions({topic_name(kafka, topic): NewPartitions(count)})
            await _until_ready(bus, topic, count - 1)


async def _create(
    client: AIOKafkaAdminClient, kafka: KafkaSettings, partitions: dict[Topic, int], copies: int
) -> None:
    """Create the topics, and retry without each setting that a managed service refuses by name.

    `unsafe_settings` later checks the values that the service uses instead.
    """
    counts = {topic_name(kafka, topic): count for topic, count in partitions.items()}
    left = {topic_name(kafka, topic): topic_settings(topic, copies) for topic in partitions}
    while left:
        answer = await client.create_topics(
            [NewTopic(name, counts[name], copies, None, each) for name, each in left.items()]
        )
        asked, left = left, {}
        for name, code, *detail in answer.topic_errors:
            if code in (0, TopicAlreadyExistsError.errno):
                continue
            message = printable(detail[0] or "") if detail else ""
            if code in (PolicyViolationError.errno, InvalidConfigurationError.errno):
                left[name] = _without_refused(asked[name], message)
            if left.get(name, asked[name]) == asked[name]:
                cause = f"{for_code(code).__name__} {message}"
                raise Unavailable("kafka", f"Kafka would not create topic {name}: {cause}")


def _without_refused(settings: dict[str, str], refusal: str) -> dict[str, str]:
    """Drop the settings that `refusal` names, but first try a lower limit on a record's size."""
    kept = {key: value for key, value in settings.items() if key not in refusal}
    size = "max.message.bytes"
    if size not in kept and int(settings.get(size, 0)) > LEAST_RECORD_LIMIT:
        kept[size] = str(LEAST_RECORD_LIMIT)
    return kept


async def _until_ready(bus: KafkaBus, topic: Topic, partition: int) -> None:
    """Wait until a new partition has a leader."""
    give_up = asyncio.get_running_loop().time() + READY_S
    while True:
        try:
            await bus.bounds(topic, partition)
            return
        except Unavailable:
            if asyncio.get_running_loop().time() > give_up:
                raise
        await asyncio.sleep(POLL_S)
