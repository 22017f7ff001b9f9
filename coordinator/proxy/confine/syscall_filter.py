"""The seccomp filter that an agent runs under.

A filter sees only a call's registers. So it refuses every kind of socket that can send to an
address of its own choosing, and has the runtime make each TCP socket and each connection itself.
The first rule that matches decides, and a call that matches none is allowed.
"""

import errno
import socket
import struct
from collections.abc import Iterator
from typing import NamedTuple

from coordinator.proxy.confine import kernel

ALLOW, ASK, KILL = 0x7FFF0000, 0x7FC00000, 0x80000000
PRETEND = 0x00050000
"""The call does nothing, and returns 0."""
REFUSE, ABSENT = PRETEND | errno.EPERM, PRETEND | errno.ENOSYS

DNS_DESCRIPTORS = range(992, 1024)
"""Where the runtime puts the sockets that stand in for UDP, so that the filter can tell them."""
ABOUT_A_TASK = (
    "prlimit64",
    "sched_setaffinity",
    "sched_setattr",
    "sched_setparam",
    "sched_setscheduler",
)
"""Each takes a task's id first, where 0 is the caller."""
SIGNALS = ("kill", "tkill", "tgkill", "rt_sigqueueinfo", "rt_tgsigqueueinfo")
F_SETOWN, F_SETOWN_EX = 8, 15

_ALL = 0xFFFFFFFF
_NEVER = (
    *("ptrace", "process_vm_readv", "process_vm_writev", "pidfd_getfd", "setns"),
    *("bpf", "perf_event_open", "userfaultfd", "add_key", "keyctl"),
    "request_key",  # the kernel can be asked to look up a name for a key
    *("io_uring_setup", "io_uring_enter", "io_uring_register"),
)
_CLONE_NEWUSER, _MSG_FASTOPEN, _NEW_LISTENER = 0x10000000, 0x20000000, 8
_TIOCSTI, _TIOCLINUX, _FIOSETOWN, _SIOCSPGRP = 0x5412, 0x541C, 0x8901, 0x8902
_IP_RECVERR, _IPV6_RECVERR = 11, 25
_LOAD, _AND, _IF_EQUAL, _IF_GREATER, _RETURN = 0x20, 0x54, 0x15, 0x25, 0x06
_NUMBER_AT, _ARCHITECTURE_AT, _ARGUMENTS_AT = 0, 4, 16


class Argument(NamedTuple):
    """A test that one half of an argument, masked, has a value."""

    place: int
    value: int
    mask: int = _ALL
    is_upper_half: bool = False


Rule = tuple[int, str, *tuple[Argument, ...]]


def program(init: int, runtime_group: int, has_signal_scope: bool) -> bytes:
    """Return the filter as classic BPF. `init` is the id of the sandbox's first process."""
    code = [
        (_LOAD, 0, 0, _ARCHITECTURE_AT),
        (_IF_EQUAL, 1, 0, kernel.ARCHITECTURES[kernel.MACHINE]),
        (_RETURN, 0, 0, KILL),
        (_LOAD, 0, 0, _NUMBER_AT),
        (_IF_GREATER, 0, 1, kernel.LAST_KNOWN_CALL),  # which also covers the x32 calls
        (_RETURN, 0, 0, ABSENT),
    ]
    rules = *_general(), *_network(), *_other_processes(init, runtime_group, has_signal_scope)
    for action, name, *tests in rules:
        rest = [(_RETURN, 0, 0, action)]
        for place, value, mask, is_upper_half in reversed(tests):
            load = _LOAD, 0, 0, _ARGUMENTS_AT + 8 * place + 4 * is_upper_half
            rest = [load, (_AND, 0, 0, mask), (_IF_EQUAL, 0, len(rest), value & _ALL), *rest]
        code += [(_LOAD, 0, 0, _NUMBER_AT), (_IF_EQUAL, 0, len(rest), kernel.number(name)), *rest]
    return b"".join(struct.pack("HBBI", *each) for each in [*code, (_RETURN, 0, 0, ALLOW)])


def _has(place: int, flag: int) -> Argument:
    return Argument(place, flag, flag)


