"""The faults. Each lasts for an `async with` block, and leaves a proof that it took effect."""

import asyncio
import signal
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager
from typing import Literal

from coordinator.chaos.checker.history import Fault
from coordinator.chaos.real.crew import until
from coordinator.chaos.real.deployment import Deployment, Server
from coordinator.chaos.real.wires import Obstacle, Way, Wire
from coordinator.clock import SystemClock
from coordinator.errors import CoordinatorError, InvalidInput
from coordinator.transport.redis.reader import RedisKeys

Direction = Literal["up", "down", "both"]
Block = AsyncIterator[Fault]
Injection = AbstractAsyncContextManager[Fault]

_WAYS: dict[str, list[Way]] = {"up": ["up"], "down": ["down"], "both": ["up", "down"]}
_now = SystemClock().now


class Leak(CoordinatorError):
    """Traffic went round a fault, so whatever was seen during it proves nothing."""


class Lab(Deployment):
    """A fault's `proof` is set when its block ends. It stays None if the fault met no traffic."""

    def cut(self, party: str, server: Server, direction: Direction = "both") -> Injection:
        """Reset each connection as soon as a byte goes that way. `up` is towards the server."""
        return self._obstruct(party, server, direction, Obstacle("cut"))

    def blackhole(self, party: str, server: Server, direction: Direction = "both") -> Injection:
        """Hold every byte, with no error, and deliver it late."""
        return self._obstruct(party, server, direction, Obstacle("blackhole"))

    def delay(
        self, party: str, server: Server, seconds: float, direction: Direction = "both"
    ) -> Injection:
        return self._obstruct(party, server, direction, Obstacle("delay", seconds))

    @asynccontextmanager
    async def kill(self, party: str) -> Block:
        """SIGKILL. It is started again afterwards."""
        self._crew.require_running(party)
        try:
            with _fault("kill", party) as fault:
                self._crew.kill(party)
                fault.proof = f"process {self._crew[party].pid} is gone"
                yield fault
        finally:
            await self._start_again(party)

    @asynccontextmanager
    async def pause(self, party: str) -> Block:
        process = self._crew[party]
        with _fault("pause", party) as fault:
            process.send(signal.SIGSTOP)
            try:
                yield fault
                fault.proof = f"process {process.pid} was stopped" if process.paused else None
            finally:
                process.send(signal.SIGCONT)

    @asynccontextmanager
    async def flush_redis(self) -> Block:
        redis = self._servers.redis
        with _fault("flush", "redis") as fault:
            keys, _ = await redis.ask(await redis.primary(), ("DBSIZE",), ("FLUSHALL",))
            fault.proof = f"{keys} keys were dropped" if keys else None
            yield fault

    @asynccontextmanager
    async def roll_back_redis(self) -> Block:
        """When the block ends, Redis goes back to how it was when the block began."""
        redis, seq = self._servers.redis, self._mark_seq
        [keys] = await redis.ask(await redis.primary(), ("KEYS", f"{self._prefix}:*"))
        then, *dumps = await redis.ask(await redis.primary(), seq, *(("DUMP", k) for k in keys))
        with _fault("rollback", "redis") as fault:
            yield fault
            fault.began = _now()
            restores = [
                ("RESTORE", k, 0, dump) for k, dump in zip(keys, dumps, strict=True) if dump
            ]
            later, *_ = await redis.ask(await redis.primary(), seq, ("FLUSHALL",), *restores)
            if then and later != then:
                fault.proof = f"it went from batch {int(later or 0)} back to {int(then)}"

    @asynccontextmanager
    async def stop_redis(self) -> Block:
        """Kill every Redis and Sentinel. They come back empty."""
        servers = self._servers
        try:
            with _fault("outage", "redis") as fault:
                servers.crew.kill(*servers.redis.ports)
                fault.proof = f"all {len(servers.redis.ports)} of its processes are gone"
                yield fault
        finally:
            await servers.redis.start()

    @asynccontextmanager
    async def fail_over_redis(self) -> Block:
        """The replica misses all that is written during the block, and is then promoted."""
        redis = self._servers.redis
        if not redis.sentinels:
            raise InvalidInput("a failover needs servers with Sentinel")
        old = await redis.primary()
        [heir] = [name for name in redis.nodes if name != old]

        async def promoted() -> bool:
            return await redis.primary() == heir

        async def batch(node: str) -> int:
            return int((await redis.ask(node, self._mark_seq))[0] or 0)

        with _fault("failover", "redis") as fault:
            missed = 0
            # Sentinel will not promote a replica whose link has long been down, so it is frozen
            # with the link up, and the primary then drops what it would have sent.
            self._servers.crew[heir].send(signal.SIGSTOP)
            try:
                await redis.ask(old, ("CLIENT", "KILL", "TYPE", "replica"))
                yield fault
                missed = await batch(old)
            finally:
                self._servers.crew.kill(old)
                self._servers.crew[heir].send(signal.SIGCONT)
                missed -= await batch(heir)
                await until(promoted, "Sentinel to promote the replica")
                await redis.start_node(old, redis.ports[heir])
            fault.proof = f"Sentinel promoted {heir}, which had missed {missed} batches"
        await redis.until_whole()

    @asynccontextmanager
    async def stop_kafka(self) -> Block:
        names = list(self._servers.kafka.names.values())
        async with self._brokers_down("outage", "kafka", names) as fault:
            fault.proof = f"all {len(names)} brokers are gone"
            yield fault

    @asynccontextmanager
    async def kill_log_leader(self) -> Block:
        """Kill the broker that leads the log. The block does not end until another leads it."""
        node = await self._log_leader()
        name = self._servers.kafka.names[node]
        async with self._brokers_down("kill", name, [name]) as fault:
            yield fault
            fault.proof = await self._superseded(node)

    @asynccontextmanager
    async def isolate_log_leader(self, *, from_clients: bool = False) -> Block:
        """Black-hole it from the other brokers. Unless `from_clients`, they can still reach it."""
        kafka, node = self._servers.kafka, await self._log_leader()
        wires = [wire for pair, wire in kafka.mesh.items() if node in pair]
        hole = Obstacle("blackhole")
        obstacles = [(wire, hole) for wire in wires]
        if from_clients:
            outer = Obstacle("blackhole", port=kafka.ports[node])
            obstacles += [(w, outer) for (_, to), w in self._wires.items() if to == "kafka"]
        kind = "isolation from everyone" if from_clients else "isolation from the other brokers"
        with _fault(kind, kafka.names[node]) as fault, self._obstructed(obstacles, "both"):
            yield fault
            fault.proof = f"{await self._superseded(node)}, and {hole.met_bytes} bytes were held"
        await kafka.until_whole()

    @property
    def _mark_seq(self) -> tuple[str, ...]:
        return "HGET", RedisKeys(self._prefix, "default").checkpoint, "seq"

    @asynccontextmanager
    async def _obstruct(
        self, party: str, server: Server, direction: Direction, obstacle: Obstacle
    ) -> Block:
        if direction not in _WAYS:
            raise InvalidInput("direction: must be up, down or both")
        wire, target = self._wire(party, server), f"{party}, {server}, {direction}"
        with (
            _fault(obstacle.kind, target) as fault,
            self._obstructed([(wire, obstacle)], direction),
        ):
            yield fault
            if await asyncio.to_thread(self._goes_round, party, server):
                raise Leak(f"{party} has a connection to {server} that goes round its wire")
        if obstacle.met_bytes:
            fault.proof = f"it met {obstacle.met_bytes} bytes"
            if party in self._crew.processes and self._crew[party].find():
                fault.proof += ", and the process has no socket that goes round it"

    @contextmanager
    def _obstructed(self, obstacles: list[tuple[Wire, Obstacle]], direction: str) -> Iterator[None]:
        do = self._servers.switchboard.do
        for wire, obstacle in obstacles:
            do(wire.obstruct(obstacle, _WAYS[direction]))
        try:
            yield
        finally:
            for wire, obstacle in obstacles:
                do(wire.lift(obstacle))

    @asynccontextmanager
    async def _brokers_down(self, kind: str, target: str, names: Sequence[str]) -> Block:
        try:
            with _fault(kind, target) as fault:
                self._servers.crew.kill(*names)
                yield fault
        finally:
            for name in names:
                self._servers.crew.start(name)
        await self._servers.kafka.until_whole()

    async def _log_leader(self) -> int:
        kafka = self._servers.kafka
        if len(kafka.names) < 3:
            raise InvalidInput("this fault needs servers with three brokers")

        async def leader() -> int:
            return max(int((await kafka.log(self._prefix))["leader"]), 0)

        return await until(leader, "the log to have a leader")

    async def _superseded(self, node: int) -> str:
        kafka = self._servers.kafka

        async def moved() -> str | None:
            log = await kafka.log(self._prefix, *(n for n in kafka.names if n != node))
            gone = log["leader"] > 0 and node not in log["isr"]
            return f"broker {log['leader']} took the log over" if gone else None

        return await until(moved, "another broker to lead the log")


@contextmanager
def _fault(kind: str, target: str) -> Iterator[Fault]:
    fault = Fault(kind, target, _now())
    try:
        yield fault
    finally:
        fault.ended = _now()
