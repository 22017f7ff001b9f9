"""One simulated deployment: workers, replicas, runtimes and clients, restarted as pods are."""

import asyncio
from collections import Counter
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count
from random import Random
from typing import Any

from coordinator.chaos.checker.history import Call, SandboxRef
from coordinator.chaos.clients import Clients, to_status
from coordinator.chaos.runtimes import RecordingRuntimes
from coordinator.chaos.simulation.loop import VirtualLoop
from coordinator.chaos.simulation.network import Network
from coordinator.chaos.simulation.node import SimNode
from coordinator.chaos.simulation.process import SimProcess, VirtualClock
from coordinator.chaos.supervisor import ChaosSupervisor, SpanRecorder
from coordinator.chaos.tenants import POOL, WORKSPACES, Tenants, empty_history
from coordinator.chaos.workload import Workload
from coordinator.engine.log.genesis import Keyring, genesis
from coordinator.errors import Dismissed, Refused, Unavailable
from coordinator.protocol.keys import SigningKey
from coordinator.protocol.levels import FIRST_LEVEL, LATEST_LEVEL
from coordinator.protocol.replies import SandboxStatus
from coordinator.protocol.timing import Timing
from coordinator.sdk.authority import DEFAULT_TIMEOUT_S
from coordinator.sdk.replica.replica import DRAIN_S, JOIN_TIMEOUT_S, Replica
from coordinator.sdk.subscriber import Subscriber
from coordinator.tasks import background
from coordinator.transport.connection import Connection
from coordinator.transport.ports import Message, Topic
from coordinator.worker.context import WorkerContext
from coordinator.worker.runner import CellRunner

CELL = "default"
_TIGHTEST = Timing(lease_ms=7_500, heartbeat_ms=1_500, deleted_ms=2_000)
_LIMITED = Timing(lease_ms=7_500, heartbeat_ms=1_500, recovery_ms=24_000)
TIMINGS = (Timing(deleted_ms=10_000), _TIGHTEST, _TIGHTEST, _LIMITED)
"""The fewest heartbeats to a lease leave the least slack, and cost the least to simulate."""
CAPACITY = 16
GROUP_SESSION_S = 6.0
PACE_S = 3.0
HELD_DOWN_POLL_S = 0.5


def keyring(random: Random) -> Keyring:
    return Keyring(*(SigningKey.from_seed(random.randbytes(32)) for _ in range(6)))


