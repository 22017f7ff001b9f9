"""The scenarios in which agents send real traffic through the real proxy."""

import asyncio
import signal
import time
from abc import abstractmethod
from collections import Counter
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from itertools import count, cycle
from pathlib import Path
from random import Random
from typing import Any

import aiohttp
import psutil

from coordinator import Unavailable
from coordinator.chaos.checker.history import Fault, SandboxRef
from coordinator.chaos.clients import Clients
from coordinator.chaos.real.agents import Traffic
from coordinator.chaos.real.lab import Injection
from coordinator.chaos.real.proxy_fleet import ProxyFleet
from coordinator.chaos.real.run import OnFault, RealRun
from coordinator.chaos.tenants import WORKSPACES
from coordinator.dev.local.processes import HOST, free_port, python, until
from coordinator.protocol import tokens
from coordinator.protocol.claims import Bearer
from coordinator.protocol.timing import DEFAULT_LEASE_MS
from coordinator.tasks import background

SUPERVISORS, SANDBOXES = 3, 12
REVISE_EVERY_S = 1.0
SPREAD_S = 90
TOKEN_LIFE_S = 12 * 3600

Load = Coroutine[Any, Any, None]


class AgentRun(RealRun):
    """Throughout, an authority keeps allowing other hosts, which must disturb no request."""

    async def _start(self, exits: AsyncExitStack, clients: Clients, enrolment_key: Path) -> None:
        self._clients, self._random = clients, Random(self._seed)
        self._fleet = fleet = ProxyFleet(self._lab, clients, self._folder / "proxy", enrolment_key)
        self._traffic = Traffic(clients.history.requests, clients.clock.now, self._random)
        self._sandboxes = [SandboxRef(WORKSPACES[n % 2], f"agent-{n}") for n in range(SANDBOXES)]
        fleet.upstream.app.add_routes([self._traffic.route])
        await exits.enter_async_context(fleet.upstream.running())
        fleet.start_credential_service(WORKSPACES)
        await asyncio.gather(*(fleet.add_supervisor() for _ in range(SUPERVISORS)))
        await fleet.until_it_says("credentials", "listening on")
        self._loads = await self._add_sandboxes(exits)
        await self._until_running(clients.history, SANDBOXES)

    async def _add_sandboxes(self, exits: AsyncExitStack) -> list[Callable[[], Load]]:
        """Every agent makes requests, and most also hold streams. The first is never quiet."""
        traffic, url, loads = self._traffic, self._fleet.upstream.url, []
        habits = [traffic.stream_without_a_gap, *[traffic.stream, traffic.stream, traffic.poll] * 4]
        for sandbox, habit in zip(self._sandboxes, habits, strict=False):
            agent = await self._fleet.add_sandbox(exits, sandbox)
            client = await exits.enter_async_context(agent.python())
            loads += [partial(each, sandbox, client, url) for each in (habit, traffic.poll)]
        return list(loads)

    async def _disturb(self, clients: Clients, seconds: float, on_fault: OnFault) -> None:
        self._on_fault = on_fault
        async with background(self._revise()), asyncio.TaskGroup() as group:
            for load in self._loads:
                group.create_task(load())
            await self._inject(clients.clock.now() + seconds)
            self._traffic.stopping.set()

    @abstractmethod
    async def _inject(self, end: float) -> None: ...

    async def _revise(self) -> None:
        clients, keys = self._clients, self._clients.tenants.authorities
        for number in count():
            sandbox = self._random.choice(self._sandboxes)
            own = keys[sandbox.workspace]
            policy = self._fleet.policy(f"host-{number}.test")
            await clients.ask(own, "revise", sandbox, policy=policy, command_id=f"r{number}")
            if number % 10 == 0:
                await clients.ask(own, "revise", sandbox, policy=policy, policy_revision=0)
                stranger = next(key for key in keys.values() if key is not own)
                await clients.ask(stranger, "suspend", sandbox)
            await asyncio.sleep(REVISE_EVERY_S)

    @asynccontextmanager
    async def _fault(self, kind: str, target: str, proof: str) -> AsyncIterator[None]:
        fault = Fault(kind, target, self._clients.clock.now())
        yield
        fault.ended, fault.proof = self._clients.clock.now(), proof
        self._clients.history.faults.append(fault)
        self._on_fault(fault)

    async def _replace_supervisor(self, party: str, stop_first: bool) -> None:
        fleet, name = self._fleet, await until(lambda: self._fleet.live_replica(party), party)
        async with self._fault("replacement", party, "it exited, and another has joined"):
            if not stop_first:
                await fleet.add_supervisor()
            await fleet.stop(party)
            fleet.supervisors.remove(party)
            self._dead.add(name)
            self._stopped.add(party)
            if stop_first:
                await fleet.add_supervisor()

    def _owned_by(self, name: str) -> set[SandboxRef]:
        self._read_spans(history := self._clients.history)
        return {s.sandbox for s in history.spans if s.replica_name == name and not s.closed}


