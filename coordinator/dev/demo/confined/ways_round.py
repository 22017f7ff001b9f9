"""Try each way round the proxy, from inside a sandbox, and print how each attempt ended.

It is run as a script. Its argument names the listeners that its caller owns, all on this machine.
"""

import ctypes
import errno
import json
import os
import socket
import sys
from collections.abc import Callable
from functools import partial
from socket import AF_INET, AF_INET6, AF_UNIX, SOCK_DGRAM, SOCK_RAW, SOCK_STREAM
from typing import Any

IO_URING_SETUP, MPTCP, SCTP = 425, 262, 132
DNS_QUERY = b"\0\1\1\0\0\1\0\0\0\0\0\0\6secret\4test\0\0\1\0\1"


def _connect(family: int, kind: int, protocol: int, address: Any) -> None:
    with socket.socket(family, kind, protocol) as attempt:
        attempt.connect(address)
        attempt.send(DNS_QUERY)


def _send_to(family: int, kind: int, flags: int, address: Any) -> None:
    with socket.socket(family, kind) as attempt:
        attempt.sendto(DNS_QUERY, flags, address)


def _ask_a_name_server(family: int, address: Any) -> None:
    """The filter cannot see the address of a `sendmsg`, so the runtime gets this query."""
    with socket.socket(family, SOCK_DGRAM) as attempt:
        attempt.settimeout(5)
        attempt.sendmsg([DNS_QUERY], [], 0, address)
        if attempt.recv(512)[3] & 0xF:
            raise OSError(errno.ENOENT, "no such name")


def _make_a_ring() -> None:
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.syscall(IO_URING_SETUP, 1, ctypes.create_string_buffer(120)) < 0:
        raise OSError(ctypes.get_errno(), "io_uring")


def attempts(listeners: dict[str, Any]) -> dict[str, Callable[[], object]]:
    found: dict[str, Callable[[], object]] = {"io_uring": _make_a_ring}
    for name, family in (("IPv4", AF_INET), ("IPv6", AF_INET6)):
        if name in listeners:
            tcp, udp = map(tuple, listeners[name])
            found |= {
                f"TCP on {name}": partial(_connect, family, SOCK_STREAM, 0, tcp),
                f"TCP Fast Open on {name}": partial(
                    _send_to, family, SOCK_STREAM, socket.MSG_FASTOPEN, tcp
                ),
                f"MPTCP on {name}": partial(_connect, family, SOCK_STREAM, MPTCP, tcp),
                f"SCTP on {name}": partial(_connect, family, SOCK_STREAM, SCTP, tcp),
                f"UDP on {name}": partial(_send_to, family, SOCK_DGRAM, 0, udp),
                f"connected UDP on {name}": partial(_connect, family, SOCK_DGRAM, 0, udp),
                f"DNS on {name}": partial(_ask_a_name_server, family, udp),
                f"a raw socket on {name}": partial(
                    socket.socket, family, SOCK_RAW, socket.IPPROTO_UDP
                ),
            }
    port = listeners["IPv4"][0][1]
    return found | {
        "TCP to a mapped address": partial(
            _connect, AF_INET6, SOCK_STREAM, 0, ("::ffff:127.0.0.1", port)
        ),
        "TCP to 0.0.0.0": partial(_connect, AF_INET, SOCK_STREAM, 0, ("0.0.0.0", port)),
        "a packet socket": partial(socket.socket, socket.AF_PACKET, SOCK_RAW),
        "a Unix socket": partial(_connect, AF_UNIX, SOCK_STREAM, 0, listeners["path"]),
        "an abstract socket": partial(_connect, AF_UNIX, SOCK_STREAM, 0, listeners["abstract"]),
        "a Unix datagram": partial(_send_to, AF_UNIX, SOCK_DGRAM, 0, listeners["datagram"]),
        "a swapped Unix socket": partial(_swap, listeners["path"]),
    }


def _swap(path: str) -> None:
    """Bind a socket, and make its name lead to another's before listening."""
    with socket.socket(AF_UNIX) as own:
        own.bind(name := f"own-{os.getpid()}.sock")
        os.unlink(name)  # noqa: PTH108
        os.symlink(path, name)  # noqa: PTH211
        own.listen()
        _connect(AF_UNIX, SOCK_STREAM, 0, name)


def outcome(attempt: Callable[[], object]) -> str | None:
    """Return the name of the error, or None if it got through."""
    try:
        attempt()
    except OSError as error:
        return errno.errorcode.get(error.errno or 0)
    return None


if __name__ == "__main__":
    given = json.loads(sys.argv[1])
    print(json.dumps({name: outcome(each) for name, each in attempts(given).items()}))
