"""This project's side of a comparison: a real worker process, driven through the public SDK."""

import asyncio
import signal
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Any

import yaml

from benchmarks.loads import for_each
from benchmarks.logs import LogGenerator
from benchmarks.servers import BenchServers, until
from benchmarks.system import REPLICAS, Sandboxes
from coordinator import Authority, Operator, Replica, Session, SigningKey
from coordinator.config import KEY_NAMES, read_config
from coordinator.dev.local.processes import Process
from coordinator.engine.log.genesis import Keyring
from coordinator.engine.rules.rows import short_id
from coordinator.files import write_durably
from coordinator.ops.provision.cells import DECLARATION_NAME, ProvisionSpec, provision
from coordinator.protocol.codec import decode, peek
from coordinator.protocol.events import LeasesRenewed
from coordinator.protocol.frames import Frame, Purpose
from coordinator.protocol.levels import LATEST_LEVEL
from coordinator.protocol.records import Batch, Claim
from coordinator.replay.log_reader import records
from coordinator.tasks import background
from coordinator.transport.connection import connect
from coordinator.transport.ports import Message, Record, Topic

TIMEOUT_S = 60.0
CAPACITY = 1_000_000


class BenchCell:
    authority: Authority
    operator: Operator

    def __init__(
        self, servers: BenchServers, path: Path, receipts: bool, exits: AsyncExitStack
    ) -> None:
        self.servers, self.path, self.exits = servers, path, exits
        self.config = read_config(path, {})
        self.sandboxes = Sandboxes(self.config.root, receipts)
        self.sessions: dict[str, Session] = {}
        self.workers: list[Process] = []
        self._pool = "default"
        self._claims: dict[str, tuple[int, str]] = {}

    async def admit(self, name: str) -> object:
        return await self.authority.admit(name, runtime_key=self.sandboxes.create(name))

    async def suspend(self, name: str) -> object:
        return await self.authority.suspend(name)

    async def resume(self, name: str) -> object:
        return await self.authority.resume(name)

    async def revoke(self, name: str) -> object:
        return await self.authority.revoke(name, generation="1")

    async def add_worker(self, *options: str) -> Process:
        ready = self.path.with_name(self.servers.name("ready"))
        serve = "benchmarks.worker", "serve", "--config", self.path, "--ready-file", ready
        self.workers.append(
            self.exits.enter_context(self.servers.running("worker", *serve, *options))
        )
        await until(ready.exists)
        return self.workers[-1]

    async def fill(self, size: int, snapshot_events: int, level: int = LATEST_LEVEL) -> None:
        """Write the log of `size` suspended sandboxes, which a worker then replays."""
        self.path.write_text(f"{self.path.read_text()}\n[worker]\n{snapshot_events = }\n")
        keys = Keyring(**{name: self.config.key(name) for name in KEY_NAMES})
        async with connect(self.config) as connection, connection.bus.writer() as writer:
            for data in LogGenerator(keys, level).at_rest(size):
                await writer.send([Message(Topic.LOG, connection.partition, data)])

    async def has_a_snapshot(self) -> bool:
        end = await self.end_of(Topic.SNAPSHOTS)
        last = await self.read(Topic.SNAPSHOTS, max(end - 1, 0), end)
        return any(peek(record.value, "purpose") == Purpose.SNAPSHOT for record in last)

    async def leader_of(self, cell: str = "default") -> Process | None:
        """Return the worker whose claim is the last in that cell's log."""
        async with connect(self.config.model_copy(update={"cell": cell})) as connection:
            end = (await connection.bus.bounds(Topic.LOG, connection.partition))[1]
            start, pid = self._claims.get(cell, (0, ""))
            async for record in records(connection, Topic.LOG, start, end):
                if (frame := decode(Frame, record.value)).purpose == Purpose.CLAIM:
                    pid = frame.read(Claim).worker.rpartition(":")[2]
        self._claims[cell] = end, pid
        return next((worker for worker in self.workers if str(worker.pid) == pid), None)

    async def add_replicas(self, number: int) -> None:
        for _ in range(number):
            joining = Replica.connect(
                self.config, pool=self._pool, capacity=CAPACITY, timeout=TIMEOUT_S
            )
            replica = await self.exits.enter_async_context(joining)
            await self.exits.enter_async_context(background(replica.serve(self._supervise)))

    async def lose_a_replica_with(self, names: list[str]) -> Callable[[], Awaitable[float]]:
        run = "replica", "run", "--name", "doomed", "--capacity", CAPACITY, "--config", self.path
        with self.servers.running("doomed", "coordinator", *run) as victim:
            await for_each(names, self.admit)
            await for_each(names, lambda name: self.authority.wait_for(name), callers=8)
            [status] = await self.operator.replicas()
            await self.add_replicas(REPLICAS)
            start = await self.end_of(Topic.LOG)
            await until(lambda: self.expiry_of(status.id, start))
            victim.send(signal.SIGKILL)
        return lambda: self.expiry_of(status.id, start)

    async def expiry_of(self, replica: str, start: int) -> float:
        """Return the deadline of a replica's last lease in the log, as Unix time."""
        expiry_ms = 0
        frames = (decode(Frame, record.value) for record in await self.read(Topic.LOG, start))
        for batch in (frame.read(Batch) for frame in frames if frame.purpose == Purpose.BATCH):
            for event in (event for decision in batch.decisions for event in decision.events):
                if isinstance(event, LeasesRenewed):
                    deadline_ms = batch.time.wall_ms + event.deadline_ms - batch.time.cell_ms
                    own = (one for one in event.renewals if one[0] == short_id(replica))
                    expiry_ms = max([expiry_ms, *(deadline_ms + one[2] for one in own)])
        return expiry_ms / 1000

    async def end_of(self, topic: Topic) -> int:
        async with connect(self.config) as connection:
            return (await connection.bus.bounds(topic, connection.partition))[1]

    async def read(self, topic: Topic, start: int, end: int | None = None) -> list[Record]:
        end = await self.end_of(topic) if end is None else end
        async with connect(self.config) as connection:
            return [record async for record in records(connection, topic, start, end)]

    async def share_a_pool_with(self, workspace: str, quota: dict[str, int]) -> None:
        """Add a workspace. The replicas that are added after this serve both."""
        key, file = SigningKey.generate(), self.path.with_name(DECLARATION_NAME)
        write_durably(self.path.parent / "keys" / "enrolment.pem", key.to_pem())
        declared, self._pool = yaml.safe_load(file.read_text()), "shared"
        pool: dict[str, Any] = {"placement": "gateway-group", "group": "all", "receipts": "waived"}
        pool |= {"accept_cross_workspace": True}
        declared["pools"][self._pool] = {**pool, "enrolment_keys": [str(key.public)]}
        declared["authorities"]["default"]["group"] = "all"
        (first := declared["workspaces"]["default"])["pool"] = self._pool
        declared["workspaces"][workspace] = {**first, "namespace_uid": workspace, "quota": quota}
        file.write_text(yaml.safe_dump(declared))
        await self.operator.apply(file)

    async def _supervise(self, session: Session) -> None:
        name = session.sandbox
        try:
            self.sessions[name] = session
            await self.sandboxes.attach(name, session.grant, session.prove, session.activate)
            session.check()
            await asyncio.get_running_loop().create_future()
        finally:
            self.sandboxes.detach(name)


@asynccontextmanager
async def deployed_cell(
    servers: BenchServers,
    *,
    receipts: bool = False,
    workers: int = 1,
    timeout: float = TIMEOUT_S,
    **options: Any,
) -> AsyncIterator[BenchCell]:
    """Deploy a cell on topics of its own, with no replica. `options` go to `ProvisionSpec`."""
    name = servers.name("cell")
    plan = ProvisionSpec(
        servers.kafka, servers.redis, name, receipts=receipts, replication=1, **options
    )
    async with AsyncExitStack() as exits:
        cell = BenchCell(servers, await provision(servers.folder / name, plan), receipts, exits)
        for _ in range(workers):
            await cell.add_worker()
        enter = exits.enter_async_context
        cell.authority = await enter(Authority.connect(cell.config, timeout=timeout))
        cell.operator = await enter(Operator.connect(cell.config, timeout=TIMEOUT_S))
        yield cell
