"""Let the agent listen on loopback and on Unix sockets, and connect to those servers alone."""

import asyncio
import errno
import os
import socket
import struct
import sys
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from ipaddress import ip_address
from pathlib import Path

from cachetools import LRUCache

from coordinator.proxy.confine import kernel
from coordinator.proxy.confine.addresses import as_seen_by, inode_of, keep_on_loopback, unix_name
from coordinator.proxy.confine.notifications import Call
from coordinator.proxy.policy.hosts import Destination, as_ip

SERVERS_KEPT = 4096
FULL_BACKLOG_S = 0.02
_LISTENING = "0A"


class OwnServers:
    def __init__(self) -> None:
        self._tcp = LRUCache[int, bool](SERVERS_KEPT)
        self._unix = LRUCache[bytes | tuple[int, int], bool](SERVERS_KEPT)
        """Each abstract name, and the device and inode of each socket's file."""

    def listen(self, call: Call) -> None:
        with call.socket() as agents:
            if agents.family in (socket.AF_INET, socket.AF_INET6):
                keep_on_loopback(agents)  # even one that is bound to every address
                self._tcp[inode_of(agents)] = True
            elif agents.family == socket.AF_UNIX and (name := os.fsencode(agents.getsockname())):
                with suppress(OSError), ExitStack() as exits:
                    self._unix[_find(call, name, exits)[0]] = True
            agents.listen(call.integer(1))
        call.finish()

    async def listens_on(self, destination: Destination) -> bool:
        """Return whether there are listeners that could take a connection, all of them its own."""
        inodes = await asyncio.to_thread(list, _listeners(destination))
        return bool(inodes) and all(inode in self._tcp for inode in inodes)

    async def connect_tcp(self, agents: socket.socket, destination: Destination) -> None:
        if not await self.listens_on(destination):
            raise kernel.failure(errno.ECONNREFUSED)
        keep_on_loopback(agents)
        if error := await asyncio.to_thread(agents.connect_ex, as_seen_by(agents, destination)):
            raise kernel.failure(error)

    async def connect_unix(self, call: Call, agents: socket.socket, address: bytes) -> None:
        """The agent can swap a socket's file for another's. So the runtime connects a socket of its
        own, checks that it was the runtime that called `listen`, and only then hands it over."""
        with ExitStack() as exits:
            identity, path = _find(call, unix_name(address), exits)
            if identity not in self._unix:
                raise kernel.failure(errno.ECONNREFUSED)
            fresh = exits.enter_context(socket.socket(socket.AF_UNIX, agents.type))
            fresh.setblocking(False)
            blocks = os.get_blocking(agents.fileno())
            while (error := fresh.connect_ex(path)) == errno.EAGAIN and blocks:
                await asyncio.sleep(FULL_BACKLOG_S)
                call.require_waiting()
            if error:
                raise kernel.failure(error)
            peer = fresh.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            if struct.unpack("3i", peer)[0] != os.getpid():
                raise kernel.failure(errno.ECONNREFUSED)
            fresh.setblocking(blocks)
            about = Path(f"/proc/{call.task}/fdinfo/{call.integer(0)}").read_text().split()
            is_inherited = not int(about[about.index("flags:") + 1], 8) & os.O_CLOEXEC
            call.give(fresh.fileno(), call.integer(0), is_inherited, returned=False)


def _find(call: Call, name: bytes, exits: ExitStack) -> tuple[bytes | tuple[int, int], bytes]:
    """Return what identifies a Unix socket's name, and an address that cannot be redirected."""
    if name[0] == 0:
        return name, name
    opened = os.open(os.path.join(b"/proc/%d/cwd" % call.task, name), os.O_PATH)  # noqa: PTH118
    exits.callback(os.close, opened)
    found = os.fstat(opened)
    return (found.st_dev, found.st_ino), b"/proc/self/fd/%d" % opened


def _listeners(destination: Destination) -> Iterator[int]:
    """Yield the inode of each TCP socket that listens there. The kernel lists those first."""
    wanted = ip_address(destination.host)
    for name in ("tcp", "tcp6"):
        with suppress(FileNotFoundError), Path("/proc/self/net", name).open() as table:
            next(table)
            for _, local, _, state, *rest in map(str.split, table):
                if state != _LISTENING:
                    break
                words, _, port = local.partition(":")
                if int(port, 16) == destination.port:
                    pieces = (int(words[at : at + 8], 16) for at in range(0, len(words), 8))
                    packed = b"".join(each.to_bytes(4, sys.byteorder) for each in pieces)
                    host = as_ip(str(ip_address(packed)))
                    if host and (host == wanted or host.is_unspecified):
                        yield int(rest[5])
