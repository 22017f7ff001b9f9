"""A cell on a lab's servers, in which every party has wires and a configuration of its own."""

import re
import secrets
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal

import psutil
import tomli_w

from coordinator.chaos.real.crew import Crew, until
from coordinator.chaos.real.servers import Servers
from coordinator.chaos.real.wires import Wire, as_kafka_spells, as_sentinel_spells
from coordinator.config import CONFIG_VARIABLE, read_config, read_toml
from coordinator.dev.local.processes import HOST, free_ports, python
from coordinator.errors import InvalidInput
from coordinator.files import write_durably
from coordinator.ops.provision.cells import Plan, provision
from coordinator.protocol.values import NAME_PATTERN
from coordinator.transport.kafka.bus import admin

Server = Literal["kafka", "redis"]


class Deployment:
    def __init__(self, servers: Servers, folder: Path) -> None:
        self._servers, self._folder = servers, folder
        self._prefix = f"lab-{secrets.token_hex(4)}"
        self._crew = Crew(folder / "logs")
        self._wires: dict[tuple[str, Server], Wire] = {}
        self._workers: list[str] = []

    def config(self, party: str) -> Path:
        """A configuration with every key, whose links belong to `party` alone."""
        if not re.fullmatch(NAME_PATTERN, party) or party == "coordinator":
            raise InvalidInput("party: must be lower-case letters, digits and hyphens")
        path = self._folder / f"{party}.toml"
        if (party, "kafka") not in self._wires:
            values = read_toml(self._folder / "coordinator.toml")
            relays = self._lay(party, "kafka").ports.values()
            values["kafka"]["bootstrap"] = ",".join(f"{HOST}:{port}" for port in relays)
            values["redis"] |= self._servers.redis.settings(self._lay(party, "redis").ports)
            write_durably(path, tomli_w.dumps(values).encode())
        return path

    def start(self, party: str, command: Sequence[str]) -> int:
        """Run a process with COORDINATOR_CONFIG set to the party's. Returns its pid."""
        if party in self._crew.processes and self._crew[party].find():
            raise InvalidInput(f"{party} is already running")
        return self._crew.start(party, command, **{CONFIG_VARIABLE: str(self.config(party))}).pid

    def leader(self) -> str:
        """The worker that has led the highest term."""

        def term(worker: str) -> int:
            said = Path(self._crew[worker].log).read_text(errors="replace")
            return max(map(int, re.findall(r"leading term (\d+)", said)), default=0)

        return max(self._workers, key=term)

    async def _provision(self, timing: dict[str, int], receipts: bool) -> None:
        kafka, redis = self._servers.kafka, self._servers.redis.settings()
        plan = Plan(
            kafka=kafka.settings().bootstrap,
            redis=redis["url"],
            sentinels=redis.get("sentinels"),
            prefix=self._prefix,
            receipts=receipts,
            replication=len(kafka.names),
            shared_partitions=len(kafka.names),
            timing=timing,
        )
        await provision(self._folder, plan)

    async def _start_workers(self, count: int) -> None:
        self._workers = [f"worker-{number + 1}" for number in range(count)]
        for name in self._workers:
            self.start(name, python("coordinator", "serve", "--ready-file", f"{name}.ready"))
        for name in self._workers:
            await self._until_ready(name)

    async def _start_again(self, party: str) -> None:
        (self._crew.logs / f"{party}.ready").unlink(missing_ok=True)
        self._crew.start(party)
        await self._until_ready(party)

    async def _until_ready(self, party: str) -> None:
        async def joined() -> bool:
            self._crew.require_running(party)
            return (self._crew.logs / f"{party}.ready").exists()

        if party in self._workers:
            await until(joined, f"{party} to join the workers' group")

    def _wire(self, party: str, server: Server) -> Wire:
        if (party, server) not in self._wires:
            raise InvalidInput(f"{party} has no link to {server}; it gets one from `config`")
        return self._wires[party, server]

    def _lay(self, party: str, server: Server) -> Wire:
        servers, wire = self._servers, Wire()
        targets = list((servers.kafka if server == "kafka" else servers.redis).ports.values())
        spelling = as_kafka_spells if server == "kafka" else as_sentinel_spells
        for target, port in zip(targets, free_ports(len(targets)), strict=True):
            servers.switchboard.do(wire.relay(target, (HOST, port), spelling))
        self._wires[party, server] = wire
        return wire

    async def _advertises_only_its_wire(self, party: str) -> bool:
        async with admin(read_config(self.config(party), {}).kafka) as client:
            told = {broker["port"] for broker in (await client.describe_cluster())["brokers"]}
        return told <= set(self._wire(party, "kafka").ports.values())

    def _goes_round(self, party: str, server: Server) -> bool:
        """Whether the party's process has a socket straight to a server."""
        process = party in self._crew.processes and self._crew[party].find()
        real = self._wire(party, server).ports
        with suppress(psutil.Error):
            sockets = process.net_connections("tcp") if process else []
            return any(socket.raddr and socket.raddr.port in real for socket in sockets)
        return False

    def _close(self) -> None:
        self._crew.kill(*self._crew.processes)
        for wire in self._wires.values():
            self._servers.switchboard.do(wire.close())
