"""Give each host that the policy may allow an address that leads back to its name.

The agent has no UDP. Each UDP socket that it asks for is one end of a Unix socket pair, which can
reach only the runtime, whatever address is given. No name is resolved here, and none leaves.
"""

import asyncio
import errno
import re
import socket
import struct
from collections.abc import Awaitable, Callable
from contextlib import suppress
from ipaddress import IPv4Address, IPv4Network
from pathlib import Path

from cachetools import LRUCache

from coordinator.proxy.confine import kernel
from coordinator.proxy.confine.addresses import inode_of, ip_destination
from coordinator.proxy.confine.notifications import Call
from coordinator.proxy.confine.syscall_filter import DNS_DESCRIPTORS
from coordinator.proxy.policy.hosts import Destination
from coordinator.proxy.wire.messages import Lookup
from coordinator.proxy.wire.streams import ConnectionTasks

ADDRESSES = IPv4Network("198.18.0.0/15")
"""Reserved for benchmarks, so that no real server has one."""
DNS_PORT = 53
NAMES_KEPT = 4096
MAX_SOCKETS = 256
MAX_QUERY_BYTES = 512
LIFE_S = 30

_MUSLS_PROBES = Destination("127.0.0.1", 65535), Destination("::1", 65535)
"""musl resolves nothing for a family unless it can connect a UDP socket to one of these."""
_HEADER = struct.Struct("!HHHHHH")
_LABEL = re.compile(rb"[A-Za-z0-9_-]{1,63}")
_ANSWERED, _FAILED, _NO_SUCH_NAME = 0x8580, 2, 3
_TYPE_A = struct.pack("!HH", 1, 1)


class Resolver:
    def __init__(self, may_allow: Callable[[Lookup], Awaitable[bool]]) -> None:
        self._may_allow, self.tasks = may_allow, ConnectionTasks()
        self._addresses = LRUCache[str, str](NAMES_KEPT)
        self._names = LRUCache[str, str](NAMES_KEPT)
        self._issued, self._search = 0, _search_domains()
        self._servers: dict[int, bytes] = {}
        """For each socket's inode, the address that it was last told to send to."""

    def named(self, destination: Destination) -> Destination:
        return destination._replace(host=self._names.get(destination.host, destination.host))

    def made(self, inode: int) -> bool:
        return inode in self._servers

    def open_socket(self, call: Call) -> None:
        if len(self.tasks) >= MAX_SOCKETS:
            raise kernel.failure(errno.ENFILE)
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            ours.setblocking(False)
            self._servers[inode := inode_of(theirs)] = b""
            self.tasks.start(self._serve, ours).add_done_callback(
                lambda _: self._servers.pop(inode)
            )
            try:
                call.return_socket(theirs, _free_descriptor(call.pid))
            except OSError:  # its limit of open files is lower than that
                call.return_socket(theirs)

    def address_to(self, inode: int, address: bytes) -> None:
        """Accept a socket's destination if it is a name server, or raise `OSError`."""
        if (wanted := ip_destination(address)).port != DNS_PORT and wanted not in _MUSLS_PROBES:
            raise kernel.failure(errno.ENETUNREACH)
        self._servers[inode] = address

    def use_socket(self, call: Call) -> None:
        """Make a socket look like UDP to musl and c-ares, which check an answer's source."""
        if (server := self._servers.get(inode := call.inode())) is None:
            return call.let_it_run()
        if call.name == "bind":
            port = ip_destination(call.read(call.words[1], call.integer(2))).port
            return call.finish(errno.EACCES if port else 0)
        if call.name == "getsockname" and server:  # any address of the right family will do
            size = int.from_bytes(call.read(call.words[2], 4), "little")
            call.write(call.words[1], server[:size])
            call.write(call.words[2], len(server).to_bytes(4, "little"))
            return call.finish()
        if call.name == "sendto":
            self.address_to(inode, call.read(call.words[4], call.integer(5)))
        elif call.name == "recvfrom":  # the kernel writes no address over this one
            size = int.from_bytes(call.read(call.words[5], 4), "little")
            call.write(call.words[4], server[:size])
        elif call.name == "recvmsg":
            place, size = struct.unpack("PI", call.read(call.words[1], 12).ljust(12, b"\0"))
            if place:
                call.write(place, server[:size])
        return call.let_it_run()

    async def _serve(self, ours: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        while query := await loop.sock_recv(ours, MAX_QUERY_BYTES):
            with suppress(ValueError, BlockingIOError):  # as with UDP, it is dropped
                ours.send(await self.answer(query))
            await asyncio.sleep(0)

    async def answer(self, query: bytes) -> bytes:
        """Raise `ValueError` if it is not a query with one question."""
        host, question = _question_of(query)
        outcome, record = 0, b""
        try:
            if not (
                host
                and await self._may_allow(Lookup(host=host, is_guess=host.endswith(self._search)))
            ):
                outcome = _NO_SUCH_NAME
            elif question.endswith(_TYPE_A):
                address = IPv4Address(self._address_for(host)).packed
                record = b"\xc0\x0c" + _TYPE_A + struct.pack("!IH", LIFE_S, 4) + address
        except OSError:
            outcome = _FAILED
        header = _HEADER.pack(0, _ANSWERED | outcome, 1, bool(record), 0, 0)
        return query[:2] + header[2:] + question + record

    def _address_for(self, host: str) -> str:
        if self._names.get(address := self._addresses.get(host, "")) != host:
            self._issued = self._issued % (ADDRESSES.num_addresses - 2) + 1
            address = self._addresses[host] = str(ADDRESSES[self._issued])
            self._names[address] = host
        return address


def _question_of(query: bytes) -> tuple[str, bytes]:
    """Return the name, which is empty if it cannot be a host's, and the question as it came."""
    if len(query) <= _HEADER.size or query[2] & 0xF8 or query[4:6] != b"\0\1":
        raise ValueError("it is not a query")
    labels, at = [], _HEADER.size
    while at < len(query) and (size := query[at]):
        labels.append(query[at + 1 : (at := at + 1 + size)])
    if at + 5 > len(query):
        raise ValueError("it is cut short")
    host = b".".join(labels).lower()
    is_host = len(host) <= 253 and all(map(_LABEL.fullmatch, labels))
    return host.decode() if is_host else "", query[_HEADER.size : at + 5]


def _search_domains() -> tuple[str, ...]:
    with suppress(OSError):
        text = Path("/etc/resolv.conf").read_text(errors="replace").lower()
        lines = re.findall(r"^(?:search|domain)\s(.*)", text, re.MULTILINE)
        return tuple(f".{domain.strip('.')}" for line in lines for domain in line.split())
    return ()


def _free_descriptor(pid: int) -> int | None:
    """Return None if the process has so many files that it could take the number first."""
    numbers = {int(each.name) for each in Path(f"/proc/{pid}/fd").iterdir()}
    free = (number for number in reversed(DNS_DESCRIPTORS) if number not in numbers)
    return next(free, None) if len(numbers) < DNS_DESCRIPTORS.start // 2 else None
