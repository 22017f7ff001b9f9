"""Copy bytes both ways between a socket in the sandbox and a stream of an owner's channel."""

import asyncio
import re

from coordinator.proxy.runtime.owner import ReplicaChannel
from coordinator.proxy.wire.channel import ChannelStream
from coordinator.proxy.wire.streams import Stream
from coordinator.tasks import background

WINDOW = 512 * 1024
LINGER_S = 10.0
"""Closing a socket resets it if more arrives, which could destroy an answer that is unread."""

_AT_MOST_A_CONNECT = re.compile(rb"(?:CONNECT (?:[^\r\n]++\r\n)++\r\n)?")


class Splice:
    def __init__(self, socket: Stream, owner: ReplicaChannel) -> None:
        self._socket, self._owner = socket, owner
        self._unaccepted, self._uploaded = b"", asyncio.Event()

    async def run(self, stream: ChannelStream, first: bytes) -> bytes | None:
        """Return the bytes to give to the next owner, or None if the connection is over."""
        try:
            with stream:
                stream.widen(WINDOW)
                self._unaccepted = first
                async with background(self._upload(stream, first), self._stop_when_lost(stream)):
                    await self._download(stream)
                    await stream.wait_closed()
                    async with asyncio.timeout(LINGER_S):
                        await self._uploaded.wait()
        except ConnectionError:
            if stream.was_accepted or not self._owner.lost.is_set():
                raise
            if self._owner.has_detached or _AT_MOST_A_CONNECT.fullmatch(self._unaccepted):
                return self._unaccepted
        return None

    async def _upload(self, stream: ChannelStream, first: bytes) -> None:
        try:
            if first:
                await stream.send(first)
            while data := await self._socket.receive():
                self._unaccepted = b"" if stream.was_accepted else self._unaccepted + data
                if self._owner.lost.is_set():
                    raise ConnectionResetError("the owner has gone")
                await stream.send(data)
            stream.write_eof()
            await stream.drain()
        except ConnectionResetError:
            if not (stream.is_closed or self._owner.lost.is_set()):
                raise
            if not stream.was_accepted:
                return
            await discard(self._socket)
        self._uploaded.set()

    async def _download(self, stream: ChannelStream) -> None:
        while data := await stream.receive():
            if self._owner.lost.is_set() and not _is_complete(stream):
                raise ConnectionError("the owner has gone")
            await self._socket.send(data)
        self._socket.write_eof()
        await self._socket.drain()

    async def _stop_when_lost(self, stream: ChannelStream) -> None:
        """An answer that had arrived whole is still delivered."""
        await self._owner.lost.wait()
        if not _is_complete(stream):
            raise ConnectionError("the owner has gone")


def _is_complete(stream: ChannelStream) -> bool:
    return stream.inbox.ended and stream.inbox.failure is None


async def discard(stream: Stream) -> None:
    while await stream.receive():
        pass
