"""One simulated deployment: workers, replicas, runtimes and clients, kept running as pods are."""

import asyncio
from collections import Counter
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count
from random import Random
from typing import Any

from coordinator.chaos.cast import POOL, Cast, blank_history
from coordinator.chaos.clients import Clients
from coordinator.chaos.runtimes import Runtimes
from coordinator.chaos.simulation.link import Link
from coordinator.chaos.simulation.loop import VirtualLoop
from coordinator.chaos.simulation.network import Network
from coordinator.chaos.simulation.process import Process, VirtualClock
from coordinator.chaos.supervisor import Supervisor, Watch
from coordinator.chaos.workload import Workload
from coordinator.engine.log.genesis import Keyring, genesis
from coordinator.errors import Dismissed, Unavailable
from coordinator.protocol.keys import SigningKey
from coordinator.protocol.timing import Timing
from coordinator.sdk.replica.replica import DRAIN_S, JOIN_TIMEOUT_S, Replica
from coordinator.transport.connection import Connection
from coordinator.transport.ports import Message, Topic
from coordinator.worker.context import WorkerContext
from coordinator.worker.runner import CellRunner

CELL = "default"
_TIGHTEST = Timing(lease_ms=7_500, heartbeat_ms=1_500)
_LIMITED = Timing(lease_ms=7_500, heartbeat_ms=1_500, recovery_ms=24_000)
TIMINGS = (Timing(), _TIGHTEST, _TIGHTEST, _LIMITED)
"""The fewest heartbeats to a lease leave the least slack, and cost the least to simulate."""
CAPACITY = 16
GROUP_SESSION_S = 6.0
PACE_S = 3.0
HELD_DOWN_POLL_S = 0.5


def keyring(random: Random) -> Keyring:
    return Keyring(*(SigningKey.from_seed(random.randbytes(32)) for _ in range(6)))


class World:
    def __init__(self, loop: VirtualLoop, random: Random) -> None:
        self.loop, self.random, self.keys = loop, random, keyring(random)
        self.timing = timing = random.choice(TIMINGS)
        self.clock, self.network = VirtualClock(loop), Network(loop, random)
        self.cast = Cast(random.randbytes)
        self._numbers = count(1)
        self._snapshot_events = random.choice([40, 150, 100_000])
        self._links: list[Link] = []
        self.workers: dict[Link, CellRunner] = {}
        self.replicas: dict[Link, Replica] = {}
        self.longest_downtime_s, self.all_up_at = 1.0, 0.0
        self._held_down: Counter[str] = Counter()
        """Roles whose processes are not started again for now."""

        self.client = self._link("client")
        self.connection = self._connect(self.client)
        self.history = blank_history(self.connection, timing, self.clock)
        self.watch = Watch(self.clock.now, self.history.spans.append)
        self.runtime_clock = VirtualClock(loop)
        self.runtimes = Runtimes(
            self.connection,
            self.cast.runtime,
            self.runtime_clock,
            self.history.writes,
            self.clock.now,
        )
        self.clients = Clients(
            self.connection, self.cast, self.keys.operator, self.history, self.clock
        )
        self.workload = Workload(self.clients, self.runtimes, random, PACE_S)
        first = genesis(self.keys, CELL, 0, workspace=CELL, pool=CELL, receipts=True)
        self.network.append(Message(Topic.LOG, 0, first))

    async def keep_a_worker(self) -> None:
        await self._keep("worker", self._work)

    async def keep_a_replica(self) -> None:
        await self._keep("replica", self._supervise)

    async def keep_the_group(self) -> None:
        """The consumer group notices a lost worker late, and never tells that worker."""
        while True:
            runners = list(self.workers.values())
            if runners and not any(runner.control.assigned for runner in runners):
                self.random.choice(runners).control.assign(True)
            await self.clock.sleep(GROUP_SESSION_S if runners else 0.1)

    async def keep_watch(self) -> None:
        while True:
            self.watch.look()
            await self.clock.sleep(self.timing.heartbeat_ms / 4000)

    def kill(self, link: Link) -> None:
        self.watch.look()
        self.watch.forget(link.process.name)
        self.workload.dead.add(link.process.name)
        link.process.kill()

    def drain(self, link: Link) -> None:
        """Stop a replica as SIGTERM does."""
        self.all_up_at = max(self.all_up_at, self.clock.now() + DRAIN_S + self.longest_downtime_s)
        link.process.before_terminating(self.replicas[link].drain())

    @contextmanager
    def without_replicas(self) -> Iterator[None]:
        """Kill or cleanly stop every replica, and start none until the block ends."""
        for link in list(self.replicas):
            self.random.choice([self.kill, self.kill, self.drain])(link)
        self._held_down["replica"] += 1
        try:
            yield
        finally:
            self._held_down["replica"] -= 1
            self.all_up_at = max(self.all_up_at, self.clock.now() + HELD_DOWN_POLL_S)

    async def shut_down(self) -> None:
        for link in self._links:
            link.process.kill()
        await asyncio.wait([link.process.task for link in self._links if link.process.task])

    async def _keep(self, role: str, main: Callable[[Link], Coroutine[Any, Any, None]]) -> None:
        while True:
            link = self._link(f"{role}-{next(self._numbers)}")
            task = link.process.start(main(link))
            await asyncio.wait([task])
            if not task.cancelled() and task.exception():
                self.history.failures.append(f"{link.process.name}: {task.exception()!r}")
            self.kill(link)
            down_s = self.random.uniform(0, self.longest_downtime_s)
            self.all_up_at = max(self.all_up_at, self.clock.now() + down_s)
            await self.clock.sleep(down_s)
            while self._held_down[role]:
                await self.clock.sleep(HELD_DOWN_POLL_S)

    async def _work(self, link: Link) -> None:
        site = WorkerContext(
            **vars(self._connect(link)),
            worker=link.process.name,
            key=self.keys.cell,
            timing=self.timing,
            snapshot_events=self._snapshot_events,
        )
        runner = self.workers[link] = CellRunner(site)
        try:
            await runner.run()
        finally:
            del self.workers[link]

    async def _supervise(self, link: Link) -> None:
        name, clock = link.process.name, link.process.clock
        replica = Replica(
            self._connect(link), self.cast.enrolment, POOL, name=name, capacity=CAPACITY
        )
        call, every_s = partial(link.call, self.runtimes), self.timing.heartbeat_ms / 1000
        self.replicas[link] = replica
        try:
            with suppress(Dismissed, Unavailable):
                async with replica._membership(JOIN_TIMEOUT_S):
                    await replica.serve(
                        Supervisor(replica, clock, self.watch, call, every_s).supervise
                    )
        finally:
            del self.replicas[link]

    def _link(self, name: str) -> Link:
        # Any two clocks part by at most the drift during one lease, and many by just that.
        most = 0.49 * self.timing.drift_ms / self.timing.lease_ms
        rate = 1 + most * self.random.choice([-1, 1, self.random.uniform(-1, 1)])
        clock = VirtualClock(self.loop, rate, start_s=self.random.uniform(0, 1e6))
        self._links.append(Link(self.network, Process(name, self.loop, clock)))
        return self._links[-1]

    def _connect(self, link: Link) -> Connection:
        root, clock = self.keys.root.public, link.process.clock
        return Connection(CELL, 0, root, link, link, clock, self.random.randbytes)
