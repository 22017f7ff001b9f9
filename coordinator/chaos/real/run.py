"""One run on real servers: set up, inject faults under load, heal, and demand recovery."""

import asyncio
import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path

from coordinator.chaos.checker.history import Fault, History, LogRecord
from coordinator.chaos.clients import Clients
from coordinator.chaos.final_state import await_recovery
from coordinator.chaos.real.lab import FaultBypassed, Injection, Lab
from coordinator.chaos.real.replica import SpanFiles
from coordinator.chaos.real.scenarios import CLIENT, MIXED, REPLICAS, SCENARIOS
from coordinator.chaos.real.servers import LabServers
from coordinator.chaos.tenants import Tenants, empty_history, unix_offset_s
from coordinator.config import read_config
from coordinator.dev.local.processes import until
from coordinator.files import write_durably
from coordinator.replay.log_reader import records
from coordinator.transport.connection import Connection, connect
from coordinator.transport.ports import Topic

STAMP_ERROR_S = 0.002

OnFault = Callable[[Fault], object]


def servers_for(scenario: str, folder: Path) -> LabServers:
    needs = (
        SCENARIOS[scenario].needs if scenario in SCENARIOS else "both" if scenario == MIXED else ""
    )
    brokers = 3 if needs in ("three brokers", "both") else 1
    return LabServers(folder, brokers=brokers, sentinel=needs in ("sentinel", "both"))


class RealRun(ABC):
    _replicas: tuple[str, ...] = REPLICAS

    def __init__(
        self, servers: LabServers, folder: Path, scenario: str, seed: int, rate: int = 1
    ) -> None:
        """`rate` is how many actions a second its callers attempt. Most send one command."""
        self._lab, self._folder = Lab(servers, folder), folder
        self._scenario, self._seed, self._rate = scenario, seed, rate
        self._spans = SpanFiles(folder / "logs")
        self._dead: set[str] = set()
        """The names of replicas whose processes are known to have died."""
        self._stopped: set[str] = set()
        """The parties that were stopped for good."""

    async def run(self, seconds: float, timing: dict[str, int], on_fault: OnFault) -> History:
        async with AsyncExitStack() as exits:
            exits.callback(self._lab._close)
            clients = await self._set_up(exits, timing)
            history = clients.history
            history.began = clients.clock.now()
            await self._disturb(clients, seconds, on_fault)
            await await_recovery(clients, lambda: self._read_spans(history))
            await self._read_log(clients)
            history.lanes = await self._read_lanes(clients.connection)
            history.failures += self._failures()
            return history

    @abstractmethod
    async def _start(self, exits: AsyncExitStack, clients: Clients, enrolment_key: Path) -> None:
        """Start the replicas, and return once every sandbox is active."""

    @abstractmethod
    async def _disturb(self, clients: Clients, seconds: float, on_fault: OnFault) -> None:
        """Inject the faults under load, and return once both have stopped."""

    async def _set_up(self, exits: AsyncExitStack, timing: dict[str, int]) -> Clients:
        lab = self._lab
        lab._replicas = self._replicas
        await lab._provision(timing, receipts=True)
        await lab._start_workers(2)
        config = read_config(lab.config(CLIENT), {})
        connection = await exits.enter_async_context(connect(config))
        tenants, clock = Tenants(connection.entropy), connection.clock
        history = empty_history(connection, config.timing, clock)
        await tenants.declare(connection, config.key("operator"))
        write_durably(enrolment := self._folder / "keys" / "shared.pem", tenants.enrolment.to_pem())
        clients = Clients(connection, tenants, config.key("operator"), history, connection.clock)
        await exits.enter_async_context(clients.open())
        await self._start(exits, clients, enrolment)
        for party in (CLIENT, *lab._replicas, *lab._workers):
            if not await lab._advertises_only_its_proxy(party):
                history.caveats.append(f"Kafka tells {party} of an address that is not its proxy")
        return clients

    async def _until_running(self, history: History, sandboxes: int) -> None:
        async def running() -> bool:
            self._read_spans(history)
            return sum(not span.closed for span in history.spans) == sandboxes

        await until(running, "every sandbox to be active")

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
                        self._dead.add(f"{fault.target}:{pid}")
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
        history.spans = self._spans.read(self._dead)

    def _failures(self) -> list[str]:
        processes = self._lab._processes.values()
        ended = (each.role for each in processes if not each.find())
        failures = [f"{party} has exited" for party in ended if party not in self._stopped]
        for process in processes:
            output = process.output()
            # asyncio complains of futures that aiokafka abandons, which does no harm.
            errors = re.findall(
                r" ERROR ((?:cell |the handler |a connection |preparing ).*)", output
            )
            failures += [f"{process.role}: {error}" for error in errors]
        return failures
