"""Bare appends to Kafka: small records, each flushed before it is acknowledged."""

from benchmarks.loads import one_at_a_time
from benchmarks.servers import BenchServers
from coordinator.config import KafkaSettings
from coordinator.ops.provision.topics import create_topics
from coordinator.transport.kafka.bus import KafkaBus
from coordinator.transport.ports import Message, Topic

RECORD = bytes(400)


async def appends(servers: BenchServers, count: int, seconds: float) -> list[float]:
    """Time `count` appends in a row, with nothing signed, decoded or decided."""
    settings = KafkaSettings(bootstrap=servers.kafka, prefix="floor")
    await create_topics(settings, cells=1, shared_partitions=1, replication=1, only=[Topic.LOG])
    bus = KafkaBus(settings)
    try:
        async with bus.writer() as writer:

            async def append() -> None:
                for _ in range(count):
                    await writer.send([Message(Topic.LOG, 0, RECORD)])

            return await one_at_a_time(seconds, append)
    finally:
        await bus.aclose()
