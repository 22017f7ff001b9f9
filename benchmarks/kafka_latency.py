"""A bare Kafka round trip: one small record, flushed, from its writer to a waiting reader."""

from benchmarks.loads import one_at_a_time
from benchmarks.servers import BenchServers
from coordinator.config import KafkaSettings
from coordinator.ops.provision.topics import create_topics
from coordinator.transport.kafka.bus import KafkaBus
from coordinator.transport.ports import Message, Topic

RECORD = bytes(400)


async def round_trips(servers: BenchServers, hops: int, seconds: float) -> list[float]:
    """Time `hops` round trips in a row, with nothing signed, decoded or decided."""
    settings = KafkaSettings(bootstrap=servers.kafka, prefix="floor")
    await create_topics(settings, cells=1, shared_partitions=1, replication=1, only=[Topic.LOG])
    bus = KafkaBus(settings)
    try:
        _, end = await bus.bounds(Topic.LOG, 0)
        async with bus.reader(Topic.LOG, 0, end) as reader, bus.writer() as writer:

            async def relay() -> None:
                for _ in range(hops):
                    await writer.send([Message(Topic.LOG, 0, RECORD)])
                    await reader.read(settings.timeout_ms / 1000)
                    await reader.read(0)  # opens the next poll

            return await one_at_a_time(seconds, relay)
    finally:
        await bus.aclose()
