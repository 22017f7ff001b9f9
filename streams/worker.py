"""Run a worker: lead the cells that the consumer group assigns, and stand by for the rest.

The assignment is only a hint about who should lead; the log decides who does. No command passes
through a Faust agent or table, because an agent that raises has its message committed and skipped,
topics have no priority, and Faust's transactions do not fence a writer by its input partition.
"""

import asyncio
import os
import socket
from collections.abc import Callable, Collection
from contextlib import AsyncExitStack, aclosing
from functools import partial
from typing import Any

from coordinator.cell_log import log
from coordinator.clock import SystemClock
from coordinator.config import Config, KafkaSettings
from coordinator.errors import Unavailable
from coordinator.ops.provision.topic_checks import require_safe
from coordinator.ops.provision.workers import workers_group
from coordinator.protocol.keys import PublicKey
from coordinator.tasks import background
from coordinator.transport.kafka.bus import KafkaBus
from coordinator.transport.ports import Topic
from coordinator.transport.redis.pubsub import RedisPubSub
from coordinator.transport.redis.writer import RedisProjection
from coordinator.worker.context import WorkerContext
from coordinator.worker.runner import CellRunner
from streams.membership import assigning_only, make_app, stay_in_group

RETRY_S = 1.0


async def _wait_for_safe_topics(kafka: KafkaSettings, stop: asyncio.Event) -> bool:
    """Check the topics once Kafka answers. Return False if `stop` is set first.

    Raise `UnsafeTopics` if their settings could lose records.
    """
    last_logged = None
    while not stop.is_set():
        try:
            await require_safe(kafka)
            return True
        except Unavailable as error:
            if last_logged != (last_logged := str(error)):
                log.warning("%s; retrying", error)
        await SystemClock().wait(stop, RETRY_S)
    return False


async def _discard(stream: Any) -> None:
    """Read and drop messages. Faust joins the group only for topics that an agent reads."""
    async for _ in stream:
        pass


async def serve(
    config: Config,
    stop: asyncio.Event,
    joined: Callable[[], object],
    checks: dict[str, Callable[[], bool]],
    only: Collection[str] = (),
) -> dict[str, str | None]:
    """Run until `stop` is set, hand the cells over, and return why each halted, or None.

    Add each cell's readiness check to `checks`, and call `joined` after each rebalance. With
    `only`, serve just those cells, in a group with the workers that serve the same ones.
    """
    kafka, key, name = config.kafka, config.key("cell"), f"{socket.gethostname()}:{os.getpid()}"
    cells = {cell: config.cells[cell] for cell in sorted(only)} or config.cells
    # In a subset's group, each partition stands for the cell at that place in the subset.
    places = {cell: place for place, cell in enumerate(cells)} if only else cells
    if not config.development and not await _wait_for_safe_topics(config.kafka, stop):
        return {}
    async with AsyncExitStack() as stack:
        bus = await stack.enter_async_context(aclosing(KafkaBus(config.kafka)))
        projections = {
            cell: await stack.enter_async_context(aclosing(RedisProjection(config.redis, cell)))
            for cell in cells
        }
        runners = [
            CellRunner(
                WorkerContext(
                    cell=cell,
                    partition=partition,
                    root=config.root,
                    bus=bus,
                    projection=projections[cell],
                    pubsub=RedisPubSub(config.redis, projections[cell]),
                    clock=SystemClock(),
                    roots=config.roots,
                    snapshot_keys=tuple(map(PublicKey.parse, config.snapshot_keys)),
                    worker=name,
                    key=key,
                    timing=config.timing,
                    snapshot_events=config.worker.snapshot_events,
                )
            )
            for cell, partition in cells.items()
        ]

        for runner in runners:
            checks[f"cell {runner.context.cell}"] = partial(getattr, runner, "ready")

        def assigned(partitions: set[int]) -> None:
            for runner in runners:
                runner.control.assign(places[runner.context.cell] in partitions)
            mine = [runner.context.cell for runner in runners if runner.control.assigned]
            log.info("assigned cells: %s", ", ".join(mine) or "none")
            joined()

        async def join_once_loaded() -> None:
            # A leader resigns as soon as its cell is reassigned, and a large one is slow to load.
            for runner in runners:
                await runner.control.warm.wait()
            more: dict[str, Any] = {"PartitionAssignor": assigning_only(len(cells))} if only else {}
            member = kafka, workers_group(kafka, only and cells), Topic.CELLS, _discard, assigned
            app = partial(make_app, *member, **more)
            await stay_in_group(app, leave)

        log.info("worker %s is serving cells: %s", name, ", ".join(cells))
        leave = asyncio.Event()
        async with asyncio.TaskGroup() as group:
            group.create_task(join_once_loaded())
            async with background(*(runner.run() for runner in runners)):
                await stop.wait()
                await asyncio.gather(*(runner.hand_over() for runner in runners))
            leave.set()
            for runner in runners:
                runner.control.warm.set()  # in case one was stopped before it began
    return {runner.context.cell: runner.halted for runner in runners}
