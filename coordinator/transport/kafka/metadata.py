"""Asking Kafka's brokers who leads a partition, and believing only a majority of its replicas.

A leader that is cut off from the other brokers is never told that it was replaced. It cannot
acknowledge a write, but it goes on answering reads with its old end, and its clients never look for
another. A new leader and its follower both know, so a majority that still names the old one shows
that nothing newer has been acknowledged.
"""

import asyncio
from typing import Any, NamedTuple

from aiokafka.conn import collect_hosts
from aiokafka.errors import KafkaConnectionError, KafkaError, TopicAuthorizationFailedError
from aiokafka.protocol.metadata import MetadataRequest
from aiokafka.protocol.offset import OffsetRequest

from coordinator.transport.kafka.options import Address, Options, Refusing, dial, why_not

ASK_AGAIN_S = 0.1
SLOW_S = 0.5
UNCOMMITTED = 0
_EARLIEST, _LATEST, _CONSUMER = -2, -1, -1


class View(NamedTuple):
    partitions: int
    """Of the topic. With too few for the one that was asked about, the rest is empty."""
    leader: int = -1
    replicas: tuple[int, ...] = ()


class Brokers:
    """It has connections of its own, so that no question waits behind a long poll.

    Its calls go on until they have an answer or no broker can be reached: give them a deadline.
    """

    def __init__(self, bootstrap: list[str], options: Options) -> None:
        self._bootstrap = [(host, port) for host, port, _ in collect_hosts(bootstrap)]
        self._options, self._trouble = options, "cannot connect"
        self._addresses: dict[int, Address] = {}
        self._connections: dict[Address, asyncio.Task[Any]] = {}
        self._tasks: set[asyncio.Task[Any]] = set()
        self.views: dict[tuple[str, int], View] = {}

    async def agreed(self, topic: str, partition: int) -> View:
        request = MetadataRequest([topic], allow_auto_topic_creation=False)
        last = self.views.get((topic, partition))
        wanted = self._addresses_of(last) if last and len(last.replicas) > 1 else []
        wanted = wanted or self._bootstrap
        asking = {self._ask(address, request): address for address in wanted}
        asked, unreachable = set(wanted), set()
        answers: dict[Address, View] = {}
        while asking:
            done, _ = await asyncio.wait(
                asking, timeout=SLOW_S, return_when=asyncio.FIRST_COMPLETED
            )
            for task in done:
                address = asking.pop(task)
                if (response := task.result()) is None:
                    unreachable.add(address)
                    continue
                view = answers[address] = self._read(response, partition)
                if self._has_majority(view, answers):
                    self.views[topic, partition] = view
                    return view
                others = set(self._addresses_of(view)) - asked
                asking.update({self._ask(other, request): other for other in others})
                asked |= others
            if len(answers) > 1:
                # They disagree, so a change of leader is under way.
                for address in answers.keys() - {*asking.values()} - unreachable:
                    asking[self._ask(address, request, ASK_AGAIN_S)] = address
            if not (asking and done):  # the brokers may have moved, and left their addresses dark
                spare = {*self._bootstrap} - asked
                asking.update({self._ask(address, request): address for address in spare})
                asked |= spare
        if answers:
            raise KafkaError(f"too few of the brokers that hold {topic} can be reached")
        raise Refusing(self._trouble)

    async def bounds(self, topic: str, partition: int) -> tuple[int, int] | None:
        """None if there is no such partition."""
        view = self.views.get((topic, partition))
        while True:
            if view is None or not view.replicas:
                view = await self.agreed(topic, partition)
            if not view.replicas:
                return None
            if found := await self._bounds_from(view, topic, partition):
                return found
            await asyncio.sleep(ASK_AGAIN_S)
            view = None

    @property
    def addresses(self) -> set[Address]:
        """Of every broker that it has heard of."""
        return {*self._bootstrap, *self._addresses.values()}

    async def dial(self, node: int) -> Any:
        """A connection for the caller to keep and close."""
        if node not in self._addresses:
            raise KafkaConnectionError
        return await dial(self._addresses[node], self._options)

    async def aclose(self) -> None:
        for address in list(self._connections):
            self._drop(address)
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _bounds_from(self, view: View, topic: str, partition: int) -> tuple[int, int] | None:
        async def still_leads() -> bool:
            alone = len(view.replicas) == 1
            return alone or (await self.agreed(topic, partition)).leader == view.leader

        if (leader := self._addresses.get(view.leader)) is None:
            return None
        asks = [
            self._ask(leader, OffsetRequest(_CONSUMER, UNCOMMITTED, [(topic, [(partition, end)])]))
            for end in (_EARLIEST, _LATEST)
        ]
        while (await asyncio.wait(asks, timeout=SLOW_S))[1]:
            if not await still_leads():
                return None
        if None in (responses := [ask.result() for ask in asks]):
            return None
        (_, first_error, _, first), (_, end_error, _, end) = (r.topics[0][1][0] for r in responses)
        return None if first_error or end_error or not await still_leads() else (first, end)

    def _read(self, response: Any, partition: int) -> View:
        self._addresses.update({node: (host, port) for node, host, port, *_ in response.brokers})
        code, topic, *_, partitions = response.topics[0]
        if code == TopicAuthorizationFailedError.errno:
            raise Refusing(f"this user may not use topic {topic}; see `coordinator acl`")
        for _, number, leader, replicas, *_ in partitions:
            if number == partition:
                return View(len(partitions), leader, tuple(replicas))
        return View(len(partitions))

    def _has_majority(self, view: View, answers: dict[Address, View]) -> bool:
        votes = [answers[at].leader for at in self._addresses_of(view) if at in answers]
        return len(view.replicas) <= 1 or 2 * votes.count(view.leader) > len(view.replicas)

    def _addresses_of(self, view: View) -> list[Address]:
        return [self._addresses[node] for node in view.replicas if node in self._addresses]

    def _ask(self, address: Address, request: Any, after_s: float = 0) -> asyncio.Task[Any]:
        """The answer, or None. It outlives its caller, so that a hung connection is closed."""

        async def ask() -> Any:
            await asyncio.sleep(after_s)
            for fresh in (address not in self._connections, True):  # an idle one may have died
                if (connecting := self._connections.get(address)) is None:
                    connecting = self._own(dial(address, self._options))
                    self._connections[address] = connecting
                try:
                    return await (await asyncio.shield(connecting)).send(request)
                except (KafkaError, OSError, TimeoutError) as error:
                    self._trouble = why_not(error, self._options)
                    if self._connections.get(address) is connecting:
                        self._drop(address)
                if fresh:
                    break
            return None

        return self._own(ask())

    def _own(self, work: Any) -> asyncio.Task[Any]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def _drop(self, address: Address) -> None:
        connecting = self._connections.pop(address)
        if not connecting.cancel() and not connecting.cancelled() and not connecting.exception():
            connecting.result().close()
