"""The proxy's files and processes for one cell, set up as an operator would."""

import json
import secrets
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import yaml

from coordinator import Authority, Operator, PublicKey, SandboxStatus, SigningKey
from coordinator.dev.demo.cell import StepFailed, expect, until
from coordinator.dev.demo.proxy.agent import Agent
from coordinator.dev.demo.proxy.upstream import NAME, Upstream
from coordinator.dev.local.processes import HOST, ProcessGroup, free_port, python
from coordinator.files import write_durably
from coordinator.ops.provision.cells import DECLARATION_NAME
from coordinator.proxy.credentials import roots

POOL = "proxies"
WORKSPACES = ("acme", "globex")
SANDBOX = "box"
"""The same id in both workspaces."""


class ProxyDeployment:
    def __init__(self, config: Path, authority: Authority, operator: Operator) -> None:
        self.config, self.authority, self.operator = config, authority, operator
        self.folder = config.parent / "proxy"
        (self.folder / "secrets").mkdir(parents=True)
        self.upstream = Upstream(self.folder / "upstream.pem")
        self.processes = ProcessGroup(self.folder)
        self.agents: dict[str, Agent] = {}
        self.secrets: dict[str, str] = {}
        self.service = f"{HOST}:{free_port()}", self.new_key("credentials")

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Start the upstream and the credential service, and kill every process afterwards."""
        await self._declare()
        roots.create(self.folder / "ca")
        for workspace in WORKSPACES:
            self.rotate_secret(workspace)
        self.provide()
        try:
            files = "--providers", "credentials.yaml", "--ca", "ca", "--key", "credentials.pem"
            self.start("credentials", "credentials", "serve", "--listen", self.service[0], *files)
            async with self.upstream.running():
                yield
        finally:
            self.processes.kill_all()

    def provide(self, providers: dict[str, Any] | None = None, **more: object) -> None:
        """Write `credentials.yaml`, with a secret for each workspace and then `providers`."""
        bound = {"key": "API_TOKEN", "endpoints": [{"host": NAME, "port": self.upstream.port}]}
        own = {"sandboxes": ["*"], "file": "secrets/{workspace}", **bound}
        usual = {workspace: {"workspace": workspace, **own} for workspace in WORKSPACES}
        self._write("credentials.yaml", providers=usual | (providers or {}), **more)

    def rotate_secret(self, workspace: str) -> None:
        self.secrets[workspace] = f"{workspace}-{secrets.token_hex(12)}"
        write_durably(self.folder / "secrets" / workspace, f"{self.secrets[workspace]}\n".encode())

    def policy(self, *allowed: str, also: Sequence[dict[str, Any]] = ()) -> bytes:
        """Build a policy. Each of `allowed` is a method and a path."""
        rules = [{"allow": dict(zip(("method", "path"), a.split(), strict=True))} for a in allowed]
        api = {"host": NAME, "port": self.upstream.port, "protocol": "rest", "rules": rules}
        endpoints = [*([api] if rules else []), *also]
        document = {"version": 1, "network_policies": {"api": {"endpoints": endpoints}}}
        return yaml.safe_dump(document).encode()

    def start_supervisor(self, name: str, *options: str, **settings: object) -> None:
        usual = {
            "credentials": {"address": self.service[0], "key": str(self.service[1])},
            "aliases": {NAME: HOST},
            "upstream_roots": "upstream.pem",
            "decision_log": f"{name}.jsonl",
        }
        self._write(f"{name}.yaml", **(usual | settings))
        joining = "--name", name, "--pool", POOL, "--timeout", "60", *options
        self.start(name, "supervisor", "--settings", f"{name}.yaml", *joining)

    async def start_sandbox(self, workspace: str, policy: bytes | None, *options: str) -> Agent:
        agent = Agent(workspace, free_port(), self.folder / "ca" / roots.BUNDLE)
        key, address = self.new_key(workspace), f"{HOST}:{free_port()}"
        where = "--listen", address, "--proxy", str(agent.proxy_port), "--workspace", workspace
        self.start(workspace, "runtime", SANDBOX, "--key", f"{workspace}.pem", *where, *options)
        await self.wait_for_log(workspace, "listening on")
        await self.authority.admit(
            SANDBOX, workspace=workspace, runtime_key=key, runtime_address=address, policy=policy
        )
        self.agents[workspace] = agent
        return agent

    async def serving(self, workspace: str, above: int = 0) -> SandboxStatus:
        """Wait until its owner has the current terms, and its runtime has thawed for that owner."""

        async def probe() -> SandboxStatus | None:
            status = await self.authority.lookup(SANDBOX, workspace=workspace)
            if status is None or not status.acknowledged or status.epoch <= above:
                return None
            return status if f"thawed at epoch {status.epoch}," in self.log(workspace) else None

        await self.wait_for_log("credentials", "listening on")
        try:
            return await until(probe, f"{workspace}'s sandbox to be served above epoch {above}")
        except StepFailed as error:
            said = (f"{name}: {each.log_tail()}" for name, each in self.processes.items())
            raise StepFailed("\n".join([str(error), *said])) from None

    async def wait_for_log(self, name: str, words: str) -> None:
        async def probe() -> bool:
            ended, found = not self.processes[name].find(), words in self.log(name)
            expect(found or not ended, f"{name} to run: {self.processes[name].log_tail()}")
            return found

        await until(probe, f"{name} to say {words!r}")

    def log(self, name: str) -> str:
        return self.processes[name].output()

    def decisions(self) -> list[dict[str, Any]]:
        texts = (file.read_text() for file in self.folder.glob("*.jsonl"))
        return [json.loads(line) for text in texts for line in text.split("\n")[:-1]]

    def new_key(self, name: str) -> PublicKey:
        key = SigningKey.generate()
        write_durably(self.folder / f"{name}.pem", key.to_pem())
        return key.public

    def start(self, name: str, *arguments: str) -> None:
        self.processes.start(name, python("coordinator", *arguments, "--config", str(self.config)))

    def _write(self, name: str, **content: object) -> None:
        write_durably(self.folder / name, yaml.safe_dump({"version": 1, **content}).encode())

    async def _declare(self) -> None:
        key, file = SigningKey.generate(), self.config.with_name(DECLARATION_NAME)
        write_durably(self.config.parent / "keys" / "enrolment.pem", key.to_pem())
        declared = yaml.safe_load(file.read_text())
        shared = {"placement": "broker", "broker": "default", "accept_cross_workspace": True}
        declared["pools"][POOL] = {**shared, "enrolment_keys": [str(key.public)]}
        tenant = {"authority": "default", "pool": POOL}
        declared["workspaces"] |= {name: tenant | {"namespace_uid": name} for name in WORKSPACES}
        file.write_text(yaml.safe_dump(declared))
        await self.operator.apply(file)
