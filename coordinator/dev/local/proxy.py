"""Add the egress proxy to a local stack: a CA, a credential service, supervisors and runtimes."""

import asyncio
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import yaml

from coordinator import (
    Authority,
    InvalidInput,
    PublicKey,
    Reason,
    Refused,
    SandboxStatus,
    SigningKey,
)
from coordinator.dev.local.processes import HOST, Process, python, terminate
from coordinator.dev.local.stack import GRACE_S, Stack
from coordinator.files import write_durably
from coordinator.key_files import read_key
from coordinator.protocol.values import digest_of
from coordinator.proxy.credentials import roots
from coordinator.proxy.policy.hosts import canonical_host
from coordinator.proxy.supervisor.settings import Settings
from coordinator.sdk.authority import FIRST_GENERATION

SUPERVISORS = ("supervisor-1", "supervisor-2")
JOIN_S = "60"
_PROVIDERS = """\
version: 1
# A change needs no restart. An agent sends openshell:resolve:env:API_TOKEN in place of the secret.
# providers:
#   example:
#     workspace: default
#     sandboxes: ["*"]
#     key: API_TOKEN
#     endpoints: [{host: api.example.com}]
#     file: token
"""


class LocalProxy:
    def __init__(self, stack: Stack) -> None:
        self._stack, self.folder = stack, stack.proxy_folder
        self.bundle = self.folder / "ca" / roots.BUNDLE
        self._settings, self._aliases = self.folder / "supervisor.yaml", dict[str, str]()

    def create(self, aliases: Sequence[str] = ()) -> None:
        """Mark a stack as one with a proxy. Its pool must require receipts from the start."""
        if self._stack.config.exists() and not self.folder.is_dir():
            raise InvalidInput(
                f"{self._stack.directory} was made without --proxy; use another --dir"
            )
        try:
            self._aliases = dict.fromkeys(map(canonical_host, aliases), HOST)
        except ValueError as error:
            raise InvalidInput(f"--alias: {error}") from None
        known = Settings.read(self._settings).aliases if self._settings.exists() else self._aliases
        for name in self._aliases.keys() - known.keys():
            raise InvalidInput(
                f"--alias is for a new stack; add `{name}: {HOST}` under `aliases` in "
                f"{self._settings}, and run `local down` and `local up`"
            )
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)

    async def up(self) -> None:
        """Start whatever is not running, and return when both supervisors have joined."""
        async with self._stack.lock():
            starting = [] if self._find("credentials") else [self._start_service()]
            for name in SUPERVISORS:
                if not self._find(name):
                    joining = "--name", name, "--timeout", JOIN_S, "--drain", "0"
                    address = f"{HOST}:{self._stack.port(name)}"
                    files = "--settings", str(self._settings)
                    command = "supervisor", *files, "--listen", address, *joining
                    starting.append(self._start(name, address, command, "joined pool"))
            await asyncio.gather(*starting)

    async def govern(
        self, authority: Authority, sandbox: str, policy: bytes, labels: dict[str, str]
    ) -> tuple[SandboxStatus, str]:
        """Run a sandbox under a policy, and return its status and its agent's proxy address."""
        try:
            known = await authority.inspect(sandbox)
        except Refused as refusal:
            if refusal.reason != Reason.UNKNOWN_SANDBOX:
                raise
            known = None
        generation = (known and known.generation) or FIRST_GENERATION
        unique = digest_of(sandbox.encode()).hex()[:8]
        name = f"runtime-{re.sub('[^A-Za-z0-9-]', '_', sandbox)[:64]}-{unique}"
        async with self._stack.lock():
            runtime = self._find(name)
            if known is not None:
                await authority.revise(sandbox, policy=policy, labels=labels, if_changed=True)
            if not (runtime and known and await self._still_serves(authority, runtime, known)):
                terminate([runtime] if runtime else [], GRACE_S)
                (file := self.folder / f"{name}.pem").unlink(missing_ok=True)
                key, address = self._key(name), f"{HOST}:{self._stack.port(name)}"
                start = partial(authority.admit, policy=policy, labels=labels)
                await (authority.resume if known else start)(
                    sandbox, runtime_key=key, runtime_address=address
                )
                proxy = f"{HOST}:{self._stack.port(f'{name}-agent')}"
                options = "--key", str(file), f"--generation={generation}", "--listen", address
                command = "runtime", *options, "--proxy", proxy, "--", sandbox
                runtime = await self._start(name, proxy, command, "listening on")
        status = await authority.wait_for(sandbox)
        await self._until_it_says(runtime, f"thawed at epoch {status.epoch},", 0)
        return status, runtime.address or ""

    async def _still_serves(
        self, authority: Authority, runtime: Process, known: SandboxStatus
    ) -> bool:
        """Resume the sandbox on a running runtime, unless its generation or key is retired."""
        name, process = Path(runtime.log).stem, runtime.find()
        if process is None or f"--generation={known.generation}" not in process.cmdline():
            return False
        try:
            await authority.resume(
                known.id, runtime_key=self._key(name), runtime_address=self._stack.address(name)
            )
        except Refused as refusal:
            if refusal.reason != Reason.KEY_RETIRED:
                raise
            return False
        return True

    def _start_service(self) -> "asyncio.Task[Process]":
        providers, key = self.folder / "credentials.yaml", self._key("credentials")
        if not self.bundle.exists():
            roots.create(self.bundle.parent)
        if not providers.exists():
            write_durably(providers, _PROVIDERS.encode())
        address = f"{HOST}:{self._stack.port('credentials')}"
        self._point_supervisors_at(address, key)
        files = "--key", self.folder / "credentials.pem", "--providers", providers
        options = *files, "--ca", self.bundle.parent, "--listen", address
        command = "credentials", "serve", *map(str, options)
        return self._start("credentials", address, command, "listening on")

    def _point_supervisors_at(self, address: str, key: PublicKey) -> None:
        """Write their settings, or change only the address, because a user may have edited them."""
        if not self._settings.exists():
            service = {"address": address, "key": str(key)}
            settings = {"version": 1, "credentials": service, "decision_log": "decisions.jsonl"}
            settings |= {"aliases": self._aliases} if self._aliases else {}
            write_durably(self._settings, yaml.safe_dump(settings, sort_keys=False).encode())
        elif (before := Settings.read(self._settings).credentials.address) != address:
            moved = self._settings.read_bytes().replace(before.encode(), address.encode())
            write_durably(self._settings, moved)
            terminate(self._stack.running("supervisor"), GRACE_S)

    def _key(self, name: str) -> PublicKey:
        if not (file := self.folder / f"{name}.pem").exists():
            write_durably(file, SigningKey.generate().to_pem())
        return read_key(file, "the key").public

    def _find(self, name: str) -> Process | None:
        return next((p for p in self._stack.running() if Path(p.log).stem == name), None)

    def _start(
        self, name: str, address: str | None, command: tuple[str, ...], ready: str
    ) -> "asyncio.Task[Process]":
        log = self._stack.log_of(name)
        earlier = log.stat().st_size if log.exists() else 0
        argv = python("coordinator", "--config", str(self._stack.config), *command)
        process = self._stack.start(command[0], argv, address, name)
        return asyncio.create_task(self._until_it_says(process, ready, earlier))

    async def _until_it_says(self, process: Process, words: str, after_byte: int) -> Process:
        async def said() -> bool:
            return words in process.output(after_byte)

        await self._stack.until(process, said)
        return process
