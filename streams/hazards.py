"""Topic settings under which Kafka could lose or refuse what the guarantees rest on."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType
from aiokafka.errors import UnknownTopicOrPartitionError, for_code

from coordinator.config import KafkaSettings
from coordinator.errors import CoordinatorError, Unavailable
from coordinator.transport.kafka import admin, topic_name
from coordinator.transport.ports import Topic
from streams.topics import SAFE_REPLICATION, topic_settings

_RISKS = {
    "min.insync.replicas": ("in-sync replicas", "one broker's loss can lose acknowledged records"),
    "unclean.leader.election.enable": ("unclean election", "a new leader may lack records"),
    "retention.ms": ("retention", "Kafka deletes records that are still needed"),
    "retention.bytes": ("retention", "Kafka deletes records that are still needed"),
    "cleanup.policy": ("compaction", "Kafka drops some records and refuses others"),
    "max.message.bytes": ("record format", "a large record is refused, and stalls the cell"),
    "compression.type": ("record format", "a record in an unknown codec stalls its reader"),
    "message.timestamp.type": ("record format", "a sender's clock moves retention"),
}
CHECKS = ("replication", *dict.fromkeys(check for check, _ in _RISKS.values()))


class Unsafe(CoordinatorError):
    """A worker will not serve from these topics."""


class Described(NamedTuple):
    topic: Topic
    name: str
    partitions: list[dict[str, Any]]
    """Each has its `partition`, `leader`, `replicas` and `isr`."""
    settings: dict[str, str]


class Hazard(NamedTuple):
    check: str
    topic: str
    problem: str
    remedy: str


async def describe(kafka: KafkaSettings, topics: Iterable[Topic]) -> list[Described]:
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
        settings = {key: value for key, value, *_ in entries}
        found.append(Described(names[name], name, layouts[name], settings))
    return found


def hazards(described: Described) -> Iterator[Hazard]:
    name, copies = described.name, min(len(each["replicas"]) for each in described.partitions)
    if copies < SAFE_REPLICATION:
        remedy = f"give it {SAFE_REPLICATION} replicas with kafka-reassign-partitions.sh"
        yield Hazard("replication", name, f"the replication factor is {copies}", remedy)
    for key, wanted in topic_settings(described.topic, SAFE_REPLICATION).items():
        if not _will_do(key, actual := described.settings.get(key), wanted):
            check, risk = _RISKS[key]
            remedy = f"kafka-configs.sh --alter --topic TOPIC --add-config {key}={wanted}"
            yield Hazard(check, name, f"{key} is {actual}, so {risk}", remedy)


def _will_do(key: str, actual: str | None, wanted: str) -> bool:
    if actual is None or not wanted.lstrip("-").isdecimal():
        return actual == wanted
    unlimited = key.startswith("retention.") and int(actual) < 0
    return unlimited or 0 <= int(wanted) <= int(actual)


async def require_safe(kafka: KafkaSettings) -> None:
    """For the topics that a worker uses."""
    described = await describe(kafka, (topic for topic in Topic if topic is not Topic.OCSF))
    if found := [hazard for each in described for hazard in hazards(each)]:
        first = next((each for each in found if each.topic.endswith(f".{Topic.LOG}")), found[0])
        more = f", and {len(found) - 1} more" if len(found) > 1 else ""
        raise Unsafe(
            f"unsafe topic settings: in {first.topic}, {first.problem}{more}. `coordinator doctor` "
            "says how to mend them. If this is a development stack, pass --development"
        )
