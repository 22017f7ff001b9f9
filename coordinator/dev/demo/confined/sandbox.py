"""A real `coordinator run`, as a user other than root, whose agent is a shell that takes orders."""

import asyncio
import os
import secrets
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from coordinator import Config, PublicKey, SigningKey
from coordinator.dev import bundle
from coordinator.dev.demo.cell import TIMEOUT_S, expect
from coordinator.dev.demo.proxy.deployment import SANDBOX, WORKSPACES, ProxyDeployment
from coordinator.dev.local.processes import HOST, free_port, python, spawn
from coordinator.files import write_durably

NOBODY = 65534
WORKSPACE = WORKSPACES[0]
SYSTEM = ["/usr", "/bin", "/lib", "/etc", "/proc"]


@contextmanager
def shared_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="confined-") as name:
        Path(name).chmod(0o755)
        yield Path(name)


def interpreter_for_others(folder: Path) -> Path:
    """Root's own Python may be out of other users' reach, so root builds a bundle for them."""
    if os.getuid():
        return Path(sys.executable)
    return bundle.build(folder / "bundle").with_name("python")


class ConfinedSandbox:
    def __init__(self, proxy: ProxyDeployment, folder: Path, interpreter: Path) -> None:
        self.proxy, self.folder, self.python = proxy, folder, interpreter
        self.work, self.state, self.elsewhere = (folder / n for n in ("work", "state", "elsewhere"))
        self.user, self.program = (
            os.getuid() or NOBODY,
            [str(interpreter), "-P", "-m", "coordinator"],
        )
        self.key_file, self.address = self.state / "box.pem", f"{HOST}:{free_port()}"
        for each in (self.work, self.state, self.elsewhere):
            each.mkdir()
        write_durably(self.key_file, (key := SigningKey.generate()).to_pem())
        self.key: PublicKey = key.public
        for each in (self.work, self.state, self.elsewhere, self.key_file):
            os.chown(each, self.user, -1)

    def policy(self, entries: dict[str, Any], **sections: Any) -> bytes:
        """It may read the whole of its folder, which holds the runtime's key, and write `work`."""
        files = {"include_workdir": True, "read_only": [*SYSTEM, str(self.folder)]}
        document = {"version": 1, "filesystem_policy": files, "network_policies": entries}
        return yaml.safe_dump(document | sections).encode()

    async def start(self, *options: str, command: Sequence[str] = ("sh",), **how: Any) -> None:
        about = ["--key", str(self.key_file), "--listen", self.address, "--workspace", WORKSPACE]
        about += ["--root", str(Config.load(self.proxy.config).root)]
        as_user = {} if os.getuid() else {"user": NOBODY, "group": NOBODY, "extra_groups": []}
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        given = {"HOME": str(self.work), "PATH": "/usr/bin:/bin", "SHELL": "/bin/sh"}
        (log := self.work / "runtime.log").unlink(missing_ok=True)
        self.process, self.child = spawn(
            "runtime",
            [*self.program, "run", SANDBOX, *about, *options, "--", *command],
            log,
            dies_with_parent=True,
            variables=given,
            **{**pipes, **as_user, **how},
        )
        self.proxy.processes[WORKSPACE] = self.process
        self.proxy.processes.children[WORKSPACE] = self.child
        await self.proxy.wait_for_log(WORKSPACE, "listening on")

    async def admit(self, policy: bytes | None) -> None:
        await self.proxy.authority.admit(
            SANDBOX,
            workspace=WORKSPACE,
            runtime_key=self.key,
            runtime_address=self.address,
            policy=policy,
        )

    async def shell(self, command: str) -> tuple[int, str]:
        """Have the agent run a command, and return its status and its output."""
        orders, output, end = self.child.stdin, self.child.stdout, secrets.token_hex(8)
        if orders is None or output is None:
            raise RuntimeError("the agent was started without pipes")
        orders.write(f'({command}\n) </dev/null 2>&1; echo "{end} $?"\n'.encode())
        orders.flush()
        text = ""
        async with asyncio.timeout(TIMEOUT_S):
            while end not in text:
                line = await asyncio.to_thread(output.readline)
                expect(line, f"the agent to run: {self.process.log_tail()}")
                text += line.decode(errors="replace")
        printed, _, status = text.partition(end)
        return int(status), printed.strip()

    async def script(self, file: Path, *arguments: str) -> tuple[int, str]:
        copy = shutil.copy(file, self.work)
        return await self.shell(shlex.join([str(self.python), "-I", str(copy), *arguments]))

    async def exit_status(self) -> int:
        return await asyncio.to_thread(self.child.wait, TIMEOUT_S)

    def command(self, *arguments: str) -> list[str]:
        """Return a `coordinator sandbox` command for this sandbox, which runs outside it."""
        verb, *rest = arguments
        scope = "--config", str(self.proxy.config), "--workspace", WORKSPACE
        return python("coordinator", "sandbox", verb, *scope, SANDBOX, *rest)

    def ssh_options(self) -> list[str]:
        proxy = f"ProxyCommand={shlex.join(self.command('ssh-proxy'))}"
        settings = (
            proxy,
            "StrictHostKeyChecking=no",
            "UserKnownHostsFile=/dev/null",
            "LogLevel=ERROR",
        )
        return ["-F", os.devnull, *(word for each in settings for word in ("-o", each))]


async def outside(*command: str, given: bytes = b"") -> tuple[int | None, str]:
    """Run a command outside the sandbox, and return its status and its output."""
    pipe = subprocess.PIPE
    child = await asyncio.create_subprocess_exec(
        *command, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT
    )
    try:
        async with asyncio.timeout(2 * TIMEOUT_S):
            printed, _ = await child.communicate(given)
    finally:
        if child.returncode is None:
            child.kill()
    return child.returncode, printed.decode(errors="replace").strip()
