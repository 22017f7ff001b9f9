"""TCP connections as streams, on asyncio's own transports."""

import asyncio
import errno
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager
from typing import Any

from coordinator import InvalidInput, addresses
from coordinator.proxy.policy.hosts import Destination
from coordinator.proxy.wire.streams import BufferedStream, ConnectionTasks
from coordinator.tasks import background

READ_BYTES = 128 * 1024
PAUSE_AT_BYTES = 64 * 1024
SMALL_WRITE_BYTES = 4096
BACKLOG = 1024
OUT_OF_FILES_S = 0.1

_scratch = memoryview(bytearray(READ_BYTES))
"""Every socket reads into this, and copies out of it at once."""


class SocketStream(BufferedStream, asyncio.BufferedProtocol):
    _transport: asyncio.Transport

    def __init__(self) -> None:
        super().__init__()
        self._paused, self._loop = False, asyncio.get_running_loop()
        self._unsent: list[bytes] = []
        self._writable: asyncio.Event | None = None
        """Exists only while the kernel has not taken all that was written."""

    @property
    def is_blocked(self) -> bool:
        return self._writable is not None

    def take(self) -> bytes:
        if self._paused and not self._transport.is_closing():
            self._paused = False
            self._transport.resume_reading()
        return self.inbox.take()

    def write(self, data: bytes) -> None:
        if self._transport.is_closing():
            raise ConnectionResetError("it hung up")
        if len(data) > SMALL_WRITE_BYTES:
            self._flush()
            self._transport.write(data)
            return
        # A write that wakes its reader costs several times more, so small ones go out together.
        if not self._unsent:
            self._loop.call_soon(self._flush)
        self._unsent.append(data)

    async def drain(self) -> None:
        if self._writable is not None:
            await self._writable.wait()
            if self._transport.is_closing():
                raise ConnectionResetError("it hung up")

    def write_eof(self) -> None:
        self._flush()
        if not self._transport.is_closing():
            self._transport.write_eof()

    def close(self) -> None:
        self._flush()
        self._transport.abort()

    def _flush(self) -> None:
        unsent, self._unsent = self._unsent, []
        if unsent and not self._transport.is_closing():
            self._transport.write(b"".join(unsent))

    def connection_made(self, transport: Any) -> None:
        self._transport = transport
        # After `write_eof` and `drain` the kernel then has every byte, so closing loses none.
        transport.set_write_buffer_limits(0)

    def get_buffer(self, sizehint: int) -> memoryview:
        return _scratch

    def buffer_updated(self, nbytes: int) -> None:
        self.inbox.put(_scratch[:nbytes].tobytes())
        if len(self.inbox.data) >= PAUSE_AT_BYTES:
            self._paused = True
            self._transport.pause_reading()

    def eof_received(self) -> bool:
        self.inbox.end()
        return True

    def connection_lost(self, exc: Exception | None) -> None:
        self.inbox.end(ConnectionResetError("it hung up"))
        self.resume_writing()

    def pause_writing(self) -> None:
        self._writable = asyncio.Event()

    def resume_writing(self) -> None:
        if self._writable is not None:
            self._writable.set()
            self._writable = None


async def connect(host: str, port: int) -> SocketStream:
    _, stream = await asyncio.get_running_loop().create_connection(SocketStream, host, port)
    return stream


@asynccontextmanager
async def listening(
    address: Destination, serve: Callable[[SocketStream], Awaitable[None]], limit: int
) -> AsyncIterator[None]:
    """Accept and serve connections. Any beyond `limit` wait in the kernel's backlog."""
    tasks, slots, loop = ConnectionTasks(), asyncio.Semaphore(limit), asyncio.get_running_loop()

    async def accept(listener: socket.socket) -> None:
        listener.setblocking(False)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # its connections inherit it
        while await slots.acquire():
            try:
                accepted, _ = await loop.sock_accept(listener)
                _, stream = await loop.connect_accepted_socket(SocketStream, accepted)
            except OSError as error:
                slots.release()
                if error.errno != errno.ECONNABORTED:
                    await asyncio.sleep(OUT_OF_FILES_S)
            else:
                tasks.start(serve, stream).add_done_callback(lambda _: slots.release())

    with ExitStack() as opened:
        try:
            found = await loop.getaddrinfo(*address, type=socket.SOCK_STREAM)
            hosts = dict.fromkeys(str(where[0]) for *_, where in found)
            listeners = [
                opened.enter_context(addresses.listener(host, address.port, BACKLOG))
                for host in hosts
            ]
        except OSError as error:
            why = (error.strerror or "").partition(" (while")[0]
            raise InvalidInput(f"cannot listen on {address}: {why}") from None
        try:
            async with background(*map(accept, listeners)):
                yield
        finally:
            await tasks.finish()
