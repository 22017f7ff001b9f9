"""Byte streams, and what is done with any of them.

A call that has nothing to wait for does not pass through the event loop. Every failure is an
`OSError`, timeouts and TLS failures included.
"""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any, Self, TypeVar

import msgspec

from coordinator.proxy.wire.messages import KNOWN, ProxyMessage
from coordinator.tasks import background

MAX_MESSAGE_BYTES = 128 * 1024

log = logging.getLogger("coordinator.proxy")


class Signal:
    """Wakes the one task that waits on it. It costs less than an `asyncio.Event`."""

    __slots__ = ("_loop", "_waiter")

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()  # each such call is a system call
        self._waiter: asyncio.Future[None] | None = None

    def wait(self) -> "asyncio.Future[None]":
        self._waiter = self._loop.create_future()
        return self._waiter

    def wake(self) -> None:
        if (waiter := self._waiter) is not None:
            self._waiter = None
            if not waiter.done():
                waiter.set_result(None)


class Inbox:
    """The bytes that have arrived and are not read yet."""

    __slots__ = ("changed", "data", "ended", "failure")

    def __init__(self) -> None:
        self.data: bytes | bytearray = b""
        self.ended, self.changed = False, Signal()
        self.failure: OSError | None = None

    def put(self, data: bytes) -> None:
        if not self.data:
            self.data = data
        else:
            if isinstance(self.data, bytes):  # many small pieces must not each copy the rest
                self.data = bytearray(self.data)
            self.data += data
        self.changed.wake()

    def end(self, failure: OSError | None = None) -> None:
        if not self.ended:
            self.ended, self.failure = True, failure
            self.changed.wake()

    async def wait(self) -> None:
        while not (self.data or self.ended):
            await self.changed.wait()

    def take(self) -> bytes:
        """Return all that has arrived. A failure is raised once nothing comes before it."""
        data, self.data = bytes(self.data), b""
        if self.failure is not None and not data:
            raise self.failure
        return data


class Stream(ABC):
    """One task may receive, while others write."""

    @abstractmethod
    async def receive(self) -> bytes:
        """Return the next bytes, or none at the end. Cancelling this loses no data."""

    @abstractmethod
    def write(self, data: bytes) -> None:
        """Queue bytes. The caller must `drain` before it writes much more."""

    @abstractmethod
    def drain(self) -> Awaitable[None]: ...

    @abstractmethod
    def write_eof(self) -> None:
        """End this direction, after what has been written. `drain` before closing."""

    @abstractmethod
    def close(self) -> None:
        """Close at once, and discard what has not been sent."""

    @property
    @abstractmethod
    def is_quiet(self) -> bool:
        """Whether it is open, with nothing to read."""

    @property
    @abstractmethod
    def is_blocked(self) -> bool:
        """Whether `drain` would wait for the peer."""

    async def send(self, data: bytes) -> None:
        self.write(data)
        await self.drain()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class BufferedStream(Stream):
    """A stream whose bytes arrive in an `Inbox`."""

    def __init__(self) -> None:
        self.inbox = Inbox()

    @abstractmethod
    def take(self) -> bytes:
        """Empty the inbox, and let the peer send more."""

    async def receive(self) -> bytes:
        await self.inbox.wait()
        return self.take()

    @property
    def is_quiet(self) -> bool:
        return not (self.inbox.data or self.inbox.ended)


S = TypeVar("S")


class ConnectionTasks:
    """Run one task for each connection. A failure in one does not affect the others."""

    def __init__(self) -> None:
        self._running: set[asyncio.Task[None]] = set()

    def __len__(self) -> int:
        return len(self._running)

    def start(self, work: Callable[[S], Awaitable[None]], stream: S) -> asyncio.Task[None]:
        """Run `work(stream)` in a task, and call the stream's `close` afterwards."""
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


async def _serve(work: Callable[[Any], Awaitable[None]], stream: Any) -> None:
    try:
        with suppress(OSError):
            await work(stream)
    except Exception:
        log.exception("a connection failed")
    finally:
        stream.close()


async def both(one: Coroutine[Any, Any, None], other: Coroutine[Any, Any, None]) -> None:
    """Run the two directions of a connection, until both have ended or either fails."""
    ended = asyncio.Event()

    async def run_other() -> None:
        await other
        ended.set()

    async with background(run_other()):
        await one
        await ended.wait()


async def copy(source: Stream, sink: Stream) -> None:
    while data := await source.receive():
        await sink.send(data)
    sink.write_eof()
    await sink.drain()


async def relay(one: Stream, other: Stream) -> None:
    await both(copy(one, other), copy(other, one))


def as_line(message: ProxyMessage) -> bytes:
    return msgspec.json.encode(message) + b"\n"


class MessageStream:
    """Send and receive messages, each as one line of JSON."""

    def __init__(self, stream: Stream) -> None:
        self._stream, self.unread = stream, b""

    async def send(self, message: ProxyMessage) -> None:
        await self._stream.send(as_line(message))

    async def receive(self) -> ProxyMessage:
        while (end := self.unread.find(b"\n", 0, MAX_MESSAGE_BYTES)) < 0:
            if len(self.unread) >= MAX_MESSAGE_BYTES:
                raise ConnectionError(f"the peer's message is over {MAX_MESSAGE_BYTES} bytes")
            if not (data := await self._stream.receive()):
                raise ConnectionError("it hung up")
            self.unread += data
        line, self.unread = self.unread[:end], self.unread[end + 1 :]
        try:
            return KNOWN.decode(line)
        except (ValueError, RecursionError):
            raise ConnectionError("the peer sent a message that this release cannot read") from None
