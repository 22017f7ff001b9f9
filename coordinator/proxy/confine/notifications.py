"""Receive the system calls that the filter passes to the runtime, and answer them."""

import asyncio
import errno
import fcntl
import os
import select
import socket
import stat
import struct
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path

from coordinator.proxy.confine import kernel
from coordinator.proxy.wire.streams import ConnectionTasks

MAX_WAITING = 1024
MAX_ADDRESS_BYTES = 128

_RECEIVE, _SEND, _IS_VALID, _ADD_DESCRIPTOR = 0xC0502100, 0xC0182101, 0x40082102, 0x40182103
_SET_FLAGS, _SYNC_WAKE_UP = 0x40082104, 1
_NOTIFICATION = struct.Struct("QIIiIQ6Q")
_CONTINUE, _AT_A_NUMBER, _AND_RETURN_IT = 1, 1, 2


class Call:
    """One call, whose thread waits for the answer. The agent's other threads run meanwhile, and
    can change its memory and its descriptors, so nothing that was checked is read again."""

    def __init__(self, listener: int, notification: bytes) -> None:
        self._listener, self._is_answered = listener, False
        self._id, self.task, _, number, _, _, *self.words = _NOTIFICATION.unpack(notification)
        self.name = next(name for name in kernel.NUMBERS if kernel.number(name) == number)

    def integer(self, place: int) -> int:
        """Return an argument as the kernel reads an int."""
        return int((self.words[place] + 2**31) % 2**32 - 2**31)

    @cached_property
    def pid(self) -> int:
        return int(kernel.status_field(self.task, "Tgid"))

    def require_waiting(self) -> None:
        """Raise if the thread has gone, since its id may then be another process's."""
        fcntl.ioctl(self._listener, _IS_VALID, struct.pack("Q", self._id))

    def inode(self) -> int:
        """Return the inode of the socket that is the call's first argument."""
        try:
            found = Path(self._descriptor("fd")).stat()
        except FileNotFoundError:
            raise kernel.failure(errno.EBADF) from None
        self.require_waiting()
        if not stat.S_ISSOCK(found.st_mode):
            raise kernel.failure(errno.ENOTSOCK)
        return found.st_ino

    def protocol(self) -> str:
        """Return that socket's protocol, such as TCP, TCPv6 or UNIX-STREAM."""
        return os.getxattr(self._descriptor("fd"), "system.sockprotoname").rstrip(b"\0").decode()

    def flags(self) -> int:
        """Return that socket's O_NONBLOCK and O_CLOEXEC, among others."""
        about = Path(self._descriptor("fdinfo")).read_text().split()
        return int(about[about.index("flags:") + 1], 8)

    def read(self, address: int, size: int) -> bytes:
        if not 0 <= size <= MAX_ADDRESS_BYTES:
            raise kernel.failure(errno.EINVAL)
        with self._memory(os.O_RDONLY) as memory:
            return os.pread(memory, size, address)

    def write(self, address: int, data: bytes) -> None:
        with self._memory(os.O_WRONLY) as memory:
            os.pwrite(memory, data, address)

    def finish(self, error: int = 0) -> None:
        self._answer(error, 0)

    def let_it_run(self) -> None:
        """Have the kernel make the call. It must be safe whatever the agent has changed since."""
        self._answer(0, _CONTINUE)

    def return_socket(self, made: socket.socket, at: int | None = None) -> int:
        """Answer a `socket` call with a copy of this one, and return the number that it got."""
        made.setblocking(not self.integer(1) & socket.SOCK_NONBLOCK)
        number = self._add(made, at, self.integer(1), _AND_RETURN_IT)
        self._is_answered = True
        return number

    def replace_socket(self, made: socket.socket) -> None:
        """Put a copy of this socket in the place of the call's own, in the same mode."""
        made.setblocking(not (flags := self.flags()) & os.O_NONBLOCK)
        self._add(made, self.integer(0), flags, 0)

    def close(self) -> None:
        self.finish(errno.EPERM)

    def _descriptor(self, folder: str) -> str:
        return f"/proc/{self.task}/{folder}/{self.integer(0)}"

    def _add(self, made: socket.socket, at: int | None, flags: int, how: int) -> int:
        how |= (at is not None) * _AT_A_NUMBER
        request = struct.pack("QIIII", self._id, how, made.fileno(), at or 0, flags & os.O_CLOEXEC)
        return int(fcntl.ioctl(self._listener, _ADD_DESCRIPTOR, bytearray(request)))

    def _answer(self, error: int, flags: int) -> None:
        if not self._is_answered:
            self._is_answered = True
            with suppress(OSError):  # it was killed
                fcntl.ioctl(self._listener, _SEND, struct.pack("QqiI", self._id, 0, -error, flags))

    @contextmanager
    def _memory(self, mode: int) -> Iterator[int]:
        memory = os.open(f"/proc/{self.task}/mem", mode)
        try:
            self.require_waiting()
            yield memory
        except (OSError, OverflowError):
            raise kernel.failure(errno.EFAULT) from None
        finally:
            os.close(memory)


async def answer_calls(listener: int, handle: Callable[[Call], Awaitable[None]]) -> None:
    """Run `handle` for each call. An `OSError` that it raises becomes the call's error."""
    loop, tasks, received = asyncio.get_running_loop(), ConnectionTasks(), asyncio.Queue[Call]()

    async def serve(call: Call) -> None:
        try:
            await handle(call)
        except OSError as error:
            call.finish(error.errno or errno.ETIMEDOUT)

    def pass_on(call: Call) -> None:
        loop.call_soon_threadsafe(received.put_nowait, call)

    with suppress(OSError):  # from Linux 6.6, the caller's core goes straight to the receiver
        fcntl.ioctl(listener, _SET_FLAGS, _SYNC_WAKE_UP)
    threading.Thread(target=_receive, args=(listener, pass_on), daemon=True).start()
    try:
        while call := await received.get():
            if len(tasks) < MAX_WAITING:
                tasks.start(serve, call)
            else:
                call.finish(errno.EAGAIN)
    finally:
        await tasks.finish()


def _receive(listener: int, pass_on: Callable[[Call], object]) -> None:
    """A signal can interrupt a call until it is received, so a thread waits for nothing else."""
    (poll := select.poll()).register(listener, select.POLLIN)
    with suppress(RuntimeError):  # the loop has closed
        while True:
            try:
                fcntl.ioctl(listener, _RECEIVE, notification := bytearray(_NOTIFICATION.size))
            except OSError:
                if any(events != select.POLLIN for _, events in poll.poll(0)):
                    return  # no process is left
            else:
                pass_on(Call(listener, bytes(notification)))
