"""The real worker, SDKs and signatures, with only the servers and the clock replaced."""

import asyncio
from collections.abc import Coroutine
from contextlib import AbstractAsyncContextManager, suppress
from typing import Any, Self

from coordinator.engine.log.genesis import Keyring, genesis
from coordinator.errors import Dismissed, Halted
from coordinator.protocol.codec import checked
from coordinator.protocol.keys import PublicKey, SigningKey
from coordinator.protocol.timing import Timing
from coordinator.sdk.authority import DEFAULT_TIMEOUT_S, FIRST_GENERATION, Authority
from coordinator.sdk.fence import Fence
from coordinator.sdk.operator import Operator
from coordinator.sdk.replica.handlers import CLEANUP_S, Handler
from coordinator.sdk.replica.preparation import Preparer
from coordinator.sdk.replica.replica import JOIN_TIMEOUT_S, LEAVE_S, Replica
from coordinator.testing.clock import ManualClock
from coordinator.testing.servers import MemoryServers, MemoryTransport
from coordinator.transport.connection import Connection
from coordinator.transport.ports import Topic
from coordinator.worker.context import WorkerContext
from coordinator.worker.runner import CellRunner

NAME = "default"
SNAPSHOT_EVENTS = 100_000


class MemoryCell:
    """A cell with workspace and pool `default`. Use it with `async with`.

    Commands are answered without time passing. Leases, deadlines, timeouts and the polling in
    `wait_for` and `watch` move only inside `advance`, so use `settle` and `lookup` in their place.
    """

    def __init__(self, *, receipts: bool = False, lease: float = 14.0) -> None:
        self._timing = checked(Timing, lease_ms=round(lease * 1000))
        self._clock = ManualClock()
        self._servers = MemoryServers(self._clock)
        self._keys = Keyring()
        first = genesis(self._keys, NAME, 0, workspace=NAME, pool=NAME, receipts=receipts)
        self._servers.topics[Topic.LOG, 0].append(first)
        self._links: dict[object, MemoryTransport] = {}
        self._tasks: dict[object, asyncio.Task[None]] = {}
        self.authority: Authority = self._authority(self._keys.authority)
        self.operator: Operator = Operator(
            self._connect(MemoryTransport(self._servers)), self._keys.operator, DEFAULT_TIMEOUT_S
        )

    async def __aenter__(self) -> Self:
        self._worker = self._start_worker()
        self._worker.control.assign(True)
        self._hold(self.authority, self.authority._cells.open())
        self._hold(self.operator, self.operator._channel.open())
        # until the new leader counts as connected
        await self.advance(self._timing.takeover_ms / 1000)
        return self

    async def __aexit__(self, *_: object) -> None:
        for process in reversed(list(self._tasks)):
            await self._end(process)

    @property
    def root(self) -> PublicKey:
        return self._keys.root.public

    @property
    def now(self) -> float:
        """Seconds on the cell's clock."""
        return self._clock.now()

    async def settle(self) -> None:
        """Let everything happen that needs no time to pass."""
        await self.advance(0)

    async def advance(self, seconds: float) -> None:
        """Move the clock, running each heartbeat and deadline on the way."""
        await self._clock.advance(seconds)
        if self._worker.halted:
            raise Halted(self._worker.halted)

    async def add_replica(
        self,
        name: str,
        handler: Handler,
        *,
        capacity: int = 1000,
        pool: str = NAME,
        enrolment_key: SigningKey | None = None,
        prepare: Preparer | None = None,
        reports_activity: bool = False,
        **about: Any,
    ) -> Replica:
        """Join a replica. Its options are those of `Replica.connect` and `Replica.serve`."""
        key = enrolment_key or self._keys.enrolment
        link = MemoryTransport(self._servers)
        replica = Replica(self._connect(link), key, pool, name=name, capacity=capacity, **about)

        async def serve() -> None:
            with suppress(Dismissed):
                async with replica._membership(JOIN_TIMEOUT_S):
                    await replica.serve(handler, prepare=prepare, reports_activity=reports_activity)

        self._links[replica] = link
        self._run(replica, serve())
        await self._clock.advance(JOIN_TIMEOUT_S, until=replica._joined.is_set)
        return replica

    async def remove_replica(self, replica: Replica) -> None:
        """Make a replica leave cleanly, which hands its sessions over."""
        await self._end(replica)

    async def kill(self, replica: Replica) -> None:
        """End a replica without telling the cell, so that its lease has to run out."""
        self.isolate(replica)
        replica._stopped.set()
        await self._end(replica)

    def isolate(self, replica: Replica) -> None:
        """Cut a replica off from Kafka and Redis. It keeps running."""
        self._links[replica].cut()

    def heal(self, replica: Replica) -> None:
        """Reconnect a replica that was isolated."""
        self._links[replica].heal()

    def fence(self, key: SigningKey, sandbox: str, *, generation: str = FIRST_GENERATION) -> Fence:
        """Make a runtime's fence that trusts this cell and shares its clock."""
        return Fence(key, root=self.root, sandbox=sandbox, generation=generation, clock=self._clock)

    def _connect(self, link: MemoryTransport) -> Connection:
        return Connection(NAME, 0, self.root, link, link, self._clock)

    def _authority(self, key: SigningKey) -> Authority:
        link = MemoryTransport(self._servers)
        authority = Authority([self._connect(link)], key, NAME, DEFAULT_TIMEOUT_S)
        self._links[authority] = link
        return authority

    def _start_worker(
        self, snapshot_events: int = SNAPSHOT_EVENTS, key: SigningKey | None = None
    ) -> CellRunner:
        link = MemoryTransport(self._servers)
        context = WorkerContext(
            **vars(self._connect(link)),
            worker=f"worker-{len(self._links)}",
            key=key or self._keys.cell,
            timing=self._timing,
            snapshot_events=snapshot_events,
        )
        runner = CellRunner(context)
        self._links[runner] = link
        self._run(runner, runner.run())
        return runner

    def _run(self, process: object, work: Coroutine[Any, Any, None]) -> None:
        self._tasks[process] = asyncio.create_task(work)

    def _hold(self, process: object, context: AbstractAsyncContextManager[None]) -> None:
        async def hold() -> None:
            async with context:
                await asyncio.Event().wait()

        self._run(process, hold())

    async def _end(self, process: object) -> None:
        task = self._tasks.pop(process)
        task.cancel()
        await self._clock.advance(LEAVE_S + CLEANUP_S + 1, until=task.done)
        if not task.cancelled():
            task.result()