class SimCluster:
    def __init__(self, loop: VirtualLoop, random: Random, delegates: bool = False) -> None:
        self._delegates = delegates
        self.loop, self.random, self.keys = loop, random, keyring(random)
        self.timing = timing = random.choice(TIMINGS)
        self.clock, self.network = VirtualClock(loop), Network(loop, random)
        self.tenants = Tenants(random.randbytes)
        self._numbers = count(1)
        self._snapshot_events = random.choice([40, 150, 100_000])
        self._nodes: list[SimNode] = []
        self.workers: dict[SimNode, CellRunner] = {}
        self.replicas: dict[SimNode, Replica] = {}
        self.longest_downtime_s, self.all_up_at = 1.0, 0.0
        self._held_down: Counter[str] = Counter()
        """Roles whose processes are not started again for now."""

        self.client = self._new_node("client")
        self.connection = self._connect(self.client)
        self.history = empty_history(self.connection, timing, self.clock)
        self.recorder = SpanRecorder(self.clock.now, self.history.spans.append)
        self.runtime_clock, key = VirtualClock(loop), self.tenants.runtime
        self.runtimes = RecordingRuntimes(
            self.connection, key, self.runtime_clock, self.history.writes, self.clock.now
        )
        operator = self.keys.operator
        self.clients = Clients(self.connection, self.tenants, operator, self.history, self.clock)
        self.workload = Workload(self.clients, self.runtimes, random, PACE_S)
        level = random.randint(FIRST_LEVEL, LATEST_LEVEL)
        self._began_at_level_2 = level >= 2
        first = genesis(self.keys, CELL, 0, workspace=CELL, pool=CELL, receipts=True, level=level)
        self.history.shared, self.history.lanes = self.network.shared, self.network.lanes
        self.network.append(Message(Topic.LOG, 0, first))

    async def run_worker(self) -> None:
        await self._keep_running("worker", self._work)

    async def run_replica(self) -> None:
        await self._keep_running("replica", self._supervise)

    async def run_consumer_group(self) -> None:
        """Act as the consumer group, which notices a lost worker late and never tells it."""
        while True:
            runners = list(self.workers.values())
            if runners and not any(runner.control.assigned for runner in runners):
                self.random.choice(runners).control.assign(True)
            await self.clock.sleep(GROUP_SESSION_S if runners else 0.1)

    async def run_router(self) -> None:
        """Record each status that a `Subscriber` gives, going on from its cursor after an error."""
        subscriber, cursor = Subscriber(self.connection, WORKSPACES[0], DEFAULT_TIMEOUT_S), 0
        async with background(subscriber._follower.run()):
            while True:
                try:
                    async for status in subscriber.watch(after=cursor):
                        self._record_route(status, cursor)
                        cursor = status.version
                except Refused:
                    cursor = 0
                except Unavailable:
                    pass
                await self.clock.sleep(1)

    def _record_route(self, status: SandboxStatus, cursor: int) -> None:
        now, sandbox = self.clock.now(), SandboxRef(status.workspace, status.id)
        self.history.calls.append(
            Call("lookup", "router", now, now, "ok", sandbox, status=to_status(status))
        )
        address = f"{status.owner}:443" if status.owner and self._began_at_level_2 else None
        if status.version <= cursor or status.owner_address != address:
            self.history.failures.append(f"a router was given {status!r} after version {cursor}")

    async def poll_sessions(self) -> None:
        while True:
            self.recorder.poll()
            await self.clock.sleep(self.timing.heartbeat_ms / 4000)

    def kill(self, node: SimNode, has_parent: bool | None = None) -> None:
        """The parent of a replica, if it has one, soon sends the report of its death."""
        has_parent = self.random.random() < 0.4 if has_parent is None else has_parent
        if has_parent and node in self.replicas and not node.process.dead:
            self.report_death(node)
        self.recorder.poll()
        self.recorder.forget(node.process.name)
        self.workload.dead.add(node.process.name)
        node.process.kill()

    def report_death(self, node: SimNode) -> None:
        if (table := self.replicas[node]._table).ready:
            notice = Message(Topic.REPORTS, 0, table.death_notice())
            self.loop.call_later(self.random.uniform(0, 0.5), self.network.append, notice)

    def drain(self, node: SimNode) -> None:
        """Stop a replica as SIGTERM does."""
        self.all_up_at = max(self.all_up_at, self.clock.now() + DRAIN_S + self.longest_downtime_s)
        node.process.before_terminating(self.replicas[node].drain())

    @contextmanager
    def without_replicas(self) -> Iterator[None]:
        """Kill or cleanly stop every replica, and start none until the block ends."""
        for node in list(self.replicas):
            self.random.choice([self.kill, self.kill, self.drain])(node)
        self._held_down["replica"] += 1
        try:
            yield
        finally:
            self._held_down["replica"] -= 1
            self.all_up_at = max(self.all_up_at, self.clock.now() + HELD_DOWN_POLL_S)

    async def shut_down(self) -> None:
        for node in self._nodes:
            node.process.kill()
        await asyncio.wait([node.process.task for node in self._nodes if node.process.task])

    async def _keep_running(
        self, role: str, main: Callable[[SimNode], Coroutine[Any, Any, None]]
    ) -> None:
        while True:
            node = self._new_node(f"{role}-{next(self._numbers)}")
            task = node.process.start(main(node))
            await asyncio.wait([task])
            if not task.cancelled() and task.exception():
                self.history.failures.append(f"{node.process.name}: {task.exception()!r}")
            self.kill(node)
            down_s = self.random.uniform(0, self.longest_downtime_s)
            self.all_up_at = max(self.all_up_at, self.clock.now() + down_s)
            await self.clock.sleep(down_s)
            while self._held_down[role]:
                await self.clock.sleep(HELD_DOWN_POLL_S)

    async def _work(self, node: SimNode) -> None:
        context = WorkerContext(
            **vars(self._connect(node)),
            worker=node.process.name,
            key=self.keys.cell,
            timing=self.timing,
            snapshot_events=self._snapshot_events,
        )
        runner = self.workers[node] = CellRunner(context)
        try:
            await runner.run()
        finally:
            del self.workers[node]

    async def _supervise(self, node: SimNode) -> None:
        name, clock = node.process.name, node.process.clock
        connection = self._connect(node)
        about = {"name": name, "capacity": CAPACITY}
        about |= {"address": f"{name}:443"} if self._began_at_level_2 else {}
        replica = Replica(connection, self.tenants.enrolment, POOL, **about)
        call, every_s = partial(node.call, self.runtimes), self.timing.heartbeat_ms / 1000
        self.replicas[node] = replica
        try:
            with suppress(Dismissed, Unavailable):
                async with replica._membership(JOIN_TIMEOUT_S):
                    notes = self.history.work.append, self.history.programs.append
                    acts = self.recorder, call, every_s, self.random
                    await ChaosSupervisor(replica, clock, *acts, *notes, self._delegates).serve()
        finally:
            del self.replicas[node]

    def _new_node(self, name: str) -> SimNode:
        # Any two clocks diverge by at most the drift in one lease, and many by just that.
        most = 0.49 * self.timing.drift_ms / self.timing.lease_ms
        rate = 1 + most * self.random.choice([-1, 1, self.random.uniform(-1, 1)])
        clock = VirtualClock(self.loop, rate, start_s=self.random.uniform(0, 1e6))
        self._nodes.append(SimNode(self.network, SimProcess(name, self.loop, clock)))
        return self._nodes[-1]

    def _connect(self, node: SimNode) -> Connection:
        root, clock = self.keys.root.public, node.process.clock
        return Connection(CELL, 0, root, node, node, clock, self.random.randbytes, pubsub=node)
