"""Read the socket addresses that an agent passes to the kernel."""

import errno
import os
import socket
import sys
from ipaddress import ip_address

from coordinator.proxy.confine import kernel
from coordinator.proxy.policy.hosts import Destination, as_ip

_HOST_AT = {int(socket.AF_INET): slice(4, 8), int(socket.AF_INET6): slice(8, 24)}


def family_of(address: bytes) -> int:
    return int.from_bytes(address[:2], sys.byteorder)


def ip_destination(address: bytes) -> Destination:
    """Raise `OSError` unless it is an IPv4 or IPv6 address. An IPv4-mapped one becomes IPv4."""
    if (place := _HOST_AT.get(family_of(address))) is None:
        raise kernel.failure(errno.EAFNOSUPPORT)
    if len(address) < place.stop:
        raise kernel.failure(errno.EINVAL)
    return Destination(str(as_ip(str(ip_address(address[place])))), int.from_bytes(address[2:4]))


def unix_name(address: bytes) -> bytes:
    """Return a path, or an abstract name with its leading zero."""
    if family_of(address) != socket.AF_UNIX or not (name := address[2:]):
        raise kernel.failure(errno.EINVAL)
    return name if name[0] == 0 else name.partition(b"\0")[0]


def inode_of(opened: socket.socket) -> int:
    return os.fstat(opened.fileno()).st_ino


def as_seen_by(agents: socket.socket, destination: Destination) -> tuple[str, int]:
    """Return the address in the socket's own family."""
    host, port = destination
    return f"::ffff:{host}" if agents.family == socket.AF_INET6 and ":" not in host else host, port
