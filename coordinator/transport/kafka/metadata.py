"""Find a partition's leader, and accept it only when most of the partition's replicas agree.

A leader that is cut off from the other brokers is never told that it was replaced. It cannot
acknowledge a write, but it goes on answering reads with its old end, and its clients never look for
another. A new leader and its follower both know of the change, so a majority that still names the
old leader shows that nothing newer has been acknowledged. `Verifier` depends on this.
"""

import asyncio
from typing import Any, NamedTuple

from aiokafka.conn import collect_hosts
from aiokafka.errors import KafkaConnectionError, KafkaError, TopicAuthorizationFailedError
from aiokafka.protocol.metadata import MetadataRequest
from aiokafka.protocol.offset import OffsetRequest

from coordinator.transport.kafka.options import Address, ConnectionRefused, Options, dial, why_not

ASK_AGAIN_S = 0.1
SLOW_S = 0.5
UNCOMMITTED = 0
_EARLIEST, _LATEST, _CONSUMER = -2, -1, -1


class PartitionView(NamedTuple):
    partitions: int
    """How many the topic has. If it lacks the one that was asked about, the rest is empty."""
    leader: int = -1
    replicas: tuple[int, ...] = ()


class Brokers:
    """Asks for metadata and offsets on connections of its own, so it never waits behind a fetch.

    Its calls go on until they have an answer or no broker can be reached, so give them a deadline.
    """

    def __init__(self, bootstrap: list[str], options: Options) -> None:
        self._bootstrap = [(host, port) for host, port, _ in collect_hosts(bootstrap)]
        self._options, self._last_error = options, "cannot connect"
        self._addresses: dict[int, Address] = {}
        self._connections: dict[Address, asyncio.Task[Any]] = {}
        self._tasks: set[asyncio.Task[Any]] = set()
        self.views: dict[tuple[str, int], PartitionView] = {}

    async def agreed(self, topic: str, partition: int) -> PartitionView:
        request = MetadataRequest([topic], allow_auto_topic_creation=False)
        last = self.views.get((topic, partition))
        wanted = self._addresses_of(last) if last and len(last.replicas) > 1 else []
        wanted = wanted or self._bootstrap
        asking = {self._ask(address, request): address for address in wanted}
        asked, unreachable = set(wanted), set()
        answers: dict[Address, PartitionView] = {}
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
            if not (asking and done):  # the brokers may have moved to other addresses
                spare = {*self._bootstrap} - asked
                asking.update({self._ask(address, request): address for address in spare})
                asked |= spare
        if answers:
            raise KafkaError(f"too few of the brokers that hold {topic} can be reached")
        raise ConnectionRefused(self._last_error)

    async def bounds(
        self, topic: str, partition: int, since_ms: int | None = None
    ) -> tuple[int, int] | None:
        """Return the first offset, of all or since a time, and the end. None if it is missing."""
        view = self.views.get((topic, partition))
        while True:
            if view is None or not view.replicas:
                view = await self.agreed(topic, partition)
            if not view.replicas:
                return None
            if found := await self._bounds_from(view, topic, partition, since_ms):
                return found
            await asyncio.sleep(ASK_AGAIN_S)
            view = None

    @property
    def addresses(self) -> set[Address]:
        """The address of every broker that it knows of."""
        return {*self._bootstrap, *self._addresses.values()}

    async def dial(self, node: int) -> Any:
        """Open a connection to a broker, for the caller to keep and close."""
        if node not in self._addresses:
            raise KafkaConnectionError
        return await dial(self._addresses[node], self._options)

    async def aclose(self) -> None:
        for address in list(self._connections):
            self._drop(address)
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _bounds_from(
        self, view: PartitionView, topic: str, partition: int, since_ms: int | None
    ) -> tuple[int, int] | None:
        async def still_leads() -> bool:
            alone = len(view.replicas) == 1
            return alone or (await self.agreed(topic, partition)).leader == view.leader

        if (leader := self._addresses.get(view.leader)) is None:
            return None
        asks = [
            self._ask(leader, OffsetRequest(_CONSUMER, UNCOMMITTED, [(topic, [(partition, end)])]))
            for end in (_EARLIEST if since_ms is None else max(since_ms, 0), _LATEST)
        ]
        while (await asyncio.wait(asks, timeout=SLOW_S))[1]:
            if not await still_leads():
                return None
        if None in (responses := [ask.result() for ask in asks]):
            return None
        (_, first_error, _, first), (_, end_error, _, end) = (r.topics[0][1][0] for r in responses)
        if first_error or end_error or not await still_leads():
            return None
        return (end if first < 0 else first), end

    def _read(self, response: Any, partition: int) -> PartitionView:
        self._addresses.update({node: (host, port) for node, host, port, *_ in response.brokers})
        code, topic, *_, partitions = response.topics[0]
        if code == TopicAuthorizationFailedError.errno:
            raise ConnectionRefused(f"this user may not use topic {topic}; see `coordinator acl`")
        for _, number, leader, replicas, *_ in partitions:
            if number == partition:
                return PartitionView(len(partitions), leader, tuple(replicas))
        return PartitionView(len(partitions))

    def _has_majority(self, view: PartitionView, answers: dict[Address, PartitionView]) -> bool:
        votes = [answers[at].leader for at in self._addresses_of(view) if at in answers]
        return len(view.replicas) <= 1 or 2 * votes.count(view.leader) > len(view.replicas)

    def _addresses_of(self, view: PartitionView) -> list[Address]:
        return [self._addresses[node] for node in view.replicas if node in self._addresses]

    def _ask(self, address: Address, request: Any, after_s: float = 0) -> asyncio.Task[Any]:
        """Send a request in a task whose result is the response, or None.

        The task outlives its caller, so that a connection that hangs is still closed.
        """

        async def ask() -> Any:
            await asyncio.sleep(after_s)
            # an idle connection may have died, so it gets a second try
            for fresh in (address not in self._connections, True):
                if (connecting := self._connections.get(address)) is None:
                    connecting = self._own(dial(address, self._options))
                    self._connections[address] = connecting
                try:
                    return await (await asyncio.shield(connecting)).send(request)
                except (KafkaError, OSError, TimeoutError) as error:
                    self._last_error = why_not(error, self._options)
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
