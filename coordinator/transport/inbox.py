"""Follow one partition of a topic that carries replies or notices, from its present end."""

from collections.abc import Callable

from coordinator.errors import Unavailable
from coordinator.transport.connection import Connection
from coordinator.transport.ports import AnyTopic, OutOfRange

RETRY_S = 0.1
LONGEST_RETRY_S = 1.0
WAIT_S = 60.0


class Inbox:
    def __init__(self, connection: Connection, topic: AnyTopic, choice: int | None = None) -> None:
        """The partition is `choice` modulo the topic's partitions, or else a random one."""
        self._connection, self._topic = connection, topic
        self._choice = int.from_bytes(connection.entropy(4)) if choice is None else choice
        self._offset: int | None = None
        self.partition = 0
        self.error: Unavailable | None = None
        """Why `follow` cannot read the topic at present."""

    @property
    def is_open(self) -> bool:
        return self._offset is not None

    async def open(self, from_start: bool = False) -> None:
        """Choose a partition and note its end. What is sent there from now on will be seen."""
        bus = self._connection.bus
        self.partition = self._choice % await bus.partitions(self._topic)
        first, end = await bus.bounds(self._topic, self.partition)
        self._offset = first if from_start else end

    async def follow(self, receive: Callable[[bytes | None, bytes], None]) -> None:
        """Pass each record's key and value to `receive`, through any outage, until cancelled.

        If it is not open, as when the topic does not exist yet, it reads the topic from its start.
        """
        bus, clock, pause_s = self._connection.bus, self._connection.clock, RETRY_S
        while not self.is_open:
            try:
                await self.open(from_start=True)
            except Unavailable as error:
                self.error = error
                await clock.sleep(pause_s := min(1.25 * pause_s, LONGEST_RETRY_S))
        offset = self._offset
        while True:
            try:
                if offset is None:
                    offset, _ = await bus.bounds(self._topic, self.partition)
                async with bus.reader(self._topic, self.partition, offset) as reader:
                    self.error = None
                    while True:
                        for record in await reader.read(WAIT_S):
                            receive(record.key, record.value)
                        offset = reader.position
            except OutOfRange:
                offset = None  # repeats are harmless, and lost messages are sent again
            except Unavailable as error:
                self.error = error
                await clock.sleep(RETRY_S)