def _is_null(place: int) -> tuple[Argument, Argument]:
    return Argument(place, 0), Argument(place, 0, is_upper_half=True)


def _general() -> Iterator[Rule]:
    yield from ((REFUSE, name) for name in _NEVER)
    yield from ((REFUSE, name, _has(0, _CLONE_NEWUSER)) for name in ("clone", "unshare"))
    yield ABSENT, "clone3"  # its flags are in memory, and libc falls back to clone
    yield REFUSE, "seccomp", _has(1, _NEW_LISTENER)  # it could answer in a dead runtime's place
    # The runtime could not identify or freeze a process that is not dumpable.
    yield PRETEND, "prctl", Argument(0, kernel.PR_SET_DUMPABLE)
    yield from ((REFUSE, "ioctl", Argument(1, request)) for request in (_TIOCSTI, _TIOCLINUX))


def _network() -> Iterator[Rule]:
    def of_type(kind: int) -> Argument:
        return Argument(1, kind, 0xF)

    for name in ("socket", "socketpair"):
        for kind in (socket.SOCK_STREAM, socket.SOCK_SEQPACKET):
            yield ALLOW, name, Argument(0, socket.AF_UNIX), of_type(kind)
    for family in (Argument(0, socket.AF_INET), Argument(0, socket.AF_INET6)):
        for protocol in (0, socket.IPPROTO_TCP):
            yield ASK, "socket", family, of_type(socket.SOCK_STREAM), Argument(2, protocol)
        for protocol in (0, socket.IPPROTO_UDP):
            yield ASK, "socket", family, of_type(socket.SOCK_DGRAM), Argument(2, protocol)
    yield ALLOW, "socket", Argument(0, socket.AF_NETLINK), Argument(2, socket.NETLINK_ROUTE)
    yield from ((REFUSE, name) for name in ("socket", "socketpair"))
    yield from ((ASK, name) for name in ("connect", "listen"))
    for name, place in (("sendto", 3), ("sendmsg", 2), ("sendmmsg", 3)):
        yield PRETEND | errno.EOPNOTSUPP, name, _has(place, _MSG_FASTOPEN)  # it would connect
    # glibc's resolver gives up if it cannot set these.
    yield PRETEND, "setsockopt", Argument(1, socket.IPPROTO_IP), Argument(2, _IP_RECVERR)
    yield PRETEND, "setsockopt", Argument(1, socket.IPPROTO_IPV6), Argument(2, _IPV6_RECVERR)
    for_dns = Argument(0, DNS_DESCRIPTORS.start, _ALL - (len(DNS_DESCRIPTORS) - 1))
    yield from ((ALLOW, name, *_is_null(4)) for name in ("sendto", "recvfrom"))
    for name in ("bind", "getsockname", "sendto", "recvfrom", "recvmsg"):
        yield ASK, name, for_dns


def _other_processes(init: int, runtime_group: int, has_signal_scope: bool) -> Iterator[Rule]:
    """A process may change the limits and the priority of any other of its user's."""
    yield ALLOW, "prlimit64", *_is_null(2)
    for name in ABOUT_A_TASK:
        yield ALLOW, name, Argument(0, 0)
        yield ASK, name
    for name, one_process in (("setpriority", 0), ("ioprio_set", 1)):
        yield ALLOW, name, Argument(0, one_process), Argument(1, 0)
        yield ASK, name, Argument(0, one_process)
        yield REFUSE, name
    for group in filter(None, (init, runtime_group)):  # 0 is one outside this pid namespace
        yield REFUSE, "setpgid", Argument(1, group)
    yield from ((REFUSE, "kill", Argument(0, target)) for target in (-1, -init))
    yield from ((REFUSE, name, Argument(0, init)) for name in (*SIGNALS, "pidfd_open"))
    if not has_signal_scope:
        yield from ((ASK, name) for name in SIGNALS)
        yield ABSENT, "pidfd_send_signal"
        yield ASK, "fcntl", Argument(1, F_SETOWN)
        yield REFUSE, "fcntl", Argument(1, F_SETOWN_EX)
        yield from ((REFUSE, "ioctl", Argument(1, each)) for each in (_FIOSETOWN, _SIOCSPGRP))
