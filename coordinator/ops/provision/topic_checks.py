"""Find topic settings under which Kafka could lose or refuse records that a cell needs."""

import logging
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType
from aiokafka.errors import UnknownTopicOrPartitionError, for_code

from coordinator.config import KafkaSettings
from coordinator.errors import CoordinatorError, Unavailable
from coordinator.ops.provision.topics import SAFE_REPLICATION
from coordinator.protocol.codec import printable
from coordinator.transport.kafka.bus import admin
from coordinator.transport.kafka.topics import LEAST_RECORD_LIMIT, topic_name, topic_settings
from coordinator.transport.ports import WORKER_TOPICS, Topic

_RISKS = {
    "min.insync.replicas": ("in-sync replicas", "one broker's loss can lose acknowledged records"),
    "write.caching": ("in-sync replicas", "a broker's crash can lose acknowledged records"),
    "unclean.leader.election.enable": ("unclean election", "a new leader may lack records"),
    "retention.ms": ("retention", "Kafka deletes records that are still needed"),
    "retention.bytes": ("retention", "Kafka deletes records that are still needed"),
    "cleanup.policy": ("compaction", "Kafka drops some records and refuses others"),
    "max.message.bytes": ("record format", "a large record is refused, and stalls the cell"),
    "compression.type": ("record format", "the broker may store what readers cannot unpack"),
    "message.timestamp.type": ("record format", "a sender's clock moves retention"),
}
_ALSO_SAFE = {
    # Confluent Cloud allows only `producer`. We compress nothing, and bound what others compress.
    "compression.type": ("none", "producer"),
    "write.caching": ("disabled",),
}
_IMPLIED_BY_RAFT = ("min.insync.replicas", "unclean.leader.election.enable")
"""Redpanda ignores these. A majority holds each acknowledged write and elects each leader."""
CHECKS = ("replication", *dict.fromkeys(check for check, _ in _RISKS.values()))

log = logging.getLogger("coordinator.worker")


class UnsafeTopics(CoordinatorError):
    """The topics' settings could lose records, so a worker refuses to start."""


class TopicDescription(NamedTuple):
    topic: Topic
    name: str
    partitions: list[dict[str, Any]]
    """Each has its `partition`, `leader`, `replicas` and `isr`."""
    settings: dict[str, str]
    """The settings that the Kafka service reports. A managed one may hide some."""

    @property
    def is_redpanda(self) -> bool:
        return any(key.startswith("redpanda.") for key in self.settings)

    def needed_in_sync(self, replicas: int) -> int:
        """Return how many replicas a write needs: the topic's setting, or else a majority."""
        reported = None if self.is_redpanda else _number(self.settings.get("min.insync.replicas"))
        return reported or replicas // 2 + 1


class UnsafeSetting(NamedTuple):
    check: str
    topic: str
    problem: str
    remedy: str
    known: bool = True
    """False if the service does not report the setting, so that it may or may not be safe."""


async def describe(kafka: KafkaSettings, topics: Iterable[Topic]) -> list[TopicDescription]:
    names = {topic_name(kafka, topic): topic for topic in topics}
    async with admin(kafka) as client:
        [answer] = await client.describe_configs(
            [ConfigResource(ConfigResourceType.TOPIC, name) for name in names]
        )
        # All of them, because asking for one by name may make Kafka create it.
        layouts = {each["topic"]: each["partitions"] for each in await client.describe_topics()}
    found = []
    for code, _, _, name, entries in sorted(answer.resources, key=lambda resource: resource[3]):
        if code and code != UnknownTopicOrPartitionError.errno:
            why = f"{for_code(code).__name__}; see `coordinator acl`"
            raise Unavailable("kafka", f"Kafka does not show the settings of {name} ({why})")
        if code or not layouts.get(name):
            raise Unavailable("kafka", f"Kafka has no topic {name}; `coordinator init` makes it")
        settings = {key: value for key, value, *_ in entries if value is not None}
        found.append(TopicDescription(names[name], name, layouts[name], settings))
    return found


def unsafe_settings(described: TopicDescription) -> Iterator[UnsafeSetting]:
    name, copies = described.name, min(len(each["replicas"]) for each in described.partitions)
    if copies < SAFE_REPLICATION:
        remedy = f"give it {SAFE_REPLICATION} replicas with kafka-reassign-partitions.sh"
        yield UnsafeSetting("replication", name, f"the replication factor is {copies}", remedy)
    for key, wanted in _wanted(described).items():
        (check, risk), actual = _RISKS[key], described.settings.get(key)
        if actual is None:
            problem = f"the service does not report {key}, so it is not known whether {risk}"
            remedy = f"ask its provider whether it behaves as with {key}={wanted}"
            yield UnsafeSetting(check, name, problem, remedy, known=False)
        elif not _is_acceptable(key, actual, wanted):
            remedy = f"kafka-configs.sh --alter --topic TOPIC --add-config {key}={wanted}"
            yield UnsafeSetting(check, name, f"{key} is {printable(actual)}, so {risk}", remedy)


def _wanted(described: TopicDescription) -> dict[str, str]:
    wanted = topic_settings(described.topic, SAFE_REPLICATION)
    if described.topic is Topic.REQUESTS:  # how long to keep these is the operator's choice
        del wanted["retention.ms"]
    if described.is_redpanda:
        wanted = {key: value for key, value in wanted.items() if key not in _IMPLIED_BY_RAFT}
    if "write.caching" in described.settings:
        wanted["write.caching"] = "false"
    return wanted


def _is_acceptable(key: str, actual: str, wanted: str) -> bool:
    if actual == wanted or actual in _ALSO_SAFE.get(key, ()):
        return True
    have, need = _number(actual), _number(wanted)
    if have is None or need is None:
        return False
    if key == "max.message.bytes":
        need = min(need, LEAST_RECORD_LIMIT)
    return (key.startswith("retention.") and have < 0) or 0 <= need <= have


def _number(text: str | None) -> int | None:
    return int(text) if text and re.fullmatch(r"-?[0-9]{1,20}", text) else None


async def require_safe(kafka: KafkaSettings) -> None:
    """Raise `UnsafeTopics` if a worker's topics are unsafe, and log any setting that is hidden."""
    described = await describe(kafka, WORKER_TOPICS)
    every = [setting for each in described for setting in unsafe_settings(each)]
    for problem in dict.fromkeys(setting.problem for setting in every if not setting.known):
        log.warning("Kafka: %s", problem)
    if found := [setting for setting in every if setting.known]:
        first = next((each for each in found if each.topic.endswith(f".{Topic.LOG}")), found[0])
        more = f", and {len(found) - 1} more" if len(found) > 1 else ""
        raise UnsafeTopics(
            f"unsafe topic settings: in {first.topic}, {first.problem}{more}. `coordinator doctor` "
            "says how to fix them. If this is a development stack, set development = true, or "
            "pass --development to `serve`"
        )
