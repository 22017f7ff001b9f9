"""Push each notice, and write it to its pool's topic, which the leader creates when needed."""

import asyncio
from collections import deque
from collections.abc import Iterable

from coordinator.engine.leader.pushes import Pushes
from coordinator.engine.leader.signer import SignedNotice
from coordinator.errors import Unavailable
from coordinator.transport.ports import Channel, Message, PoolTopic, Topic
from coordinator.transport.push_link import PushLink
from coordinator.worker.context import RETRY_S, WorkerContext
from coordinator.worker.publisher import Publisher

OPENED_AT_ONCE = 8
MAX_HELD_PER_POOL = 256
LONGEST_PAUSE_S = 5.0


class NoticeRouter:
    """Holds a pool's notices until its topic is ready, so that one pool never delays another."""

    def __init__(self, context: WorkerContext, link: PushLink, pushes: Pushes) -> None:
        self._context, self._link, self._pushes = context, link, pushes
        self.publisher = Publisher(context, Topic.OWNERSHIP, on_failure=self._forget_topics)
        self._partitions: dict[str, int] = {}
        self._held: dict[str, deque[SignedNotice]] = {}
        """The pools whose topics are being opened."""
        self._wanted: asyncio.Queue[str] = asyncio.Queue()
        self._failing: set[str] = set()

    def prepare(self, pools: Iterable[str]) -> None:
        """Open these pools' topics. At level 1 this lets their replicas be ready for the move."""
        for pool in pools:
            if pool not in self._partitions and pool not in self._held:
                self._held[pool] = deque(maxlen=MAX_HELD_PER_POOL)
                self._wanted.put_nowait(pool)

    def publish(self, notices: list[SignedNotice]) -> None:
        for notice in notices:
            if notice.pool is not None:
                self._link.send(Channel(replica=(notice.pool, notice.replica)), notice.data)
        self._write(notices)

    def _write(self, notices: Iterable[SignedNotice]) -> None:
        for notice in notices:
            pool, key = notice.pool, notice.replica.encode()
            if pool is None:
                self.publisher.publish(Message(Topic.OWNERSHIP, notice.partition, notice.data, key))
            elif partitions := self._partitions.get(pool):
                topic = PoolTopic(self._context.cell, pool)
                message = Message(topic, notice.partition % partitions, notice.data, key)
                pushed = self._link.is_up and self._pushes.is_used_by(notice.key)
                self.publisher.publish(message, may_wait=pushed)
            else:
                self.prepare([pool])
                self._held[pool].append(notice)

    async def run(self) -> None:
        places = asyncio.Semaphore(OPENED_AT_ONCE)
        async with asyncio.TaskGroup() as group:
            group.create_task(self.publisher.run())
            while True:
                group.create_task(self._open(await self._wanted.get(), places))

    async def _open(self, pool: str, places: asyncio.Semaphore) -> None:
        context, pause_s, created = self._context, RETRY_S / 2, False
        topic = PoolTopic(context.cell, pool)
        while True:
            try:
                async with places:
                    if (partitions := await self._usable_partitions(topic)) is not None:
                        break
                    if not created:
                        await context.bus.create(topic)
                        created = True
                        continue
            except Unavailable as error:
                if not self._failing:
                    context.log.warning("cannot create the topic of pool %s: %s", pool, error)
                self._failing.add(pool)
            await context.clock.sleep(pause_s)
            pause_s = min(1.5 * pause_s, LONGEST_PAUSE_S if pool in self._failing else 1)
        self._failing.discard(pool)
        self._partitions[pool] = partitions
        self._write(self._held.pop(pool))

    async def _usable_partitions(self, topic: PoolTopic) -> int | None:
        try:
            return await self._context.bus.partitions(topic)
        except Unavailable:
            return None

    def _forget_topics(self) -> None:
        """Look each topic up again, since a deleted one would fail every later send."""
        self._partitions.clear()
