"""Find, freeze and kill all of a sandbox's processes, with no cgroup and no root.

The sandbox's first process adopts every orphan, so its descendants are the whole sandbox. They are
frozen with ptrace, because a process can undo SIGSTOP with a timer that sends it SIGCONT. A traced
process's new children are born stopped, so one that keeps forking has to be caught only once.
"""

import asyncio
import ctypes
import os
import signal
import time
from collections.abc import Iterator
from contextlib import suppress

from coordinator.proxy.confine import kernel
from coordinator.proxy.confine.init_process import InitProcess
from coordinator.proxy.runtime.hooks import RunEnded
from coordinator.proxy.wire.streams import log

FREEZE_S = 10.0
UNTRACEABLE_S = 0.5
"""A process that cannot be traced for this long is killed, since it cannot be frozen."""
QUIET_PASSES = 2
FIRST_POLL_S, LONGEST_POLL_S = 0.002, 2.0
TURN_S = 0.02

SEIZE, INTERRUPT, DETACH, GET_EVENT = 0x4206, 0x4207, 17, 0x4201
_OPTIONS = 2 | 4 | 8 | 1 << 20
"""Trace each fork, vfork and clone, and kill the process if the runtime dies."""
_BIRTHS = (1, 2, 3)
_ANY_TASK = 0x40000000


def _stat(task: int) -> list[bytes]:
    """Return a task's state, parent and process group."""
    file = os.open(f"/proc/{task}/stat", os.O_RDONLY)
    try:
        return os.read(file, 1024).rpartition(b")")[2].split()[:3]
    finally:
        os.close(file)


def _numbered(folder: str) -> list[int]:
    return [int(name) for name in os.listdir(folder) if name.isdecimal()]  # noqa: PTH208


class ProcessTree:
    def __init__(self, init: InitProcess) -> None:
        self._init = init
        self._traced: dict[int, int | None] = {}
        """Each thread, with the signal to give it when it goes on, or None until it has stopped."""
        self._untraceable_since: dict[int, float] = {}

    def lineage(self, task: int) -> list[int]:
        """Return a task and its ancestors in the sandbox, or nothing if it is not in it."""
        found: list[int] = []
        while task > 1 and task not in (self._init.pid, os.getpid()) and task not in found:
            found.append(task)
            task = int(_stat(task)[1])
        # The runtime adopts the sandbox's processes if the first one dies.
        is_inside = task == self._init.pid or (task == os.getpid() and self._init.has_exited)
        return found if is_inside else []

    def has_whole_group(self, group: int) -> bool:
        for pid in _numbered("/proc"):
            with suppress(OSError):
                if int(_stat(pid)[2]) == group and not self.lineage(pid):
                    return False
        return True

    async def freeze(self) -> None:
        """Return once no process can run the agent's code. Raise `RunEnded` if that fails."""
        started = yielded = time.monotonic()
        quiet, outsiders = 0, set[int]()
        while quiet < QUIET_PASSES:
            quiet = quiet + 1 if self._seize_all(outsiders) else 0
            if (now := time.monotonic()) > started + FREEZE_S:
                raise RunEnded(f"the agent could not be frozen in {FREEZE_S:g} s")
            if now > yielded + TURN_S:
                await asyncio.sleep(0)
                yielded = time.monotonic()

    async def keep_frozen(self) -> None:
        """A fork that was under way when its thread was seized can still bring a new process."""
        wait_s = FIRST_POLL_S
        while True:
            await self.freeze()
            await asyncio.sleep(wait_s := min(2 * wait_s, LONGEST_POLL_S))

    async def thaw(self) -> None:
        """A thread can be let go only once it has stopped, which one in a long call does late."""
        wait_s, self._untraceable_since = FIRST_POLL_S, {}
        while self._traced:
            self._collect()
            for task, pending in list(self._traced.items()):
                if pending is not None:
                    try:
                        kernel.call("ptrace", DETACH, task, 0, pending)
                        del self._traced[task]
                    except ProcessLookupError:  # it has been killed, and must be waited for
                        self._traced[task] = None
            if self._traced:
                await asyncio.sleep(wait_s := min(2 * wait_s, TURN_S))

    async def kill(self) -> None:
        """Kill every process, and wait until none is left, for as long as a freeze may take."""
        with suppress(RunEnded):
            await self.freeze()
        deadline = time.monotonic() + FREEZE_S
        while (
            left := [pid for pid in self._members(set()) if pid]
        ) and time.monotonic() < deadline:
            for pid in left:
                with suppress(OSError):
                    os.kill(pid, signal.SIGKILL)
                    if pid not in self._traced:
                        os.waitpid(pid, os.WNOHANG)  # noqa: ASYNC222  # if the runtime adopted it
            self._collect(everyone=True)
            await asyncio.sleep(FIRST_POLL_S)

    def _members(self, outsiders: set[int]) -> Iterator[int | None]:
        """Yield each process, newest first, or None for one that went before it could be placed."""
        listed = _numbered("/proc")
        outsiders.intersection_update(listed)
        for pid in reversed(listed):
            try:
                if pid in outsiders:
                    continue
                if pid in self._traced or self.lineage(pid):
                    yield pid
                else:
                    outsiders.add(pid)
            except PermissionError:  # /proc hides other users' processes
                outsiders.add(pid)
            except OSError:
                yield None

    def _seize_all(self, outsiders: set[int]) -> bool:
        """Return whether there was nothing new."""
        self._collect()
        is_quiet = True
        for pid in self._members(outsiders):
            try:
                is_quiet &= pid is not None and self._seize(pid)
                for task in _numbered(f"/proc/{pid}/task") if pid else ():
                    is_quiet &= self._seize(task)
            except OSError:
                is_quiet = False
        return is_quiet

    def _seize(self, task: int) -> bool:
        """Return whether the thread needed nothing more."""
        if task in self._traced:
            return True
        try:
            kernel.call("ptrace", SEIZE, task, 0, _OPTIONS)
        except PermissionError:
            is_new = task not in self._untraceable_since
            since = self._untraceable_since.setdefault(task, time.monotonic())
            if _stat(task)[0] in b"ZX":
                return not is_new  # it may have forked just before it exited
            if int(kernel.status_field(task, "TracerPid")) == os.getpid():
                self._traced[task] = None
            elif time.monotonic() > since + UNTRACEABLE_S:
                log.warning("process %d cannot be frozen, so it is killed", task)
                os.kill(task, signal.SIGKILL)
            return False
        self._traced[task] = None
        kernel.call("ptrace", INTERRUPT, task, 0, 0)
        return False

    def _collect(self, everyone: bool = False) -> None:
        """Note which threads have stopped or exited, and which new ones were born traced."""
        for task in [t for t, pending in self._traced.items() if everyone or pending is None]:
            try:
                found, status = os.waitpid(task, os.WNOHANG | _ANY_TASK)
            except ChildProcessError:  # an exec has given it its leader's id
                found, status = task, 0
            if found and not os.WIFSTOPPED(status):
                del self._traced[task]
            elif found:
                self._traced[task] = 0 if (event := status >> 16) else os.WSTOPSIG(status)
                if event in _BIRTHS:
                    with suppress(ProcessLookupError):
                        kernel.call(
                            "ptrace", GET_EVENT, task, 0, child := ctypes.create_string_buffer(8)
                        )
                        self._traced.setdefault(int.from_bytes(child.raw, "little"), None)
