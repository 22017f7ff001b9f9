"""Starting and ending processes, and knowing them again later without trusting a bare pid."""

import ctypes
import os
import random
import signal
import socket
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from coordinator.config import VARIABLE_PREFIX
from coordinator.protocol.values import Model

HOST = "127.0.0.1"
PORTS = range(20_000, 32_000)
"""Below the ephemeral range, where an outgoing connection could take a stopped server's port."""
POLL_S = 0.02
KILL_S = 10.0
_PR_SET_PDEATHSIG = 1
_AFTER_A_LINE = ("/bin/sh", "-c", 'read -r line && exec "$@" </dev/null', "sh")
"""Becomes the command, with the same pid, once it reads a line. At the end of input it exits."""
_given: deque[int] = deque(maxlen=1024)
"""Their servers may not be listening yet, or may be down for a while."""


class Process(Model):
    role: str
    pid: int
    started: float
    """Seconds after boot. With the pid it names one process, even after pids wrap."""
    address: str | None = None
    log: str

    def find(self) -> psutil.Process | None:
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
            return (
                process := self.find()
            ) is not None and process.status() == psutil.STATUS_STOPPED
        return False

    def send(self, number: signal.Signals) -> None:
        if process := self.find():
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def last_words(self) -> str:
        return "\n".join(Path(self.log).read_text(errors="replace").splitlines()[-15:])


def python(module: str, *arguments: str) -> list[str]:
    """-P keeps the working directory off sys.path, where a user's `streams.py` would hide ours."""
    return [sys.executable, "-P", "-m", module, *arguments]


def spawn(
    role: str,
    command: Sequence[str],
    log: Path,
    *,
    tethered: bool,
    address: str | None = None,
    variables: Mapping[str, str] | None = None,
    record: Callable[[Process], object] | None = None,
    **pipes: Any,
) -> tuple[Process, "subprocess.Popen[bytes]"]:
    """Start it in a session of its own. If `tethered`, Linux kills it when this process dies.

    With `record`, the command runs only after that has returned, so a caller that is killed at any
    moment leaves no process that it has not recorded.
    """
    if record is not None:
        command, pipes = [*_AFTER_A_LINE, *command], {**pipes, "stdin": subprocess.PIPE}
    # Overrides that are meant for a real deployment must not steer a local process to it.
    environment = {k: v for k, v in os.environ.items() if not k.startswith(VARIABLE_PREFIX)}
    with log.open("ab") as output:
        child = subprocess.Popen(
            command,
            **{"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output, **pipes},
            cwd=log.parent,
            env={**environment, **(variables or {})},
            start_new_session=True,
            preexec_fn=_tether() if tethered else None,
        )
    started = _started(psutil.Process(child.pid))
    process = Process(role=role, pid=child.pid, started=started, address=address, log=str(log))
    if record is not None and child.stdin is not None:
        with child.stdin:
            record(process)
            child.stdin.write(b"\n")
    return process, child


def end(processes: Iterable[Process], grace_s: float) -> None:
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
    port = next(p for p in candidates if p not in taken and p not in _given and is_free(p))
    _given.append(port)
    return port


def free_ports(count: int) -> list[int]:
    return [free_port() for _ in range(count)]


def _started(process: psutil.Process) -> float:
    return process.create_time() - psutil.boot_time()


def _tether() -> Callable[[], object] | None:
    if sys.platform != "linux":
        return None
    prctl = ctypes.CDLL(None).prctl
    return lambda: prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
