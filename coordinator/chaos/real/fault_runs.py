"""The scenarios in which faults strike while clients send every kind of command."""

import asyncio
from collections import defaultdict
from contextlib import AsyncExitStack
from pathlib import Path
from random import Random

from coordinator.chaos.clients import Clients
from coordinator.chaos.real.run import OnFault, RealRun
from coordinator.chaos.real.scenarios import MIXED, REPLICAS, SCENARIOS, WITH_A_SUPERVISOR, Variants
from coordinator.chaos.runtimes import RecordingRuntimes
from coordinator.chaos.workload import Workload
from coordinator.dev.local import rpc
from coordinator.dev.local.processes import python, until
from coordinator.protocol.timing import DEFAULT_LEASE_MS
from coordinator.tasks import background

LEAST_BUSY, BYSTANDERS = 12, 6
LEAST_CALLERS = 3
PACE_S = 0.5
SHORTEST_FAULT_S = 1.0
_ALL = SCENARIOS | WITH_A_SUPERVISOR


class FaultRun(RealRun):
    async def _start(self, exits: AsyncExitStack, clients: Clients, enrolment_key: Path) -> None:
        history, clock, callers = clients.history, clients.clock, round(self._rate * PACE_S)
        callers, busy = max(callers, LEAST_CALLERS), max(callers, LEAST_BUSY)
        runtimes = RecordingRuntimes(
            clients.connection, clients.tenants.runtime, clock, history.writes, clock.now
        )
        await self._start_replicas(exits, clients, runtimes, enrolment_key)
        self._workload = Workload(clients, runtimes, Random(self._seed), PACE_S, callers)
        self._workload.dead = self._dead
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

        async def joined() -> bool:
            replicas = await clients.operator.replicas()
            return sum(replica.state == "live" for replica in replicas) == len(self._lab._replicas)

        await until(joined, "the replicas to join")
        await self._workload.populate(busy, BYSTANDERS)
        await self._until_running(history, busy + BYSTANDERS)
        if self._scenario != MIXED and history.lease_s * 1000 >= DEFAULT_LEASE_MS:
            history.survivors = self._workload.bystanders
            history.undisturbed = history.survivors if _ALL[self._scenario].seamless else []

    async def _start_replicas(
        self,
        exits: AsyncExitStack,
        clients: Clients,
        runtimes: RecordingRuntimes,
        enrolment_key: Path,
    ) -> None:
        port = await exits.enter_async_context(rpc.listen(runtimes.answer))
        for name in (each for each in self._lab._replicas if each in REPLICAS):
            command = python("coordinator.chaos.real.replica", name, str(port), str(enrolment_key))
            self._lab.start(name, command)

    def _deck(self, nemesis: int, random: Random) -> list[str]:
        """Return the scenarios to draw, from the last."""
        names = list(SCENARIOS) if self._scenario == MIXED else [self._scenario]
        return random.sample(names, len(names))

    async def _disturb(self, clients: Clients, seconds: float, on_fault: OnFault) -> None:
        mixed = self._scenario == MIXED
        async with background(self._workload.run(disruptive=mixed)):
            nemeses = (self._nemesis(clients, n, seconds, on_fault) for n in range(1 + mixed))
            await asyncio.gather(*nemeses)

    async def _nemesis(
        self, clients: Clients, number: int, seconds: float, on_fault: OnFault
    ) -> None:
        history, clock, random = clients.history, clients.clock, Random(f"{self._seed} {number}")
        unused: defaultdict[str, Variants] = defaultdict(list)
        deck: list[str] = []
        end, lease_s = history.began + seconds, history.lease_s
        while clock.now() + SHORTEST_FAULT_S <= end:
            name = (deck := deck or self._deck(number, random)).pop()
            scenario = _ALL[name]
            # Some end within a lease, and most outlast one.
            lasts_s = lease_s * random.choice([0.3, 0.7, 1.3, 1.6, 1.6])
            if scenario.outlasts_a_lease:
                lasts_s = 2 * lease_s
            if scenario.once and self._scenario != MIXED:
                lasts_s = seconds
            async with self._locks[scenario.locks or f"nemesis {number}"]:
                lasts_s = max(min(lasts_s, end - clock.now()), SHORTEST_FAULT_S)
                episode = scenario.episode(self._lab, random, unused[name])
                for fault in await self._hold(episode, lasts_s, history):
                    on_fault(fault)
            await clock.sleep(min(lease_s * random.uniform(0.2, 0.5), end - clock.now()))
