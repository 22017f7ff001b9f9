"""Accept byte streams, join two of them, and send messages over one."""

import asyncio
import errno
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

import anyio
from anyio.abc import ByteStream, SocketListener
from anyio.streams.buffered import BufferedByteReceiveStream
from pydantic import ValidationError

from coordinator import InvalidInput
from coordinator.proxy.policy.hosts import Destination
from coordinator.proxy.wire.messages import KNOWN, ProxyMessage
from coordinator.tasks import background

MAX_MESSAGE_BYTES = 128 * 1024
OUT_OF_FILES_S = 0.1

STREAM_ERRORS = (
    *(OSError, anyio.EndOfStream, anyio.IncompleteRead),
    *(anyio.BrokenResourceError, anyio.ClosedResourceError),
)
"""Every exception with which a connection can end, timeouts and TLS failures included."""

log = logging.getLogger("coordinator.proxy")


class ConnectionTasks:
    """Run one task for each connection. A failure in one does not affect the others."""

    def __init__(self) -> None:
        self._running: set[asyncio.Task[None]] = set()

    def __len__(self) -> int:
        return len(self._running)

    def start(
        self, work: Callable[[Any], Awaitable[None]], stream: ByteStream
    ) -> asyncio.Task[None]:
        """Run `work(stream)` in a task, and close the stream afterwards."""
        task = asyncio.create_task(_serve(work, stream))
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        return task

    def cancel(self) -> None:
        for task in self._running:
            # Deferred, because a task that has not started yet would never close its stream.
            asyncio.get_running_loop().call_soon(task.cancel)

    async def finish(self) -> None:
        self.cancel()
        if self._running:
            await asyncio.wait(self._running)


async def _serve(work: Callable[[Any], Awaitable[None]], stream: ByteStream) -> None:
    try:
        with suppress(*STREAM_ERRORS):
            await work(stream)
    except Exception:
        log.exception("a connection failed")
    finally:
        await stream.aclose()


@asynccontextmanager
async def listening(
    address: Destination, serve: Callable[[ByteStream], Awaitable[None]], limit: int
) -> AsyncIterator[None]:
    """Accept and serve connections. Any beyond `limit` wait in the kernel's backlog."""
    tasks, slots = ConnectionTasks(), asyncio.Semaphore(limit)

    async def accept(listener: SocketListener) -> None:
        while await slots.acquire():
            try:
                stream = await listener.accept()
            except OSError as error:
                slots.release()
                if error.errno != errno.ECONNABORTED:
                    await asyncio.sleep(OUT_OF_FILES_S)
            else:
                tasks.start(serve, stream).add_done_callback(lambda _: slots.release())

    try:
        bound: Any = await anyio.create_tcp_listener(
            local_host=address.host, local_port=address.port
        )
    except OSError as error:
        raise InvalidInput(f"cannot listen on {address}: {error.strerror}") from None
    try:
        async with bound, background(*map(accept, bound.listeners)):
            yield
    finally:
        await tasks.finish()


async def half_close(sink: ByteStream) -> None:
    try:
        await sink.send_eof()
    except NotImplementedError:  # TLS cannot end one direction alone
        raise anyio.EndOfStream from None
    except RuntimeError:  # uvloop raises this for a socket that its peer has reset
        raise anyio.BrokenResourceError from None


async def copy(source: ByteStream, sink: ByteStream) -> None:
    """Write each chunk before reading the next, so that a slow sink slows the source."""
    async for chunk in source:
        await sink.send(chunk)
    await half_close(sink)


async def splice(one: ByteStream, other: ByteStream) -> None:
    back = asyncio.Event()

    async def copy_back() -> None:
        await copy(other, one)
        back.set()

    async with background(copy_back()):
        await copy(one, other)
        await back.wait()


class MessageStream:
    """Send and receive messages, each as one line of JSON."""

    def __init__(self, stream: ByteStream) -> None:
        self._stream, self._lines = stream, BufferedByteReceiveStream(stream)

    async def send(self, message: ProxyMessage) -> None:
        await self._stream.send(message.model_dump_json().encode() + b"\n")

    async def receive(self) -> ProxyMessage:
        try:
            line = await self._lines.receive_until(b"\n", MAX_MESSAGE_BYTES)
            return KNOWN.validate_json(line)
        except anyio.DelimiterNotFound:
            raise ConnectionError(f"the peer's message is over {MAX_MESSAGE_BYTES} bytes") from None
        except ValidationError:
            raise ConnectionError("the peer sent a message that this release cannot read") from None
