"""Follow one partition of the `replies` or `ownership` topic, from its present end."""

from collections.abc import Callable

from coordinator.errors import Unavailable
from coordinator.transport.connection import Connection
from coordinator.transport.ports import OutOfRange, Topic

RETRY_S = 0.1
WAIT_S = 60.0


class Inbox:
    def __init__(self, connection: Connection, topic: Topic) -> None:
        self._connection, self._topic = connection, topic
        self._offset: int | None = None
        self.partition = 0

    async def open(self) -> None:
        """Choose a partition and note its end. What is sent there from now on will be seen."""
        bus = self._connection.bus
        choice = int.from_bytes(self._connection.entropy(4))
        self.partition = choice % await bus.partitions(self._topic)
        _, self._offset = await bus.bounds(self._topic, self.partition)

    async def follow(self, receive: Callable[[bytes | None, bytes], None]) -> None:
        """Pass each record's key and value to `receive`, through any outage, until cancelled."""
        bus = self._connection.bus
        while True:
            try:
                if self._offset is None:
                    self._offset, _ = await bus.bounds(self._topic, self.partition)
                async with bus.reader(self._topic, self.partition, self._offset) as reader:
                    while True:
                        for record in await reader.read(WAIT_S):
                            receive(record.key, record.value)
                        self._offset = reader.position
            except OutOfRange:
                self._offset = None  # repeats are harmless, and lost messages are sent again
            except Unavailable:
                await self._connection.clock.sleep(RETRY_S)
