"""Named processes that can be killed, and started again as they were."""

import asyncio
import subprocess
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from coordinator.dev.local.processes import Process, end, spawn
from coordinator.errors import CoordinatorError, InvalidInput, Unavailable

T = TypeVar("T")

PATIENCE_S = 180.0
POLL_S = 0.1


async def until(look: Callable[[], Awaitable[T | None]], what: str) -> T:
    give_up, trouble = time.monotonic() + PATIENCE_S, ""
    while time.monotonic() < give_up:
        try:
            if found := await look():
                return found
        except Unavailable as error:
            trouble = f" ({error})"
        await asyncio.sleep(POLL_S)
    raise Unavailable("local", f"waited {PATIENCE_S:g} s for {what}{trouble}")


class Crew:
    def __init__(self, logs: Path) -> None:
        self.logs = logs
        self.processes: dict[str, Process] = {}
        self._recipes: dict[str, tuple[Sequence[str], Mapping[str, str]]] = {}
        self._children: list[subprocess.Popen[bytes]] = []

    def __getitem__(self, name: str) -> Process:
        if name not in self.processes:
            raise InvalidInput(f"no process is named {name}; there are {', '.join(self.processes)}")
        return self.processes[name]

    def start(self, name: str, command: Sequence[str] | None = None, **variables: str) -> Process:
        """With no command, as it was last started."""
        if command is not None:
            self._recipes[name] = command, variables
        self.logs.mkdir(parents=True, exist_ok=True)
        command, added = self._recipes[name]
        log = self.logs / f"{name}.log"
        self.processes[name], child = spawn(name, command, log, tethered=True, variables=added)
        self._children.append(child)
        return self.processes[name]

    def kill(self, *names: str) -> None:
        end([self[name] for name in names], 0)
        self._children = [child for child in self._children if child.poll() is None]

    def require_running(self, *names: str) -> None:
        for process in map(self.__getitem__, names):
            if not process.find():
                raise CoordinatorError(f"{process.role} has exited:\n{process.last_words()}")
