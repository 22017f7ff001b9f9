"""One run on real servers: set up, inject faults under load, heal, and demand recovery."""

import asyncio
import re
from collections import defaultdict
from collections.abc import Callable
from contextlib import AsyncExitStack
from pathlib import Path
from random import Random

from coordinator.chaos.cast import Cast, blank_history, unix_offset_s
from coordinator.chaos.checker.history import Fault, History, Logged
from coordinator.chaos.clients import Clients
from coordinator.chaos.ending import await_ending
from coordinator.chaos.real.crew import until
from coordinator.chaos.real.lab import Injection, Lab, Leak
from coordinator.chaos.real.replica import SpanFiles
from coordinator.chaos.real.scenarios import CLIENT, MIXED, REPLICAS, SCENARIOS
from coordinator.chaos.real.servers import Servers
from coordinator.chaos.runtimes import Runtimes
from coordinator.chaos.workload import Workload
from coordinator.config import read_config
from coordinator.dev.local import calls
from coordinator.dev.local.processes import python
from coordinator.files import write_durably
from coordinator.protocol.timing import DEFAULT_LEASE_MS
from coordinator.replay.log_reader import records
from coordinator.tasks import background
from coordinator.transport.connection import connect
from coordinator.transport.ports import Topic

BUSY, BYSTANDERS = 12, 6
PACE_S = 0.5
SHORTEST_FAULT_S = 1.0
STAMP_ERROR_S = 0.002


def servers_for(scenario: str, folder: Path) -> Servers:
    needs = "both" if scenario == MIXED else SCENARIOS[scenario].needs
    brokers = 3 if needs in ("three brokers", "both") else 1
    return Servers(folder, brokers=brokers, sentinel=needs in ("sentinel", "both"))


class Run:
    def __init__(self, servers: Servers, folder: Path, scenario: str, seed: int) -> None:
        self._lab, self._folder = Lab(servers, folder), folder
        self._scenario, self._seed = scenario, seed
        self._spans = SpanFiles(folder / "logs")
        self._held: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def go(
        self, seconds: float, timing: dict[str, int], tell: Callable[[Fault], object]
    ) -> History:
        async with AsyncExitStack() as exits:
            exits.callback(self._lab._close)
            clients = await self._set_up(exits, timing)
            history, mixed = clients.history, self._scenario == MIXED
            history.began, boot_s = clients.clock.now(), unix_offset_s(clients.clock)
            async with background(self._workload.run(disruptive=mixed)):
                storms = (self._storm(clients, lane, seconds, tell) for lane in range(1 + mixed))
                await asyncio.gather(*storms)
            await await_ending(clients, lambda: self._read_spans(history))
            connection = clients.connection
            _, end = await until(lambda: connection.bus.bounds(Topic.LOG, 0), "the log's end")
            # The brokers stamp records by the wall clock, so any change in it counts for the cell.
            boot_s = max(boot_s, unix_offset_s(connection.clock)) + STAMP_ERROR_S
            async for record in records(connection, Topic.LOG, 0, end):
                history.log.append(
                    Logged(record.offset, record.value, record.at_ms / 1000 - boot_s)
                )
            history.failures += self._failures()
            return history

    async def _set_up(self, exits: AsyncExitStack, timing: dict[str, int]) -> Clients:
        lab = self._lab
        await lab._provision(timing, receipts=True)
        await lab._start_workers(2)
        config = read_config(lab.config(CLIENT), {})
        connection = await exits.enter_async_context(connect(config))
        cast, history = (
            Cast(connection.entropy),
            blank_history(connection, config.timing, connection.clock),
        )
        await cast.declare(connection, config.key("operator"))
        runtimes = Runtimes(
            connection, cast.runtime, connection.clock, history.writes, connection.clock.now
        )
        port = await exits.enter_async_context(calls.listen(runtimes.answer))
        write_durably(enrolment := self._folder / "keys" / "shared.pem", cast.enrolment.to_pem())
        for name in REPLICAS:
            lab.start(
                name, python("coordinator.chaos.real.replica", name, str(port), str(enrolment))
            )
        for party in (CLIENT, *REPLICAS, *lab._workers):
            if not await lab._advertises_only_its_wire(party):
                history.doubts.append(f"Kafka tells {party} of an address that is not its wire")
        clients = Clients(connection, cast, config.key("operator"), history, connection.clock)
        await exits.enter_async_context(clients.open())
        self._workload = Workload(clients, runtimes, Random(self._seed), PACE_S)

        async def joined() -> bool:
            return sum(r.state == "live" for r in await clients.operator.replicas()) == len(
                REPLICAS
            )

        async def running() -> bool:
            self._read_spans(history)
            return sum(not span.closed for span in history.spans) == BUSY + BYSTANDERS

        await until(joined, "the replicas to join")
        await self._workload.populate(BUSY, BYSTANDERS)
        await until(running, "every sandbox to be active")
        if self._scenario != MIXED and config.timing.lease_ms >= DEFAULT_LEASE_MS:
            history.survivors = self._workload.bystanders
            history.undisturbed = history.survivors if SCENARIOS[self._scenario].seamless else []
        return clients

    async def _storm(
        self, clients: Clients, lane: int, seconds: float, tell: Callable[[Fault], object]
    ) -> None:
        history, clock, random = clients.history, clients.clock, Random(f"{self._seed} {lane}")
        names = list(SCENARIOS) if self._scenario == MIXED else [self._scenario]
        episodes = {name: SCENARIOS[name].episodes(self._lab, random) for name in names}
        deck: list[str] = []
        end, lease_s = history.began + seconds, history.lease_s
        while clock.now() + SHORTEST_FAULT_S <= end:
            name = (deck := deck or random.sample(names, len(names))).pop()
            scenario = SCENARIOS[name]
            # Some end within a lease, and most outlast one.
            lasts_s = lease_s * random.choice([0.3, 0.7, 1.3, 1.6, 1.6])
            if scenario.once and self._scenario != MIXED:
                lasts_s = seconds
            async with self._held[scenario.holds or f"lane {lane}"]:
                lasts_s = max(min(lasts_s, end - clock.now()), SHORTEST_FAULT_S)
                for fault in await self._hold(next(episodes[name]), lasts_s, history):
                    tell(fault)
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
                        self._workload.dead.add(
                            f"{fault.target}:{self._lab._crew[fault.target].pid}"
                        )
                await asyncio.sleep(seconds)
        except Leak as leak:
            history.doubts.append(str(leak))
        history.faults += faults
        return faults

    def _read_spans(self, history: History) -> None:
        history.spans = self._spans.read(self._workload.dead)

    def _failures(self) -> list[str]:
        processes = self._lab._crew.processes.values()
        failures = [f"{process.role} has exited" for process in processes if not process.find()]
        for process in processes:
            said = Path(process.log).read_text(errors="replace")
            # asyncio complains of futures that aiokafka abandons, which does no harm.
            errors = re.findall(r" ERROR ((?:cell |the handler ).*)", said)
            failures += [f"{process.role}: {error}" for error in errors]
        return failures
