"""Make the agent's TCP sockets, and keep a copy of each until it connects or listens.

The runtime needs that copy to connect the socket itself. It cannot take one later, because the
default seccomp profiles of containers refuse `pidfd_getfd`. Each socket is tied to the loopback
device, which only a privileged process can undo.
"""

import asyncio
import errno
import socket
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from cachetools import LRUCache

from coordinator.proxy.confine import kernel
from coordinator.proxy.confine.addresses import inode_of
from coordinator.proxy.confine.notifications import Call

MAX_COPIES = 256
UNCONNECTED_KEPT = 8192
SWEEP_S = 1.0


class _Copy(NamedTuple):
    socket: socket.socket
    link: Path
    """Where /proc shows the agent's own descriptor."""


class TcpSockets:
    def __init__(self) -> None:
        self._copies: dict[int, _Copy] = {}
        self._unconnected = LRUCache[int, int](UNCONNECTED_KEPT)
        """The family of each socket's inode."""
        self._timer: asyncio.TimerHandle | None = None

    def open(self, call: Call) -> None:
        self._sweep()  # a program often closes a socket, and binds a new one to the same port
        with ExitStack() as on_failure:
            made = on_failure.enter_context(_on_loopback(call.integer(0)))
            link = Path(f"/proc/{call.pid}/fd") / str(call.return_socket(made))
            self._copies[inode := inode_of(made)] = _Copy(made, link)
            self._unconnected[inode] = made.family
            on_failure.pop_all()
        self._sweep_later()

    def take(self, call: Call, inode: int) -> socket.socket:
        """Return the call's socket, for the caller to close. One with no copy is replaced."""
        if inode not in self._unconnected:
            raise kernel.failure(errno.EISCONN)
        if copy := self._copies.pop(inode, None):
            return copy.socket
        with ExitStack() as on_failure:
            made = on_failure.enter_context(_on_loopback(self._unconnected[inode]))
            call.replace_socket(made)
            self._unconnected[inode_of(made)] = made.family
            on_failure.pop_all()
        return made

    def forget(self, inode: int) -> None:
        """Note that a socket has connected, or listens."""
        self._unconnected.pop(inode, None)
        if copy := self._copies.pop(inode, None):
            copy.socket.close()

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        for inode in list(self._copies):
            self.forget(inode)

    def _sweep(self) -> None:
        """Close the copy of each socket that the agent has closed or moved, and of the oldest."""
        for inode, (copy, link) in list(self._copies.items()):
            with suppress(OSError):
                if len(self._copies) < MAX_COPIES and link.stat().st_ino == inode:
                    continue
            del self._copies[inode]
            copy.close()

    def _sweep_later(self) -> None:
        def sweep() -> None:
            self._timer = None
            self._sweep()
            self._sweep_later()

        if self._copies and self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(SWEEP_S, sweep)


def _on_loopback(family: int) -> socket.socket:
    made = socket.socket(family)
    made.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
    return made
