"""Send replies or notices to their topic, without ever holding up the log."""

import asyncio
from collections import deque
from collections.abc import Callable

from coordinator.errors import Unavailable
from coordinator.transport.ports import Message, Topic
from coordinator.worker.context import RETRY_S, WorkerContext

MAX_QUEUED = 16_384
MAX_PER_SEND = 1024
PARTITIONS_FRESH_S = 1.0
GATHER_S = 0.05
"""How long a message that has also been pushed may wait for others to share its append."""


class Publisher:
    """A bounded send queue. It may drop messages, as commands and directives are sent again."""

    def __init__(
        self, context: WorkerContext, topic: Topic, on_failure: Callable[[], None] = lambda: None
    ) -> None:
        self._context, self._topic, self._on_failure = context, topic, on_failure
        self._queue: deque[Message] = deque(maxlen=MAX_QUEUED)
        self._wake, self._urgent = asyncio.Event(), asyncio.Event()
        self._partitions, self._counted_at = 0, float("-inf")
        self.idle = asyncio.Event()
        self.idle.set()
        self.failing = False

    def publish(self, message: Message, may_wait: bool = False) -> None:
        self._queue.append(message)
        if not may_wait:
            self._urgent.set()
        self.idle.clear()
        self._wake.set()

    async def run(self) -> None:
        async with self._context.bus.writer() as writer:
            while True:
                await self._wake.wait()
                if not self._urgent.is_set():
                    await self._context.clock.sleep_until_set(self._urgent, GATHER_S)
                if len(self._queue) <= MAX_PER_SEND:
                    self._urgent.clear()
                some = [self._queue.popleft() for _ in range(min(len(self._queue), MAX_PER_SEND))]
                try:
                    await writer.send(await self._deliverable(some))
                    self.failing = False
                except Unavailable as error:
                    if not self.failing:
                        self._context.log.warning("%s: %s", self._topic, error)
                    self.failing = True
                    self._on_failure()
                    await self._context.clock.sleep(RETRY_S)
                if not self._queue:
                    self._wake.clear()
                    self.idle.set()

    async def _deliverable(self, messages: list[Message]) -> list[Message]:
        """Drop messages for partitions that do not exist, which would fail the whole send.

        Each recipient chooses its own partition, and may name any number.
        """
        now = self._context.clock.now()
        if (
            not all(map(self._has_partition, messages))
            and now - self._counted_at >= PARTITIONS_FRESH_S
        ):
            self._partitions = await self._context.bus.partitions(self._topic)
            self._counted_at = now
        return list(filter(self._has_partition, messages))

    def _has_partition(self, message: Message) -> bool:
        return message.topic is not self._topic or message.partition < self._partitions
