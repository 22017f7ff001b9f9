"""One run on real servers: set up, inject faults under load, heal, and demand recovery."""

import asyncio
import re
from collections import defaultdict
from collections.abc import Callable
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from random import Random

from coordinator.chaos.checker.history import Fault, History, LogRecord
from coordinator.chaos.clients import Clients
from coordinator.chaos.final_state import await_recovery
from coordinator.chaos.real.lab import FaultBypassed, Injection, Lab
from coordinator.chaos.real.replica import SpanFiles
from coordinator.chaos.real.scenarios import CLIENT, MIXED, REPLICAS, SCENARIOS, Variants
from coordinator.chaos.real.servers import LabServers
from coordinator.chaos.runtimes import RecordingRuntimes
from coordinator.chaos.tenants import Tenants, empty_history, unix_offset_s
from coordinator.chaos.workload import Workload
from coordinator.config import read_config
from coordinator.dev.local import rpc
from coordinator.dev.local.processes import python, until
from coordinator.files import write_durably
from coordinator.protocol.timing import DEFAULT_LEASE_MS
from coordinator.replay.log_reader import records
from coordinator.tasks import background
from coordinator.transport.connection import Connection, connect
from coordinator.transport.ports import Topic

LEAST_BUSY, BYSTANDERS = 12, 6
LEAST_CALLERS = 3
PACE_S = 0.5
SHORTEST_FAULT_S = 1.0
STAMP_ERROR_S = 0.002


def servers_for(scenario: str, folder: Path) -> LabServers:
    needs = "both" if scenario == MIXED else SCENARIOS[scenario].needs
    brokers = 3 if needs in ("three brokers", "both") else 1
    return LabServers(folder, brokers=brokers, sentinel=needs in ("sentinel", "both"))


