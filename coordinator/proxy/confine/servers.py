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
from typing import NamedTuple

from cachetools import LRUCache

from coordinator.proxy.confine import kernel
from coordinator.proxy.confine.addresses import as_seen_by, unix_name
from coordinator.proxy.confine.notifications import Call
from coordinator.proxy.policy.hosts import Destination, as_ip

SERVERS_KEPT = 4096
FULL_BACKLOG_S = 0.02
_LISTENING, _SEQPACKET = "0A", b"0005"


class _UnixServer(NamedTuple):
    kind: int
    pid: int
    """The process that called `listen`."""


class OwnServers:
    def __init__(self) -> None:
        self._tcp = LRUCache[int, bool](SERVERS_KEPT)
        self._unix = LRUCache[bytes | tuple[int, int], _UnixServer](SERVERS_KEPT)
        """By abstract name, or by the device and inode of the socket's file."""

    async def note(self, call: Call, inode: int) -> None:
        """Remember a socket that is about to listen."""
        if call.protocol().startswith("TCP"):
            self._tcp[inode] = True
        elif found := await asyncio.to_thread(_unix_socket, inode):
            with suppress(OSError), ExitStack() as exits:
                self._unix[_find(call, found[1], exits)[0]] = _UnixServer(found[0], call.pid)

    async def listens_on(self, destination: Destination) -> bool:
        """Return whether there are listeners that could take a connection, all of them its own."""
        inodes = await asyncio.to_thread(list, _listeners(destination))
        return bool(inodes) and all(inode in self._tcp for inode in inodes)

    async def connect_tcp(self, agents: socket.socket, destination: Destination) -> None:
        if not await self.listens_on(destination):
            raise kernel.failure(errno.ECONNREFUSED)
        if error := await asyncio.to_thread(agents.connect_ex, as_seen_by(agents, destination)):
            raise kernel.failure(error)

    async def connect_unix(self, call: Call, address: bytes) -> None:
        """The agent can swap a socket's file for another's. So the runtime connects a socket of its
        own, checks which process listens at the other end, and only then hands it over."""
        with ExitStack() as exits:
            identity, path = _find(call, unix_name(address), exits)
            if (server := self._unix.get(identity)) is None:
                raise kernel.failure(errno.ECONNREFUSED)
            fresh = exits.enter_context(socket.socket(socket.AF_UNIX, server.kind))
            fresh.setblocking(False)
            blocks = not call.flags() & os.O_NONBLOCK
            while (error := fresh.connect_ex(path)) == errno.EAGAIN and blocks:
                await asyncio.sleep(FULL_BACKLOG_S)
                call.require_waiting()
            if error:
                raise kernel.failure(error)
            peer = fresh.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            if struct.unpack("3i", peer)[0] != server.pid:
                raise kernel.failure(errno.ECONNREFUSED)
            call.replace_socket(fresh)


def _unix_socket(inode: int) -> tuple[int, bytes] | None:
    """Return a bound Unix socket's type and name. The table shows an abstract name's zeros as @."""
    with Path("/proc/self/net/unix").open("rb") as table:
        for fields in (line.removesuffix(b"\n").split(maxsplit=7) for line in table):
            if len(fields) == 8 and fields[6] == b"%d" % inode:
                kind = socket.SOCK_SEQPACKET if fields[4] == _SEQPACKET else socket.SOCK_STREAM
                name = fields[7]
                return kind, b"\0" + name[1:] if name.startswith(b"@") else name
    return None


def _find(call: Call, name: bytes, exits: ExitStack) -> tuple[bytes | tuple[int, int], bytes]:
    """Return what identifies a Unix socket's name, and an address that cannot be redirected."""
    if name[0] == 0:
        return name.replace(b"\0", b"@"), name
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
