"""A cell on a lab's servers. Each party (a process or client) has its own fault proxies."""

import re
import secrets
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal

import psutil
import tomli_w

from coordinator.chaos.real.fault_proxy import FaultProxy, kafka_address, sentinel_address
from coordinator.chaos.real.servers import LabServers
from coordinator.config import CONFIG_VARIABLE, read_config, read_toml
from coordinator.dev.local.processes import HOST, ProcessGroup, free_ports, python, until
from coordinator.errors import InvalidInput
from coordinator.files import write_durably
from coordinator.ops.provision.cells import ProvisionSpec, provision
from coordinator.protocol.values import NAME_PATTERN
from coordinator.transport.kafka.bus import admin

Server = Literal["kafka", "redis"]


class LabDeployment:
    def __init__(self, servers: LabServers, folder: Path) -> None:
        self._servers, self._folder = servers, folder
        self._prefix = f"lab-{secrets.token_hex(4)}"
        self._processes = ProcessGroup(folder / "logs")
        self._proxies: dict[tuple[str, Server], FaultProxy] = {}
        self._workers: list[str] = []
        self._replicas: Sequence[str] = ()
        self._acting: Callable[[], list[int]] = list
        """Says which of a user's supervisors have sessions."""

    def config(self, party: str) -> Path:
        """Return the path of a configuration that has every key, and uses `party`'s proxies."""
        if not re.fullmatch(NAME_PATTERN, party) or party == "coordinator":
            raise InvalidInput("party: must be lower-case letters, digits and hyphens")
        path = self._folder / f"{party}.toml"
        if (party, "kafka") not in self._proxies:
            values = read_toml(self._folder / "coordinator.toml")
            relays = self._start_proxy(party, "kafka").ports.values()
            values["kafka"]["bootstrap"] = ",".join(f"{HOST}:{port}" for port in relays)
            values["redis"] |= self._servers.redis.settings(self._start_proxy(party, "redis").ports)
            write_durably(path, tomli_w.dumps(values).encode())
        return path

    def start(self, party: str, command: Sequence[str]) -> int:
        """Run a process with COORDINATOR_CONFIG set to the party's, and return its pid."""
        if party in self._processes and self._processes[party].find():
            raise InvalidInput(f"{party} is already running")
        variables = {CONFIG_VARIABLE: str(self.config(party))}
        return self._processes.start(party, command, **variables).pid

    def leader(self) -> str:
        """Return the name of the worker that has led the highest term."""

        def term(worker: str) -> int:
            terms = re.findall(r"leading term (\d+)", self._processes[worker].output())
            return max(map(int, terms), default=0)

        return max(self._workers, key=term)

    async def _provision(self, timing: dict[str, int], receipts: bool) -> None:
        kafka, redis = self._servers.kafka, self._servers.redis.settings()
        plan = ProvisionSpec(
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
        (self._processes.logs / f"{party}.ready").unlink(missing_ok=True)
        self._processes.start(party)
        await self._until_ready(party)

    async def _until_ready(self, party: str) -> None:
        async def joined() -> bool:
            self._processes.require_running(party)
            return (self._processes.logs / f"{party}.ready").exists()

        if party in self._workers:
            await until(joined, f"{party} to join the workers' group")

    def _proxy(self, party: str, server: Server) -> FaultProxy:
        if (party, server) not in self._proxies:
            raise InvalidInput(f"{party} has no link to {server}; it gets one from `config`")
        return self._proxies[party, server]

    def _start_proxy(self, party: str, server: Server) -> FaultProxy:
        servers, proxy = self._servers, FaultProxy()
        targets = list((servers.kafka if server == "kafka" else servers.redis).ports.values())
        encode_address = kafka_address if server == "kafka" else sentinel_address
        for target, port in zip(targets, free_ports(len(targets)), strict=True):
            servers.proxy_thread.do(proxy.relay(target, (HOST, port), encode_address))
        self._proxies[party, server] = proxy
        return proxy

    async def _advertises_only_its_proxy(self, party: str) -> bool:
        async with admin(read_config(self.config(party), {}).kafka) as client:
            told = {broker["port"] for broker in (await client.describe_cluster())["brokers"]}
        return told <= set(self._proxy(party, "kafka").ports.values())

    def _bypasses_proxy(self, party: str, server: Server) -> bool:
        """Return whether the party's process has a socket straight to a server."""
        process = party in self._processes and self._processes[party].find()
        real = self._proxy(party, server).ports
        with suppress(psutil.Error):
            sockets = process.net_connections("tcp") if process else []
            return any(socket.raddr and socket.raddr.port in real for socket in sockets)
        return False

    def _close(self) -> None:
        self._processes.kill_all()
        for proxy in self._proxies.values():
            self._servers.proxy_thread.do(proxy.close())
