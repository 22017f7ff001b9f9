"""Spread the cells over the workers with a Kafka consumer group.

The assignment is only a hint about who should lead; the log decides who does. No command passes
through a Faust agent or table, because an agent that raises has its message committed and skipped,
topics have no priority, and Faust's transactions do not fence a writer by its input partition.
"""

import asyncio
from collections.abc import Callable
from typing import Any

import faust

from coordinator.config import KafkaSettings
from coordinator.ops.provision.topics import workers_group
from coordinator.transport.kafka.bus import topic_name
from coordinator.transport.ports import Topic
from streams.membership import make_app, stay_in_group


async def follow_assignment(
    kafka: KafkaSettings, assigned: Callable[[set[int]], None], leave: asyncio.Event
) -> None:
    """Call `assigned` with this worker's partitions after each rebalance, until `leave` is set."""

    async def subscribe(stream: Any) -> None:
        """Discard messages. Faust joins the group only for topics that an agent reads."""
        async for _ in stream:
            pass

    def app() -> faust.App:
        created = make_app(kafka, workers_group(kafka), assigned)
        created.agent(created.topic(topic_name(kafka, Topic.CELLS), value_serializer="raw"))(
            subscribe
        )
        return created

    await stay_in_group(app, leave)