class RollingDeploy(AgentRun):
    async def _inject(self, end: float) -> None:
        """The first round starts each new supervisor first. The second stops the old one first."""
        history, now = self._clients.history, self._clients.clock.now
        began = now()
        for stop_first in (False, True):
            await asyncio.gather(self._replace_workers(), self._replace_supervisors(stop_first))
        history.deploys.append((began, now()))
        with suppress(Unavailable):  # the checker reports it
            await until(self._is_even, "the sessions to spread", SPREAD_S)

    async def _replace_workers(self) -> None:
        for party in self._lab._workers:
            await asyncio.sleep(self._random.uniform(1, 4))
            async with self._fault("replacement", party, "it exited, and another is ready"):
                await self._fleet.stop(party)
                await self._lab._start_again(party)

    async def _replace_supervisors(self, stop_first: bool) -> None:
        for party in list(self._fleet.supervisors):
            await self._replace_supervisor(party, stop_first)

    async def _is_even(self) -> bool:
        self._read_spans(history := self._clients.history)
        held = Counter(span.replica_name for span in history.spans if not span.closed)
        return list(held.values()) == [SANDBOXES // SUPERVISORS] * SUPERVISORS


class SupervisorCrash(AgentRun):
    async def _inject(self, end: float) -> None:
        """Only the requests of the sandboxes that the victim owns may fail."""
        clients = self._clients
        for strike in cycle([self._kill, self._kill, self._pause]):
            await asyncio.sleep(self._random.uniform(1, 3))
            names = {await self._fleet.live_replica(p): p for p in self._fleet.supervisors}
            name = max(filter(None, names), key=lambda each: len(self._owned_by(each)))
            self._traffic.expose(self._owned_by(name))
            await strike(names[name], name)
            await self._until_running(clients.history, SANDBOXES)
            await until(partial(self._fleet.live_replica, names[name]), "a new replica")
            self._traffic.expose(set())
            if clients.clock.now() >= end:
                return

    async def _kill(self, party: str, name: str) -> None:
        async with self._fault("kill", name, "its parent started another"):
            self._child(party, name).kill()
            self._dead.add(name)
            self._clients.history.seen_dead.append(name)
            await self._until_running(self._clients.history, SANDBOXES)

    async def _pause(self, party: str, name: str) -> None:
        async with self._fault("pause", name, "it was stopped for longer than its lease"):
            (child := self._child(party, name)).send_signal(signal.SIGSTOP)
            await asyncio.sleep(1.3 * self._clients.history.lease_s)
            child.send_signal(signal.SIGCONT)

    def _child(self, party: str, name: str) -> psutil.Process:
        return next(c for c in self._fleet.children(party) if name == f"{party}:{c.pid}")


class SleepAndWake(AgentRun):
    async def _add_sandboxes(self, exits: AsyncExitStack) -> list[Callable[[], Load]]:
        address, callers, loads = f"{HOST}:{free_port()}", {}, []
        self._lab.start("api", python("coordinator", "api", "--listen", address))
        claims = Bearer(cell=self._clients.connection.cell, exp=int(time.time()) + TOKEN_LIFE_S)
        for workspace, key in self._clients.tenants.authorities.items():
            bearer = {"Authorization": f"Bearer {tokens.issue(key, claims)}"}
            # uvicorn closes a kept connection after 5 s, which a caller could race.
            fresh = aiohttp.TCPConnector(force_close=True)
            client = aiohttp.ClientSession(headers=bearer, connector=fresh)
            callers[workspace] = await exits.enter_async_context(client)
        for sandbox in self._sandboxes:
            await self._fleet.add_sandbox(exits, sandbox, suspend_after_idle=1)
            url = f"http://{address}/v1/workspaces/{sandbox.workspace}/sandboxes/{sandbox.id}"
            url += f"/ports/{self._fleet.upstream.plain_port}"
            loads.append(partial(self._traffic.visit, sandbox, callers[sandbox.workspace], url))
        await self._fleet.until_it_says("api", address)
        return list(loads)

    async def _inject(self, end: float) -> None:
        lab, history = self._lab, self._clients.history
        if history.lease_s * 1000 < DEFAULT_LEASE_MS:  # so short a lease may lapse in a takeover
            self._traffic.expose(set(self._sandboxes))
        faults: list[Callable[[], Injection]] = [
            lambda: lab.kill(lab.leader()),
            lab.flush_redis,
            lab.tamper_with_pushes,
            lambda: lab.delay(self._fleet.supervisors[-1], "kafka", 0.5),
        ]
        async with background(*map(self._put_to_sleep, self._sandboxes)):
            for fault in cycle(faults):
                for held in await self._hold([fault()], self._random.uniform(2, 5), history):
                    self._on_fault(held)
                await self._replace_supervisor(self._fleet.supervisors[0], stop_first=False)
                if self._clients.clock.now() >= end:
                    break
        if not any(call.kind == "suspend" and call.outcome == "ok" for call in history.calls):
            history.caveats.append("no sandbox went to sleep")

    async def _put_to_sleep(self, sandbox: SandboxRef) -> None:
        key = self._clients.tenants.authorities[sandbox.workspace]
        authority = self._clients.authorities[key]
        while True:
            await asyncio.sleep(self._random.uniform(0, 0.5))
            with suppress(Unavailable):
                status = await authority.lookup(sandbox.id, workspace=sandbox.workspace)
                if status and status.suspend_advised:
                    since = status.idle_since_ms
                    await self._clients.ask(key, "suspend", sandbox, if_idle_since=since)
                elif status and self._random.random() < 0.03:  # whatever it is doing
                    await self._clients.ask(key, "suspend", sandbox)


RUNS: dict[str, type[AgentRun]] = {
    "rolling-deploy": RollingDeploy,
    "supervisor-crash": SupervisorCrash,
    "sleep-and-wake": SleepAndWake,
}