class ScenarioRun:
    def __init__(
        self, servers: LabServers, folder: Path, scenario: str, seed: int, rate: int = 1
    ) -> None:
        """`rate` is how many actions a second its callers attempt. Most send one command."""
        self._callers = max(round(rate * PACE_S), LEAST_CALLERS)
        self._busy = max(self._callers, LEAST_BUSY)
        self._lab, self._folder = Lab(servers, folder), folder
        self._scenario, self._seed = scenario, seed
        self._spans = SpanFiles(folder / "logs")
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def run(
        self, seconds: float, timing: dict[str, int], on_fault: Callable[[Fault], object]
    ) -> History:
        async with AsyncExitStack() as exits:
            exits.callback(self._lab._close)
            clients = await self._set_up(exits, timing)
            history, mixed = clients.history, self._scenario == MIXED
            history.began = clients.clock.now()
            async with background(self._workload.run(disruptive=mixed)):
                nemeses = (self._nemesis(clients, n, seconds, on_fault) for n in range(1 + mixed))
                await asyncio.gather(*nemeses)
            await await_recovery(clients, lambda: self._read_spans(history))
            await self._read_log(clients)
            history.lanes = await self._read_lanes(clients.connection)
            history.failures += self._failures()
            return history

    async def _set_up(self, exits: AsyncExitStack, timing: dict[str, int]) -> Clients:
        lab = self._lab
        await lab._provision(timing, receipts=True)
        await lab._start_workers(2)
        config = read_config(lab.config(CLIENT), {})
        connection = await exits.enter_async_context(connect(config))
        tenants, clock = Tenants(connection.entropy), connection.clock
        history = empty_history(connection, config.timing, clock)
        await tenants.declare(connection, config.key("operator"))
        runtimes = RecordingRuntimes(connection, tenants.runtime, clock, history.writes, clock.now)
        port = await exits.enter_async_context(rpc.listen(runtimes.answer))
        write_durably(enrolment := self._folder / "keys" / "shared.pem", tenants.enrolment.to_pem())
        for name in REPLICAS:
            command = python("coordinator.chaos.real.replica", name, str(port), str(enrolment))
            lab.start(name, command)
        for party in (CLIENT, *REPLICAS, *lab._workers):
            if not await lab._advertises_only_its_proxy(party):
                history.caveats.append(f"Kafka tells {party} of an address that is not its proxy")
        clients = Clients(connection, tenants, config.key("operator"), history, connection.clock)
        await exits.enter_async_context(clients.open())
        self._workload = Workload(clients, runtimes, Random(self._seed), PACE_S, self._callers)

        async def joined() -> bool:
            replicas = await clients.operator.replicas()
            return sum(replica.state == "live" for replica in replicas) == len(REPLICAS)

        async def running() -> bool:
            self._read_spans(history)
            return sum(not span.closed for span in history.spans) == self._busy + BYSTANDERS

        await until(joined, "the replicas to join")
        await self._workload.populate(self._busy, BYSTANDERS)
        await until(running, "every sandbox to be active")
        if self._scenario != MIXED and config.timing.lease_ms >= DEFAULT_LEASE_MS:
            history.survivors = self._workload.bystanders
            history.undisturbed = history.survivors if SCENARIOS[self._scenario].seamless else []
        return clients

    async def _nemesis(
        self, clients: Clients, number: int, seconds: float, on_fault: Callable[[Fault], object]
    ) -> None:
        history, clock, random = clients.history, clients.clock, Random(f"{self._seed} {number}")
        names = list(SCENARIOS) if self._scenario == MIXED else [self._scenario]
        unused: defaultdict[str, Variants] = defaultdict(list)
        deck: list[str] = []
        end, lease_s = history.began + seconds, history.lease_s
        while clock.now() + SHORTEST_FAULT_S <= end:
            name = (deck := deck or random.sample(names, len(names))).pop()
            scenario = SCENARIOS[name]
            # Some end within a lease, and most outlast one.
            lasts_s = lease_s * random.choice([0.3, 0.7, 1.3, 1.6, 1.6])
            if scenario.once and self._scenario != MIXED:
                lasts_s = seconds
            async with self._locks[scenario.locks or f"nemesis {number}"]:
                lasts_s = max(min(lasts_s, end - clock.now()), SHORTEST_FAULT_S)
                episode = scenario.episode(self._lab, random, unused[name])
                for fault in await self._hold(episode, lasts_s, history):
                    on_fault(fault)
            await clock.sleep(min(lease_s * random.uniform(0.2, 0.5), end - clock.now()))

    async def _hold(
        self, episode: list[Injection], seconds: float, history: History
    ) -> list[Fault]:
        faults: list[Fault] = []
        try:
            async with AsyncExitStack() as exits:
                for injection in episode:
                    faults.append(fault := await exits.enter_async_context(injection))
                    if fault.kind == "kill" and fault.target in REPLICAS:
                        pid = self._lab._processes[fault.target].pid
                        self._workload.dead.add(f"{fault.target}:{pid}")
                await asyncio.sleep(seconds)
        except FaultBypassed as error:
            history.caveats.append(str(error))
        history.faults += faults
        return faults

    async def _read_log(self, clients: Clients) -> None:
        """Add the log's new records to the history."""
        connection, history = clients.connection, clients.history
        _, end = await until(lambda: connection.bus.bounds(Topic.LOG, 0), "the log's end")
        # Brokers stamp records by the wall clock. If it was adjusted, favour the cell.
        boot_s = max(history.unix_offset_s, unix_offset_s(connection.clock)) + STAMP_ERROR_S
        start = history.log[-1].offset + 1 if history.log else 0
        async for record in records(connection, Topic.LOG, start, end):
            history.log.append(LogRecord(record.offset, record.value, record.at_ms / 1000 - boot_s))

    async def _read_lanes(self, connection: Connection) -> list[bytes]:
        found: list[bytes] = []
        for lane in (Topic.COMMANDS, Topic.REVOCATIONS):
            first, end = await until(partial(connection.bus.bounds, lane, 0), "a lane's end")
            found += [record.value async for record in records(connection, lane, first, end)]
        return found

    def _read_spans(self, history: History) -> None:
        history.spans = self._spans.read(self._workload.dead)

    def _failures(self) -> list[str]:
        processes = self._lab._processes.values()
        failures = [f"{process.role} has exited" for process in processes if not process.find()]
        for process in processes:
            output = process.output()
            # asyncio complains of futures that aiokafka abandons, which does no harm.
            errors = re.findall(r" ERROR ((?:cell |the handler ).*)", output)
            failures += [f"{process.role}: {error}" for error in errors]
        return failures
