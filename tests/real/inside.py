"""Checks that run inside a confined sandbox. The first argument names one."""

import ctypes
import errno
import os
import resource
import select
import signal
import socket
import struct
import sys
import threading

libc = ctypes.CDLL(None, use_errno=True)


def error_of(attempt, *arguments):
    try:
        attempt(*arguments)
    except OSError as error:
        return errno.errorcode.get(error.errno, "unresolved")
    return None


def syscall(*arguments):
    if libc.syscall(*arguments) < 0:
        raise OSError(ctypes.get_errno(), "failed")


def own_servers():
    everywhere, abstract = ("0.0.0.0", 0), f"\0own-{os.getpid()}"
    for family, address in (
        (socket.AF_INET, everywhere),
        (socket.AF_UNIX, "own.sock"),
        (socket.AF_UNIX, abstract),
    ):
        with socket.socket(family) as server, socket.socket(family) as client:
            server.bind(address)
            server.listen()
            client.connect(server.getsockname())
            client.sendall(b"hello")
            assert server.accept()[0].recv(5) == b"hello"
            assert not client.get_inheritable()
            if family == socket.AF_INET:
                device = socket.SOL_SOCKET, socket.SO_BINDTODEVICE
                assert server.getsockopt(*device, 16) == b"lo\0"
                assert error_of(server.setsockopt, *device, b"") == "EPERM"


def as_other_programs_do():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = probe.getsockname()
    with socket.socket() as server, socket.socket() as early, select.epoll() as poll:
        server.bind(address)
        with socket.socket() as retried:
            assert error_of(retried.connect, address) == "ECONNREFUSED"
            server.listen()
            retried.connect(address)
            assert error_of(retried.connect, address) == "EISCONN"
        # Options and registrations from before a connect still hold after it.
        early.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        early.setblocking(False)
        poll.register(early, select.EPOLLOUT)
        assert early.connect_ex(address) in (0, errno.EINPROGRESS)
        assert poll.poll(30) == [(early.fileno(), select.EPOLLOUT)]
        assert early.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)


def as_musl_does():
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        assert probe.getsockopt(socket.SOL_SOCKET, socket.SO_DOMAIN) == socket.AF_UNIX
        probe.connect(("127.0.0.1", 65535))


def database(port, closed):
    with socket.socket(type=socket.SOCK_DGRAM) as udp:  # so that no query can leave this machine
        assert udp.getsockopt(socket.SOL_SOCKET, socket.SO_DOMAIN) == socket.AF_UNIX
    with socket.create_connection(("api.test", int(port))) as client:
        assert client.recv(5) == b"hello"
        client.sendall(bytes(1 << 20))
        client.shutdown(socket.SHUT_WR)
        assert client.makefile().read() == str(1 << 20)
    assert error_of(socket.create_connection, ("api.test", int(closed))) == "EACCES"
    assert error_of(socket.getaddrinfo, "other.test", 80) == "unresolved"


def race(foreign):
    """Change a connect's address, from another thread, between its own server and another's."""
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as own:
        ports = [struct.pack("!H", each) for each in (own.getsockname()[1], int(foreign))]
        address = ctypes.create_string_buffer(b"\2\0" + ports[0] + b"\x7f\0\0\1", 16)

        def flip():
            while True:
                for port in ports:
                    ctypes.memmove(ctypes.addressof(address) + 2, port, 2)

        sys.setswitchinterval(1e-5)
        threading.Thread(target=flip, daemon=True).start()
        reached = []
        while len(reached) < 100 or len(set(reached)) < 2:
            with socket.socket() as client:
                reached.append(libc.connect(client.fileno(), address, 16) == 0)
                assert not reached[-1] or client.getpeername() == own.getsockname()


def other_processes(runtime):
    """Signal 0 only asks whether a signal could be sent, and the limits are the present ones."""
    runtime, limits = int(runtime), resource.getrlimit(resource.RLIMIT_CORE)
    for task in map(int, os.listdir(f"/proc/{runtime}/task")):  # noqa: PTH208
        assert error_of(os.kill, task, 0) == "EPERM"
        assert error_of(os.sched_setaffinity, task, os.sched_getaffinity(0)) == "EPERM"
        assert error_of(os.setpriority, os.PRIO_PROCESS, task, os.nice(0)) == "EPERM"
    assert error_of(os.killpg, os.getpgid(runtime), 0) == "EPERM"
    assert error_of(signal.pidfd_send_signal, os.pidfd_open(runtime), 0) in ("EPERM", "ENOSYS")
    assert error_of(resource.prlimit, runtime, resource.RLIMIT_CORE, limits) == "EPERM"
    assert error_of(open, f"/proc/{runtime}/mem") == "EACCES"
    assert error_of(open, os.__file__, "a") == "EACCES"
    assert error_of(syscall, 438, os.pidfd_open(runtime), 0, 0) == "EPERM"
    assert libc.unshare(0x10000000) == -1
    if (child := os.fork()) == 0:
        signal.pause()
    resource.prlimit(child, resource.RLIMIT_CORE, limits)
    os.kill(child, signal.SIGKILL)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
