"""The real faults. Each lasts for an `async with` block, and records proof that it took effect."""

import asyncio
import signal
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager
from typing import Literal

from coordinator.chaos.checker.history import Fault
from coordinator.chaos.real.deployment import LabDeployment, Server
from coordinator.chaos.real.fault_proxy import FaultProxy, LinkFault, Way
from coordinator.chaos.real.push_tamperer import PushTamperer
from coordinator.clock import SystemClock
from coordinator.dev.local.processes import until
from coordinator.errors import CoordinatorError, InvalidInput
from coordinator.tasks import background
from coordinator.transport.redis.reader import RedisKeys

Direction = Literal["up", "down", "both"]
Block = AsyncIterator[Fault]
Injection = AbstractAsyncContextManager[Fault]

_WAYS: dict[str, list[Way]] = {"up": ["up"], "down": ["down"], "both": ["up", "down"]}
_now = SystemClock().now


class FaultBypassed(CoordinatorError):
    """Traffic bypassed a fault, so whatever was seen during it proves nothing."""


class Lab(LabDeployment):
    """A fault's `proof` is set when its block ends. It stays None if the fault met no traffic."""

    def cut(self, party: str, server: Server, direction: Direction = "both") -> Injection:
        """Reset each connection as soon as a byte goes that way. `up` is towards the server."""
        return self._link_fault(party, server, direction, LinkFault("cut"))

    def blackhole(self, party: str, server: Server, direction: Direction = "both") -> Injection:
        """Hold every byte, with no error, and deliver it late."""
        return self._link_fault(party, server, direction, LinkFault("blackhole"))

    def delay(
        self, party: str, server: Server, seconds: float, direction: Direction = "both"
    ) -> Injection:
        return self._link_fault(party, server, direction, LinkFault("delay", seconds))

    @asynccontextmanager
    async def kill(self, party: str) -> Block:
        """Kill a process with SIGKILL, and start it again after the block."""
        self._processes.require_running(party)
        try:
            with _fault("kill", party) as fault:
                self._processes.kill(party)
                fault.proof = f"process {self._processes[party].pid} is gone"
                yield fault
        finally:
            await self._start_again(party)

    @asynccontextmanager
    async def pause(self, party: str) -> Block:
        process = self._processes[party]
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
        """When the block ends, restore Redis to how it was when the block began."""
        redis, seq = self._servers.redis, self._read_seq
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
                servers.processes.kill(*servers.redis.ports)
                fault.proof = f"all {len(servers.redis.ports)} of its processes are gone"
                yield fault
        finally:
            await servers.redis.start()

    @asynccontextmanager
    async def fail_over_redis(self) -> Block:
        """Make Redis's replica miss every write during the block, and then promote it."""
        redis = self._servers.redis
        if not redis.sentinels:
            raise InvalidInput("a failover needs servers with Sentinel")
        old = await redis.primary()
        [successor] = [name for name in redis.nodes if name != old]

        async def promoted() -> bool:
            return await redis.primary() == successor

        async def batch(node: str) -> int:
            return int((await redis.ask(node, self._read_seq))[0] or 0)

        with _fault("failover", "redis") as fault:
            missed = 0
            # Sentinel will not promote a replica whose link has long been down, so it is frozen
            # with the link up, and the primary then drops what it would have sent.
            self._servers.processes[successor].send(signal.SIGSTOP)
            try:
                await redis.ask(old, ("CLIENT", "KILL", "TYPE", "replica"))
                yield fault
                missed = await batch(old)
            finally:
                self._servers.processes.kill(old)
                self._servers.processes[successor].send(signal.SIGCONT)
                missed -= await batch(successor)
                await until(promoted, "Sentinel to promote the replica")
                await redis.start_node(old, redis.ports[successor])
            fault.proof = f"Sentinel promoted {successor}, which had missed {missed} batches"
        await redis.until_healthy()

    @asynccontextmanager
    async def tamper_with_pushes(self) -> Block:
        """Flood the channels with replayed and forged messages, and keep ending subscriptions."""
        tamperer = PushTamperer(self._servers.redis, self._prefix)
        with _fault("tampering", "pushes") as fault:
            async with background(tamperer.run()):
                yield fault
            fault.proof = f"{tamperer.delivered} were delivered" if tamperer.delivered else None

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
            fault.proof = await self._await_new_leader(node)

    @asynccontextmanager
    async def isolate_log_leader(self, *, from_clients: bool = False) -> Block:
        """Black-hole the log's broker from the others, and optionally from its clients."""
        kafka, node = self._servers.kafka, await self._log_leader()
        proxies = [proxy for pair, proxy in kafka.mesh.items() if node in pair]
        hole = LinkFault("blackhole")
        link_faults = [(proxy, hole) for proxy in proxies]
        if from_clients:
            outer = LinkFault("blackhole", port=kafka.ports[node])
            link_faults += [(w, outer) for (_, to), w in self._proxies.items() if to == "kafka"]
        kind = "isolation from everyone" if from_clients else "isolation from the other brokers"
        with _fault(kind, kafka.names[node]) as fault, self._injected(link_faults, "both"):
            yield fault
            takeover = await self._await_new_leader(node)
            fault.proof = f"{takeover}, and {hole.affected_bytes} bytes were held"
        await kafka.until_healthy()

    @property
    def _read_seq(self) -> tuple[str, ...]:
        return "HGET", RedisKeys(self._prefix, "default").checkpoint, "seq"

    @asynccontextmanager
    async def _link_fault(
        self, party: str, server: Server, direction: Direction, link_fault: LinkFault
    ) -> Block:
        if direction not in _WAYS:
            raise InvalidInput("direction: must be up, down or both")
        proxy, target = self._proxy(party, server), f"{party}, {server}, {direction}"
        with (
            _fault(link_fault.kind, target) as fault,
            self._injected([(proxy, link_fault)], direction),
        ):
            yield fault
            if await asyncio.to_thread(self._bypasses_proxy, party, server):
                raise FaultBypassed(f"{party} has a connection to {server} that bypasses its proxy")
        if link_fault.affected_bytes:
            fault.proof = f"it met {link_fault.affected_bytes} bytes"
            if party in self._processes and self._processes[party].find():
                fault.proof += ", and the process has no socket that bypasses it"

    @contextmanager
    def _injected(
        self, link_faults: list[tuple[FaultProxy, LinkFault]], direction: str
    ) -> Iterator[None]:
        do = self._servers.proxy_thread.do
        for proxy, link_fault in link_faults:
            do(proxy.inject(link_fault, _WAYS[direction]))
        try:
            yield
        finally:
            for proxy, link_fault in link_faults:
                do(proxy.lift(link_fault))

    @asynccontextmanager
    async def _brokers_down(self, kind: str, target: str, names: Sequence[str]) -> Block:
        try:
            with _fault(kind, target) as fault:
                self._servers.processes.kill(*names)
                yield fault
        finally:
            for name in names:
                self._servers.processes.start(name)
        await self._servers.kafka.until_healthy()

    async def _log_leader(self) -> int:
        kafka = self._servers.kafka
        if len(kafka.names) < 3:
            raise InvalidInput("this fault needs servers with three brokers")

        async def leader() -> int:
            return max(int((await kafka.log(self._prefix))["leader"]), 0)

        return await until(leader, "the log to have a leader")

    async def _await_new_leader(self, node: int) -> str:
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
