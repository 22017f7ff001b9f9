"""Name and create topics, with the settings that the guarantees depend on."""

from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from aiokafka.errors import (
    InvalidConfigurationError,
    PolicyViolationError,
    TopicAlreadyExistsError,
)

from coordinator.config import KafkaSettings
from coordinator.errors import Unavailable
from coordinator.protocol.codec import printable
from coordinator.protocol.values import MAX_EXAMINED_BYTES, MAX_RECORD_BYTES
from coordinator.transport.kafka.options import describe
from coordinator.transport.ports import AnyTopic, Topic, kind_of

HOUR_MS = 60 * 60 * 1000
LEAST_RECORD_LIMIT = 8 * 1024 * 1024
"""The lowest `max.message.bytes` that works, and the most that Confluent Cloud's shared clusters
allow. A batch's inputs and declaration take under 5 MiB, and ending every replica of a full cell
takes 2 MiB."""

_RETENTION_MS = {
    Topic.LOG: -1,
    Topic.SNAPSHOTS: -1,
    Topic.REVOCATIONS: -1,  # they never expire, however long the workers are away
    Topic.COMMANDS: 24 * HOUR_MS,
    Topic.REPORTS: 24 * HOUR_MS,
    Topic.OCSF: 7 * 24 * HOUR_MS,
    Topic.REQUESTS: 7 * 24 * HOUR_MS,
    Topic.USAGE: -1,
    Topic.USAGE_PROGRESS: -1,
    Topic.CELLS: HOUR_MS,
    Topic.OWNERSHIP: HOUR_MS,
    Topic.REPLIES: HOUR_MS,
}
_INPUTS = (Topic.COMMANDS, Topic.REVOCATIONS, Topic.REPORTS, Topic.REQUESTS)
_COMPACTED = (Topic.USAGE, Topic.USAGE_PROGRESS)


def topic_name(settings: KafkaSettings, topic: AnyTopic) -> str:
    return f"{settings.prefix}.{topic}"


def topic_settings(topic: Topic, replication: int) -> dict[str, str]:
    return {
        "cleanup.policy": "compact" if topic in _COMPACTED else "delete",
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


async def create(
    client: AIOKafkaAdminClient, kafka: KafkaSettings, partitions: dict[AnyTopic, int], copies: int
) -> None:
    """Create the topics, and retry without each setting that a managed service refuses by name.

    `unsafe_settings` later checks the values that the service uses instead.
    """
    counts = {topic_name(kafka, topic): count for topic, count in partitions.items()}
    left = {
        topic_name(kafka, topic): topic_settings(kind_of(topic), copies) for topic in partitions
    }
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
                cause = f"{message} ({describe(code)})".lstrip()
                raise Unavailable("kafka", f"Kafka would not create topic {name}: {cause}")


def _without_refused(settings: dict[str, str], refusal: str) -> dict[str, str]:
    """Drop the settings that `refusal` names, but first try a lower limit on a record's size."""
    kept = {key: value for key, value in settings.items() if key not in refusal}
    size = "max.message.bytes"
    if size not in kept and int(settings.get(size, 0)) > LEAST_RECORD_LIMIT:
        kept[size] = str(LEAST_RECORD_LIMIT)
    return kept
