"""Stay subscribed to a channel, and publish while that lasts."""

import asyncio
from collections.abc import Callable

from coordinator.errors import Unavailable
from coordinator.tasks import background
from coordinator.transport.connection import Connection
from coordinator.transport.ports import Channel, Subscription

FIRST_RETRY_S = 0.5
LONGEST_RETRY_S = 10.0
MESSAGES_PER_TURN = 32
"""After this many, other tasks get a turn, so that a flood cannot hold up a heartbeat."""


class PushLink:
    """Whatever it carries also has a route through Kafka, so its failures cost only time."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._subscription: Subscription | None = None
        self._dropped = asyncio.Event()

    @property
    def is_up(self) -> bool:
        return self._subscription is not None

    def send(self, channel: Channel, data: bytes) -> None:
        if self._subscription is not None:
            self._subscription.publish(channel, data)

    def drop(self) -> None:
        """Unsubscribe, and subscribe again after a pause."""
        self._dropped.set()

    async def run(self, channel: Callable[[], Channel], receive: Callable[[bytes], object]) -> None:
        """Pass each message to `receive`, through any outage, until cancelled."""
        connection, clock, pause_s = self._connection, self._connection.clock, FIRST_RETRY_S
        while connection.pubsub is not None:
            began = clock.now()
            self._dropped.clear()
            try:
                async with connection.pubsub.subscribe(channel()) as subscription:
                    self._subscription = subscription
                    async with background(self._read(subscription, receive)):
                        await self._dropped.wait()
            except Unavailable as error:
                if self.is_up or pause_s == FIRST_RETRY_S:
                    connection.log.info("messages go through Kafka alone for now: %s", error)
            finally:
                self._subscription = None
            pause_s = FIRST_RETRY_S if clock.now() - began > LONGEST_RETRY_S else pause_s
            await clock.sleep(pause_s)
            pause_s = min(2 * pause_s, LONGEST_RETRY_S)

    async def _read(self, subscription: Subscription, receive: Callable[[bytes], object]) -> None:
        while True:
            for _ in range(MESSAGES_PER_TURN):
                receive(await subscription.receive())
            await asyncio.sleep(0)
