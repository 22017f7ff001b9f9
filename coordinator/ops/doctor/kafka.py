"""Check the Kafka brokers, and the partitions and settings of the deployment's topics."""

from collections import defaultdict
from collections.abc import AsyncIterator, Iterator, Sequence

from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType

from coordinator.config import Config
from coordinator.ops.doctor.findings import Finding, Status
from coordinator.ops.provision import topic_checks
from coordinator.ops.provision.topic_checks import TopicDescription
from coordinator.protocol.timing import CLAIM_MS
from coordinator.transport.kafka.bus import admin
from coordinator.transport.kafka.options import ConnectionRefused, connection_options, dial
from coordinator.transport.ports import CELL_TOPICS, Topic

SESSION_TIMEOUT = "broker.session.timeout.ms"


async def examine(config: Config) -> AsyncIterator[Finding]:
    kafka, reachable = config.kafka, []
    async with admin(kafka) as client:
        brokers = (await client.describe_cluster())["brokers"]
    yield Finding("Kafka", "ok", f"{kafka.bootstrap} answers, and names {len(brokers)} brokers")
    for broker in brokers:
        try:
            (await dial((broker["host"], broker["port"]), connection_options(kafka))).close()
            reachable.append(broker["node_id"])
        except ConnectionRefused as error:
            message = "broker {node_id} is advertised at {host}:{port}".format_map(broker)
            remedy = "start it, or make its advertised.listeners reachable from here"
            yield Finding("Kafka", "fail", f"{message}: {error}", remedy)
    topics = await topic_checks.describe(kafka, Topic)
    for finding in (*partitions(topics, config), *_settings(topics, config.development)):
        yield finding
    if len(brokers) > 1 and reachable:
        yield await _check_session_timeout(config, reachable[0])


def partitions(topics: Sequence[TopicDescription], config: Config) -> Iterator[Finding]:
    found: defaultdict[tuple[Status, str, str], list[str]] = defaultdict(list)
    bring_back = "bring back the missing brokers, and wait for them to catch up"
    for described in topics:
        topic, name, layout, _ = described
        if topic in CELL_TOPICS and len(layout) <= max(config.cells.values()):
            found["fail", "a cell has no partition", "run `coordinator init` again"].append(name)
        needed = described.needed_in_sync(max(len(each["replicas"]) for each in layout))
        if any(each["leader"] < 0 or len(each["isr"]) < needed for each in layout):
            found["fail", "too few replicas are in sync to write", bring_back].append(name)
        elif any(len(each["isr"]) < len(each["replicas"]) for each in layout):
            found["warn", "a replica is out of sync", bring_back].append(name)
        elif any(1 < len(each["replicas"]) <= needed for each in layout):
            remedy = "keep min.insync.replicas below the replication factor"
            found["warn", "the loss of one broker stops writes", remedy].append(name)
    for (status, problem, remedy), names in found.items():
        yield Finding("partitions", status, f"{problem}: {_listed(names, topics)}", remedy)
    if not found:
        yield Finding("partitions", "ok", "each has a leader, and all of its replicas in sync")


def _settings(topics: Sequence[TopicDescription], development: bool) -> Iterator[Finding]:
    topics_by_problem: defaultdict[tuple[str, str, str, bool], list[str]] = defaultdict(list)
    for setting in (setting for each in topics for setting in topic_checks.unsafe_settings(each)):
        key = setting.check, setting.problem, setting.remedy, setting.known
        topics_by_problem[key].append(setting.topic)
    for check in topic_checks.CHECKS:
        own = {key: names for key, names in topics_by_problem.items() if key[0] == check}
        for (_, problem, remedy, known), names in own.items():
            remedy = remedy.replace("TOPIC", names[0]) if len(names) == 1 else remedy
            status: Status = "fail" if known and not development else "warn"
            yield Finding(check, status, f"{problem}: {_listed(names, topics)}", remedy)
        if not own:
            yield Finding(check, "ok", "every topic's setting is safe")


def _listed(names: Sequence[str], topics: Sequence[TopicDescription]) -> str:
    return "every topic" if len(names) == len(topics) else ", ".join(names)


async def _check_session_timeout(config: Config, node: int) -> Finding:
    """Check that Kafka replaces a lost broker before leases run out.

    The controllers' value is the one that counts, and this can read only a broker's.
    """
    async with admin(config.kafka) as client:
        wanted = ConfigResource(ConfigResourceType.BROKER, str(node), {SESSION_TIMEOUT: None})
        [answer] = await client.describe_configs([wanted])
    reported = {key: value for *_, entries in answer.resources for key, value, *_ in entries}
    if not (session_ms := reported.get(SESSION_TIMEOUT) or "").isdecimal():
        return Finding("timing", "warn", f"Kafka hides {SESSION_TIMEOUT}", "check it by hand")
    room_ms = config.timing.lease_ms - config.timing.silence_ms - CLAIM_MS
    message = f"a lost broker is fenced after {session_ms} ms, and a lease has room for {room_ms}"
    if int(session_ms) < room_ms:
        return Finding("timing", "ok", message)
    return Finding("timing", "warn", message, f"lower {SESSION_TIMEOUT}, or raise timing.lease_ms")
