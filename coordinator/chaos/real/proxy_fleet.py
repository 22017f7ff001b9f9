"""The proxy in a lab: supervisors and the credential service as processes, and real runtimes."""

import asyncio
import signal
from collections.abc import Callable
from contextlib import AsyncExitStack
from itertools import count
from pathlib import Path
from typing import Any

import psutil
import yaml

from coordinator import Fence, SigningKey
from coordinator.chaos.checker.history import FencedWrite, SandboxRef
from coordinator.chaos.clients import Clients
from coordinator.chaos.real.lab import Lab
from coordinator.dev.demo.proxy.agent import Agent
from coordinator.dev.demo.proxy.upstream import NAME, Upstream
from coordinator.dev.local.processes import HOST, free_port, free_ports, python, until
from coordinator.files import write_durably
from coordinator.protocol import tokens
from coordinator.protocol.claims import Activation
from coordinator.proxy.credentials import roots
from coordinator.proxy.policy.hosts import Destination
from coordinator.proxy.runtime import agent as sidecar
from coordinator.proxy.runtime.runtime import Runtime
from coordinator.tasks import background


class ProxyFleet:
    def __init__(self, lab: Lab, clients: Clients, folder: Path, enrolment_key: Path) -> None:
        self._lab, self._clients, self._enrolment_key = lab, clients, enrolment_key
        self._folder, self._numbers = folder, count(1)
        folder.mkdir()
        self.upstream = Upstream(folder / "upstream.pem")
        self.supervisors: list[str] = []

    def start_credential_service(self, workspaces: tuple[str, ...]) -> None:
        folder, key, address = self._folder, SigningKey.generate(), f"{HOST}:{free_port()}"
        roots.create(folder / "ca")
        write_durably(folder / "service.pem", key.to_pem())
        write_durably(folder / "secret", key.public.id.encode())
        bound = {"key": "API_TOKEN", "endpoints": [{"host": NAME, "port": self.upstream.port}]}
        provider = {"sandboxes": ["*"], "file": "secret", **bound}
        self._write("providers", providers={n: {"workspace": n, **provider} for n in workspaces})
        self._write(
            "settings",
            credentials={"address": address, "key": str(key.public)},
            aliases={NAME: HOST},
            upstream_roots="upstream.pem",
            decision_log="decisions.jsonl",
        )
        files = {"key": "service.pem", "providers": "providers.yaml", "ca": "ca"}
        options = [f"--{option}={folder / name}" for option, name in files.items()]
        command = python("coordinator", "credentials", "serve", "--listen", address, *options)
        self._lab.start("credentials", command)

    async def until_it_says(self, party: str, words: str) -> None:
        async def said() -> bool:
            self._lab._processes.require_running(party)
            return words in self._lab._processes[party].output()

        await until(said, f"{party} to start")

    async def add_supervisor(self) -> None:
        party = f"replica-{next(self._numbers)}"
        files = str(self._enrolment_key), str(self._folder / "settings.yaml")
        module = "coordinator.chaos.real.proxy_replica"
        self._lab.start(party, python(module, party, f"{HOST}:{free_port()}", *files))
        self.supervisors.append(party)
        await until(lambda: self.live_replica(party), f"{party} to join")

    async def live_replica(self, party: str) -> str | None:
        """Return the name of the replica that this supervisor is running, once it has a lease."""
        self._lab._processes.require_running(party)
        names = {f"{party}:{child.pid}" for child in self.children(party)}
        listed = await self._clients.operator.replicas()
        return next((r.name for r in listed if r.name in names and r.state == "live"), None)

    def children(self, party: str) -> list[psutil.Process]:
        process = self._lab._processes[party].find()
        return process.children() if process else []

    async def stop(self, party: str) -> None:
        """Send a process SIGTERM, and wait until it has exited."""

        async def exited() -> bool:
            return self._lab._processes.children[party].poll() is not None

        self._lab._processes[party].send(signal.SIGTERM)
        await until(exited, f"{party} to exit")

    def policy(self, *more_hosts: str) -> bytes:
        rest = {"port": self.upstream.port, "protocol": "rest", "access": "read-write"}
        endpoints = [{"host": host, **rest} for host in (NAME, *more_hosts)]
        document = {"version": 1, "network_policies": {"api": {"endpoints": endpoints}}}
        return yaml.safe_dump(document).encode()

    async def add_sandbox(self, exits: AsyncExitStack, sandbox: SandboxRef, **more: Any) -> Agent:
        """Start a runtime in this process, and admit it. It exposes the upstream's plain port."""
        clients, key = self._clients, SigningKey.generate()
        listen, proxy = (Destination(HOST, port) for port in free_ports(2))
        fence = _RecordingFence(
            key, root=clients.connection.root, workspace=sandbox.workspace, sandbox=sandbox.id
        )
        fence.record = lambda epoch, replica: clients.history.writes.append(
            FencedWrite(sandbox, "1", epoch, replica, clients.clock.now())
        )
        options = sidecar.RuntimeOptions(listen, proxy, exposed=[self.upstream.plain_port])
        listening = asyncio.Event()
        await exits.enter_async_context(
            background(Runtime(fence, key, sidecar.Agent(options)).serve(listening.set))
        )
        await listening.wait()
        await clients.ask(
            *(clients.tenants.authorities[sandbox.workspace], "admit", sandbox),
            generation="1",
            runtime_key=key.public,
            runtime_address=str(listen),
            policy=self.policy(),
            **more,
        )
        return Agent(sandbox.workspace, proxy.port, self._folder / "ca" / roots.BUNDLE)

    def _write(self, name: str, **content: object) -> None:
        text = yaml.safe_dump({"version": 1, **content})
        write_durably(self._folder / f"{name}.yaml", text.encode())


class _RecordingFence(Fence):
    record: Callable[[int, str], object]

    def activate(self, activation: str) -> None:
        super().activate(activation)
        self.record(self.epoch, tokens.unverified(Activation, activation)[1].replica)
