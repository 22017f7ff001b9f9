"""The routes between processes and servers, and what can go wrong on them."""

import asyncio
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Set
from contextvars import Context
from dataclasses import dataclass, field
from itertools import chain
from random import Random
from typing import Literal, TypeVar

from coordinator.chaos.checker.history import LogRecord
from coordinator.chaos.simulation.loop import VirtualLoop
from coordinator.chaos.simulation.process import SimProcess, VirtualClock
from coordinator.errors import Fenced, Unavailable
from coordinator.testing.servers import Partition
from coordinator.testing.store import MemoryStore
from coordinator.transport.ports import (
    SHARED_TOPICS,
    AnyTopic,
    Channel,
    Message,
    PoolTopic,
    Topic,
    kind_of,
)

T = TypeVar("T")
Direction = Literal["up", "down"]

LATENCY_S = 0.002
TIMEOUT_S = {"kafka": 5.0, "redis": 2.0, "runtime": 5.0}
REFUSAL_S = 0.3
NEVER = float("inf")


@dataclass(eq=False)
class NetworkFault:
    """What happens to the traffic that matches. An empty set matches everything."""

    process: SimProcess | None = None
    servers: Set[str] = frozenset()
    topics: Set[Topic] = frozenset()
    directions: Set[Direction] = frozenset()
    loss: float = 0.0
    delay_s: float = 0.0
    jitter_s: float = 0.0
    repeats: float = 0.0
    repeat_within_s: float = 0.0
    refuses: bool = False
    hits: int = 0


@dataclass(eq=False)
class Listener:
    """One process's subscription to a channel."""

    process: SimProcess
    arrived: deque[bytes] = field(default_factory=deque)
    grown: asyncio.Event = field(default_factory=asyncio.Event)

    def deliver(self, data: bytes) -> None:
        self.arrived.append(data)
        self.grown.set()


class Network:
    def __init__(self, loop: VirtualLoop, random: Random) -> None:
        self.loop, self.random = loop, random
        self.topics: defaultdict[tuple[AnyTopic, int], Partition] = defaultdict(Partition)
        self.pool_topics: dict[PoolTopic, None] = {}
        self.clock = VirtualClock(loop)
        """The brokers' clock, which stamps each record."""
        self.store = MemoryStore()
        self.log: list[LogRecord] = []
        self.shared: list[bytes] = []
        self.lanes: list[bytes] = []
        self.listeners: defaultdict[Channel, list[Listener]] = defaultdict(list)
        self.pushed: list[tuple[Channel, bytes]] = []
        """All that Redis has been given to push, which a fault may send again."""
        self.faults: list[NetworkFault] = []
        self.quiet_at = 0.0
        """When the last message that is under way will have arrived."""
        self.counts: Counter[str] = Counter()
        self._outside = Context()

    def append(self, message: Message) -> int:
        partition = self.topics[message.topic, message.partition]
        offset = partition.append(message.value, message.key, self.clock.wall_ms())
        if message.topic is Topic.LOG:
            self.log.append(LogRecord(offset, message.value, self.loop.time()))
        elif message.topic in SHARED_TOPICS:
            self.shared.append(message.value)
        elif message.topic in (Topic.COMMANDS, Topic.REVOCATIONS):
            self.lanes.append(message.value)
        return offset

    def publish(self, process: SimProcess, channel: Channel, data: bytes) -> None:
        def land() -> None:
            self.pushed.append((channel, data))
            self.push(channel, data)

        if not process.dead:
            self._after(self._push_transit_s(process, "up"), land)

    def push(self, channel: Channel, data: bytes, copies: int = 1) -> int:
        """Send from Redis to the channel's listeners, and return how many it has."""
        for listener in self.listeners[channel]:
            transit_s = self._push_transit_s(listener.process, "down")
            for _ in range(copies):
                self._after(transit_s, listener.deliver, data)
        return len(self.listeners[channel])

    def _push_transit_s(self, process: SimProcess, way: Direction) -> float:
        on_both = (self.faults_on(process, server, None, way) for server in ("redis", "pushes"))
        return self.transit_s(list(dict.fromkeys(chain(*on_both))))

    def faults_on(
        self, process: SimProcess, server: str, topic: AnyTopic | None, direction: Direction
    ) -> list[NetworkFault]:
        return [
            net_fault
            for net_fault in self.faults
            if net_fault.process in (None, process)
            and (not net_fault.servers or server in net_fault.servers)
            and (not net_fault.topics or (topic and kind_of(topic) in net_fault.topics))
            and (not net_fault.directions or direction in net_fault.directions)
        ]

    def transit_s(self, faults: list[NetworkFault]) -> float:
        random = self.random.random
        seconds = LATENCY_S * (0.25 + random() ** 3 * 3)
        for net_fault in faults:
            net_fault.hits += 1
            if net_fault.refuses or random() < net_fault.loss:
                return NEVER
            seconds += net_fault.delay_s + net_fault.jitter_s * random() ** 2
        self.quiet_at = max(self.quiet_at, self.loop.time() + seconds)
        return seconds

    async def exchange(
        self, process: SimProcess, server: str, topic: AnyTopic | None, effect: Callable[[], T]
    ) -> T:
        """Deliver a request and its answer. The request lands even if its sender has died."""
        ups, downs = (self.faults_on(process, server, topic, way) for way in _BOTH)
        there_s, back_s = NEVER if process.dead else self.transit_s(ups), self.transit_s(downs)
        answer: asyncio.Future[T | Exception] = self.loop.create_future()

        def settle(result: T | Exception) -> None:
            if not answer.done():
                answer.set_result(result)

        def land() -> None:
            if answer.done() and topic is Topic.LOG and not answer.cancelled():
                self.counts["request to the log that landed late"] += 1
            try:
                self._after(back_s, settle, effect())
            except Fenced as refusal:
                self._after(back_s, settle, refusal)

        self._after(there_s, land)
        for net_fault in ups:
            if self.random.random() < net_fault.repeats and there_s != NEVER:
                again_s = there_s + self.random.uniform(0, net_fault.repeat_within_s)
                self.quiet_at = max(self.quiet_at, self.loop.time() + again_s)
                self._after(again_s, land)
        if there_s + back_s > TIMEOUT_S[server]:
            refused = any(net_fault.refuses for net_fault in ups + downs)
            failure = Unavailable(server, f"{server} is unavailable (no answer in time)")
            self._after(REFUSAL_S if refused else TIMEOUT_S[server], settle, failure)
        if isinstance(result := await answer, Exception):
            raise result
        return result

    def _after(self, seconds: float, callback: Callable[..., object], *arguments: object) -> None:
        if seconds != NEVER:
            self.loop.call_later(seconds, callback, *arguments, context=self._outside)


_BOTH: tuple[Direction, Direction] = ("up", "down")
