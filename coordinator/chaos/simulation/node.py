"""One simulated process's view of the network, as its `Bus`, `Projection` and `PubSub`."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any

from coordinator.chaos.runtimes import RecordingRuntimes
from coordinator.chaos.simulation.network import NEVER, Listener, Network
from coordinator.chaos.simulation.process import SimProcess
from coordinator.errors import Fenced, InvalidInput, Unavailable
from coordinator.protocol.codec import decode, peek
from coordinator.protocol.directives import Notice
from coordinator.protocol.frames import Frame
from coordinator.testing.servers import partitions_of
from coordinator.testing.store import MemoryStore, StoreClient, T
from coordinator.transport.ports import (
    AnyTopic,
    Channel,
    InPool,
    Message,
    PoolTopic,
    Record,
    Topic,
    kind_of,
)

FETCH_AGAIN_S = 0.5
PROBE_S = 4.0


class SimNode(StoreClient):
    def __init__(self, network: Network, process: SimProcess) -> None:
        self.network, self.process = network, process
        self.loses: Callable[[Notice], bool] | None = None
        """Which notices vanish on their way to this process, by any route."""

    @asynccontextmanager
    async def reader(
        self, topic: AnyTopic, partition: int, offset: int
    ) -> AsyncIterator["_SimReader"]:
        yield _SimReader(self, topic, partition, offset)

    @asynccontextmanager
    async def writer(self) -> AsyncIterator["SimNode"]:
        yield self

    @asynccontextmanager
    async def subscribe(self, channel: Channel) -> AsyncIterator["_SimSubscription"]:
        await self.checkpoint()
        self.network.listeners[channel].append(listener := Listener(self.process))
        try:
            yield _SimSubscription(self, listener, of_notices=channel.replica is not None)
        finally:
            self.network.listeners[channel].remove(listener)

    async def send(self, messages: Sequence[Message]) -> list[int]:
        if not messages:
            return []
        # A crash can fall between the messages of one send.
        cut = self.network.random.randrange(len(messages)) if self.process.countdown else 0
        first = await self.send_at_once(messages[:cut]) if cut else []
        return first + await self.send_at_once(messages[cut:])

    async def send_at_once(self, messages: Sequence[Message]) -> list[int]:
        append = self.network.append
        return await self._effect("kafka", messages[0].topic, lambda: [*map(append, messages)])

    async def bounds(self, topic: AnyTopic, partition: int) -> tuple[int, int]:
        held = self.network.topics[topic, partition]
        exchange = self.network.exchange
        return await exchange(self.process, "kafka", topic, lambda: (held.first, held.end))

    async def offset_at(self, topic: AnyTopic, partition: int, at_ms: int) -> int:
        held, exchange = self.network.topics[topic, partition], self.network.exchange
        return await exchange(self.process, "kafka", topic, lambda: held.offset_at(at_ms))

    async def partitions(self, topic: AnyTopic) -> int:
        return partitions_of(topic, self.network.pool_topics)

    async def pool_topics(self, cell: str) -> list[PoolTopic]:
        return list(self.network.pool_topics)

    async def create(self, topic: PoolTopic) -> None:
        await self._effect("kafka", topic, lambda: self.network.pool_topics.setdefault(topic))

    async def trim(self, topic: AnyTopic, partition: int, before: int) -> None:
        held = self.network.topics[topic, partition]
        await self._effect("kafka", topic, lambda: held.trim(before))

    async def notices(self, replica: InPool[str], applied: int) -> list[bytes]:
        return [data for data in await super().notices(replica, applied) if self.passes(data)]

    async def call(self, runtimes: RecordingRuntimes, *message: Any) -> Any:
        try:
            return await self._effect("runtime", None, lambda: runtimes.answer(*message))
        except Unavailable as error:
            raise Fenced(str(error)) from None

    def passes(self, data: bytes) -> bool:
        with suppress(InvalidInput):  # a forgery is for its recipient to refuse
            if self.loses is not None and not peek((frame := decode(Frame, data)).body, "cipher"):
                return not self.loses(frame.read(Notice))
        return True

    async def _call(self, operation: Callable[[MemoryStore], T], writes: bool = False) -> T:
        network = self.network
        if writes:
            return await self._effect("redis", None, lambda: operation(network.store))
        return await network.exchange(self.process, "redis", None, lambda: operation(network.store))

    async def _effect(self, server: str, topic: AnyTopic | None, effect: Callable[[], T]) -> T:
        await self.process.fault_point()
        result = await self.network.exchange(self.process, server, topic, effect)
        await self.process.fault_point()
        return result


class _SimSubscription:
    def __init__(self, node: SimNode, listener: Listener, of_notices: bool) -> None:
        self._node, self._listener, self._of_notices = node, listener, of_notices

    async def receive(self) -> bytes:
        node, listener = self._node, self._listener
        while True:
            while not listener.arrived:
                listener.grown.clear()
                await node.process.clock.sleep_until_set(listener.grown, PROBE_S)
                if not listener.arrived:
                    await node.checkpoint()  # it raises if Redis cannot be reached
            data = listener.arrived.popleft()
            if not self._of_notices or node.passes(data):
                return data

    def publish(self, channel: Channel, data: bytes) -> None:
        self._node.network.publish(self._node.process, channel, data)


class _SimReader:
    def __init__(self, node: SimNode, topic: AnyTopic, partition: int, offset: int) -> None:
        self._new_node, self._topic = node, topic
        self._partition = node.network.topics[topic, partition]
        self._fetch: tuple[float, int] | None = None
        """When the answer to the fetch that is under way arrives, and where its records end."""
        self.position = offset

    async def read(self, wait_s: float) -> list[Record]:
        node, partition = self._new_node, self._partition
        network, clock, now = node.network, node.process.clock, node.network.loop.time
        give_up = now() + wait_s
        while self._fetch is None or self._fetch[0] > now():
            if (left_s := give_up - now()) <= 0:
                return []
            if self._fetch is not None:
                await clock.sleep(min(self._fetch[0] - now(), left_s))
            elif self.position == partition.end:
                await clock.wait(partition.grown, left_s)
            else:
                faults = network.faults_on(node.process, "kafka", self._topic, "down")
                if (transit_s := network.transit_s(faults)) == NEVER or node.process.dead:
                    await clock.sleep(min(FETCH_AGAIN_S, left_s))
                else:
                    self._fetch = now() + transit_s, partition.end
        (_, end), self._fetch = self._fetch, None
        found = partition.read(self.position, end)
        self.position += len(found)
        if kind_of(self._topic) is Topic.OWNERSHIP:
            return [record for record in found if node.passes(record.value)]
        return found
