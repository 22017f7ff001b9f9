"""Start and stop processes, and find them again later without trusting a bare pid."""

import asyncio
import ctypes
import os
import random
import signal
import socket
import subprocess
import sys
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import psutil

from coordinator.config import VARIABLE_PREFIX
from coordinator.errors import CoordinatorError, InvalidInput, Unavailable
from coordinator.protocol.values import Model

T = TypeVar("T")
HOST = "127.0.0.1"
PORTS = range(20_000, 32_000)
"""Below the ephemeral range, where an outgoing connection could take a stopped server's port."""
POLL_S = 0.02
KILL_S = 10.0
_PR_SET_PDEATHSIG = 1
_NOT_PASSED_ON = (signal.SIGKILL, signal.SIGSTOP, signal.SIGCONT)
_EXEC_AFTER_A_LINE = ("/bin/sh", "-c", 'read -r line && exec "$@" </dev/null', "sh")
"""A shell that execs the command, keeping its pid, once it reads a line. It exits at EOF."""
_handed_out: deque[int] = deque(maxlen=1024)
"""Ports that are not offered again, since their servers may be starting or briefly down."""


class Process(Model):
    role: str
    pid: int
    started: float
    """Seconds after boot. With the pid it names one process, even after pids wrap."""
    address: str | None = None
    log: str

    def find(self) -> psutil.Process | None:
        """Return the running process, or None if it has exited."""
        with suppress(psutil.Error):
            process = psutil.Process(self.pid)
            # A multi-threaded process shows as a zombie before its last thread has gone.
            ended = process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1
            if abs(_started(process) - self.started) < 1.5 and not ended:
                return process
        return None

    @property
    def paused(self) -> bool:
        with suppress(psutil.Error):
            if process := self.find():
                return process.status() == psutil.STATUS_STOPPED
        return False

    def send(self, number: signal.Signals) -> None:
        """A signal that it cannot pass on goes to its whole group, so to its children too."""
        if self.find():
            with suppress(ProcessLookupError):
                (os.killpg if number in _NOT_PASSED_ON else os.kill)(self.pid, number)

    def output(self, after_byte: int = 0) -> str:
        return Path(self.log).read_bytes()[after_byte:].decode(errors="replace")

    def log_tail(self) -> str:
        return "\n".join(self.output().splitlines()[-15:])


def python(module: str, *arguments: str) -> list[str]:
    """Build a command. With -P, a user's own `streams.py` in the folder cannot hide ours."""
    return [sys.executable, "-P", "-m", module, *arguments]


def spawn(
    role: str,
    command: Sequence[str],
    log: Path,
    *,
    dies_with_parent: bool,
    address: str | None = None,
    variables: Mapping[str, str] | None = None,
    record: Callable[[Process], object] | None = None,
    **pipes: Any,
) -> tuple[Process, "subprocess.Popen[bytes]"]:
    """Start a process in a session of its own. `dies_with_parent` works only on Linux.

    With `record`, the command runs only after that has returned, so a caller that is killed at any
    moment leaves no process that it has not recorded.
    """
    if record is not None:
        command, pipes = [*_EXEC_AFTER_A_LINE, *command], {**pipes, "stdin": subprocess.PIPE}
    # Overrides that are meant for a real deployment must not steer a local process to it.
    environment = {k: v for k, v in os.environ.items() if not k.startswith(VARIABLE_PREFIX)}
    with log.open("ab") as output:
        child = subprocess.Popen(
            command,
            **{"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output, **pipes},
            cwd=log.parent,
            env={**environment, **(variables or {})},
            start_new_session=True,
            preexec_fn=_die_with_parent() if dies_with_parent else None,
        )
    started = _started(psutil.Process(child.pid))
    process = Process(role=role, pid=child.pid, started=started, address=address, log=str(log))
    if record is not None and child.stdin is not None:
        with child.stdin:
            record(process)
            child.stdin.write(b"\n")
    return process, child


def terminate(processes: Iterable[Process], grace_s: float) -> None:
    """Ask them to stop, kill those that are still there after `grace_s`, and wait for all."""
    left = list(processes)
    for signals, wait_s in (
        ((signal.SIGTERM, signal.SIGCONT), grace_s),
        ((signal.SIGKILL,), KILL_S),
    ):
        for process in left if wait_s else ():
            for number in signals:
                process.send(number)
        give_up = time.monotonic() + wait_s
        while (left := [p for p in left if p.find()]) and time.monotonic() < give_up:
            time.sleep(POLL_S)


class ProcessGroup(dict[str, Process]):
    """Child processes by name, which can be killed and started again. They die with this one."""

    def __init__(self, logs: Path) -> None:
        self.logs = logs
        self.children: dict[str, subprocess.Popen[bytes]] = {}
        self._commands: dict[str, tuple[Sequence[str], Mapping[str, str]]] = {}

    def __missing__(self, name: str) -> Process:
        raise InvalidInput(f"no process is named {name}; there are {', '.join(self)}")

    def start(self, name: str, command: Sequence[str] | None = None, **variables: str) -> Process:
        """Start a process. With no `command`, start it as it was last started."""
        if command is not None:
            self._commands[name] = command, variables
        self.logs.mkdir(parents=True, exist_ok=True)
        (command, added), log = self._commands[name], self.logs / f"{name}.log"
        started = spawn(name, command, log, dies_with_parent=True, variables=added)
        self[name], self.children[name] = started
        return self[name]

    def kill(self, *names: str) -> None:
        terminate([self[name] for name in names], 0)
        for child in self.children.values():
            child.poll()  # reaps it

    def kill_all(self) -> None:
        self.kill(*self)

    def require_running(self, *names: str) -> None:
        for name in names:
            if not self[name].find():
                raise CoordinatorError(f"{name} has exited:\n{self[name].log_tail()}")


async def until(
    probe: Callable[[], Awaitable[T | None]], what: str, timeout_s: float = 180, poll_s: float = 0.1
) -> T:
    """Poll until `probe` returns a true value, also while it raises `Unavailable`."""
    deadline, last_error = time.monotonic() + timeout_s, ""
    while time.monotonic() < deadline:
        try:
            if found := await probe():
                return found
        except Unavailable as error:
            last_error = f" ({error})"
        await asyncio.sleep(poll_s)
    raise Unavailable("local", f"waited {timeout_s:g} s for {what}{last_error}")


def is_free(port: int) -> bool:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((HOST, port))
        except OSError:
            return False
    return True


def free_port(*taken: int) -> int:
    candidates = random.SystemRandom().sample(PORTS, len(PORTS))
    port = next(p for p in candidates if p not in taken and p not in _handed_out and is_free(p))
    _handed_out.append(port)
    return port


def free_ports(count: int) -> list[int]:
    return [free_port() for _ in range(count)]


def _started(process: psutil.Process) -> float:
    return process.create_time() - psutil.boot_time()


def _die_with_parent() -> Callable[[], object] | None:
    if sys.platform != "linux":
        return None
    prctl = ctypes.CDLL(None).prctl
    return lambda: prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
