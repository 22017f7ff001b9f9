"""Create a deployment's topics, and wait until they can be used."""

import asyncio
from collections.abc import Iterable
from contextlib import aclosing

from aiokafka.admin import NewPartitions

from coordinator.config import KafkaSettings
from coordinator.errors import InvalidInput, Unavailable
from coordinator.transport.kafka.bus import KafkaBus, admin
from coordinator.transport.kafka.topics import create, topic_name
from coordinator.transport.ports import CELL_TOPICS, AnyTopic, Topic

SHARED_PARTITIONS = 16
SAFE_REPLICATION = 3
READY_S = 30.0
POLL_S = 0.05


async def create_topics(
    kafka: KafkaSettings,
    *,
    cells: int,
    shared_partitions: int,
    replication: int,
    only: Iterable[Topic] = Topic,
) -> None:
    """Make what is missing. An existing topic gains partitions, and keeps its settings."""
    wanted: dict[AnyTopic, int] = {
        topic: cells if topic in CELL_TOPICS else shared_partitions for topic in only
    }
    async with admin(kafka) as client:
        brokers = len((await client.describe_cluster())["brokers"])
        if brokers < replication:
            raise InvalidInput(
                f"replication {replication} needs as many brokers, and Kafka has {brokers}; "
                "for development only, pass --replication 1"
            )
        await create(client, kafka, wanted, replication)
    async with aclosing(KafkaBus(kafka)) as bus:
        for topic, count in wanted.items():
            await _until_ready(bus, topic, 0)
            if topic is Topic.REQUESTS:  # with more, a sandbox's earlier records would not be found
                count = await bus.partitions(topic)
            if await bus.partitions(topic) < count:
                async with admin(kafka) as client:
                    await client.create_partitions({topic_name(kafka, topic): NewPartitions(count)})
            await _until_ready(bus, topic, count - 1)


async def _until_ready(bus: KafkaBus, topic: AnyTopic, partition: int) -> None:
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
