"""The routes between processes and servers, and what can go wrong on them."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Callable
from contextvars import Context
from dataclasses import dataclass
from random import Random
from typing import Literal, TypeVar

from coordinator.chaos.checker.history import Logged
from coordinator.chaos.simulation.loop import VirtualLoop
from coordinator.chaos.simulation.process import Process, VirtualClock
from coordinator.errors import Fenced, Unavailable
from coordinator.testing.servers import Partition
from coordinator.testing.store import Store
from coordinator.transport.ports import Message, Topic

T = TypeVar("T")
Direction = Literal["up", "down"]

LATENCY_S = 0.002
TIMEOUT_S = {"kafka": 5.0, "redis": 2.0, "runtime": 5.0}
REFUSAL_S = 0.3
NEVER = float("inf")


@dataclass(eq=False)
class Trouble:
    """What happens to some of the traffic. An empty set matches everything."""

    process: Process | None = None
    servers: frozenset[str] = frozenset()
    topics: frozenset[Topic] = frozenset()
    directions: frozenset[Direction] = frozenset()
    loss: float = 0.0
    delay_s: float = 0.0
    jitter_s: float = 0.0
    repeats: float = 0.0
    repeat_within_s: float = 0.0
    refuses: bool = False
    hits: int = 0


class Network:
    def __init__(self, loop: VirtualLoop, random: Random) -> None:
        self.loop, self.random = loop, random
        self.topics: defaultdict[tuple[Topic, int], Partition] = defaultdict(Partition)
        self.clock = VirtualClock(loop)
        """The brokers', which stamps each record."""
        self.store = Store()
        self.log: list[Logged] = []
        self.troubles: list[Trouble] = []
        self.quiet_at = 0.0
        """When the last message that is under way will have arrived."""
        self.met: Counter[str] = Counter()
        self._outside = Context()

    def append(self, message: Message) -> int:
        partition = self.topics[message.topic, message.partition]
        offset = partition.append(message.value, message.key, self.clock.wall_ms())
        if message.topic is Topic.LOG:
            self.log.append(Logged(offset, message.value, self.loop.time()))
        return offset

    def troubling(
        self, process: Process, server: str, topic: Topic | None, direction: Direction
    ) -> list[Trouble]:
        return [
            trouble
            for trouble in self.troubles
            if trouble.process in (None, process)
            and (not trouble.servers or server in trouble.servers)
            and (not trouble.topics or topic in trouble.topics)
            and (not trouble.directions or direction in trouble.directions)
        ]

    def transit_s(self, troubles: list[Trouble]) -> float:
        random = self.random.random
        seconds = LATENCY_S * (0.25 + random() ** 3 * 3)
        for trouble in troubles:
            trouble.hits += 1
            if trouble.refuses or random() < trouble.loss:
                return NEVER
            seconds += trouble.delay_s + trouble.jitter_s * random() ** 2
        self.quiet_at = max(self.quiet_at, self.loop.time() + seconds)
        return seconds

    async def exchange(
        self, process: Process, server: str, topic: Topic | None, effect: Callable[[], T]
    ) -> T:
        """A request and its answer. The request lands whatever becomes of its sender."""
        ups, downs = (self.troubling(process, server, topic, way) for way in _BOTH)
        there_s, back_s = NEVER if process.dead else self.transit_s(ups), self.transit_s(downs)
        answer: asyncio.Future[T | Exception] = self.loop.create_future()

        def settle(result: T | Exception) -> None:
            if not answer.done():
                answer.set_result(result)

        def land() -> None:
            if answer.done() and topic is Topic.LOG and not answer.cancelled():
                self.met["request to the log that landed late"] += 1
            try:
                self._after(back_s, settle, effect())
            except Fenced as refusal:
                self._after(back_s, settle, refusal)

        self._after(there_s, land)
        for trouble in ups:
            if self.random.random() < trouble.repeats and there_s != NEVER:
                again_s = there_s + self.random.uniform(0, trouble.repeat_within_s)
                self.quiet_at = max(self.quiet_at, self.loop.time() + again_s)
                self._after(again_s, land)
        if there_s + back_s > TIMEOUT_S[server]:
            refused = any(trouble.refuses for trouble in ups + downs)
            failure = Unavailable(server, f"{server} is unavailable (no answer in time)")
            self._after(REFUSAL_S if refused else TIMEOUT_S[server], settle, failure)
        if isinstance(result := await answer, Exception):
            raise result
        return result

    def _after(self, seconds: float, callback: Callable[..., object], *arguments: object) -> None:
        if seconds != NEVER:
            self.loop.call_later(seconds, callback, *arguments, context=self._outside)


_BOTH: tuple[Direction, Direction] = ("up", "down")
