"""Set up the demo's servers, clients and replicas, and remove them afterwards."""

import asyncio
import json
import subprocess
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from coordinator import Authority, Config, CoordinatorError, Operator, SandboxStatus
from coordinator.config import read_config
from coordinator.dev.demo.runtimes import DemoRuntimes
from coordinator.dev.local.processes import Process, python, spawn, terminate
from coordinator.dev.local.rpc import listen
from coordinator.dev.local.stack import Stack

T = TypeVar("T")

LEASE_S = 3
TIMEOUT_S = 45.0
POLL_S = 0.02


class StepFailed(CoordinatorError):
    """A step of the demo did not have the expected result."""


def expect(holds: object, what: str) -> None:
    if not holds:
        raise StepFailed(f"expected {what}")


async def until(probe: Callable[[], Awaitable[T | None]], what: str) -> T:
    give_up = time.monotonic() + TIMEOUT_S
    while not (found := await probe()):
        expect(time.monotonic() < give_up, f"{what} within {TIMEOUT_S:g} s")
        await asyncio.sleep(POLL_S)
    return found


@dataclass
class DemoCell:
    stack: Stack
    config: Config
    authority: Authority
    operator: Operator
    runtimes: DemoRuntimes
    port: int
    replicas: dict[str, Process] = field(default_factory=dict)
    _pipes: dict[str, "subprocess.Popen[bytes]"] = field(default_factory=dict)

    def start_replica(self, name: str) -> None:
        arguments = str(self.stack.config), name, str(self.port)
        command = python("coordinator.dev.demo.supervisor", *arguments)
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        log = self.stack.directory / "logs" / f"{name}.log"
        started = spawn("replica", command, log, dies_with_parent=True, **pipes)
        self.replicas[name], self._pipes[name] = started

    async def probe(self, session: SandboxStatus) -> dict[str, str | None]:
        """Make a session's owner use it. Return the refusals of its SDK and of the runtime."""
        child = self._pipes[session.owner or ""]
        if child.stdin is None or child.stdout is None:
            raise RuntimeError("a replica was started without pipes")
        child.stdin.write(f"{session.id} {session.epoch}\n".encode())
        child.stdin.flush()
        async with asyncio.timeout(TIMEOUT_S):
            line = await asyncio.to_thread(child.stdout.readline)
        expect(line, f"an answer from replica {session.owner}")
        refusals: dict[str, str | None] = json.loads(line)
        return refusals

    async def wait_until_writing(self, sandbox: str, after_epoch: int = 0) -> SandboxStatus:
        """Wait until the sandbox is active, and its runtime has taken a write from its owner."""

        async def probe() -> SandboxStatus | None:
            status, writes = await self.authority.lookup(sandbox), self.runtimes[sandbox].writes
            if status and status.acknowledged and status.epoch > after_epoch and writes:
                return status if writes[-1][:2] == (status.epoch, status.owner) else None
            return None

        return await until(probe, f"{sandbox} to be active above epoch {after_epoch}")

    def kill_replicas(self) -> None:
        terminate(self.replicas.values(), 0)
        for child in self._pipes.values():
            child.communicate()


@asynccontextmanager
async def demo_cell(lease_s: int = LEASE_S) -> AsyncIterator[DemoCell]:
    async with AsyncExitStack() as exits:
        folder = exits.enter_context(tempfile.TemporaryDirectory(prefix="coordinator-demo-"))
        stack, runtimes = Stack(Path(folder), dies_with_parent=True), DemoRuntimes()
        exits.callback(stack.down, 0)  # the data is thrown away, so nothing need stop gently
        await stack.up(lease_ms=lease_s * 1000, receipts=True)
        config = read_config(stack.config, {})
        cell = DemoCell(
            stack,
            config,
            await exits.enter_async_context(Authority.connect(config, timeout=TIMEOUT_S)),
            await exits.enter_async_context(Operator.connect(config, timeout=TIMEOUT_S)),
            runtimes,
            await exits.enter_async_context(listen(runtimes.answer)),
        )
        exits.callback(cell.kill_replicas)
        yield cell
