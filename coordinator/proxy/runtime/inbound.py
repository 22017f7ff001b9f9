"""Connect an owner to a server inside the sandbox.

A connection outlasts its owner for a while. Its caller can go on with it through the next owner,
from the byte at which each direction stopped, so the port sees one request and is not cut off.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

from coordinator.proxy.errors import ProxyError
from coordinator.proxy.runtime.owner import ReplicaChannel
from coordinator.proxy.runtime.splice import Splice
from coordinator.proxy.wire import messages as m
from coordinator.proxy.wire.channel import ChannelStream
from coordinator.proxy.wire.streams import ConnectionTasks, MessageStream, Stream
from coordinator.proxy.wire.tls import HANDSHAKE_S

MAX_CONNECTIONS = 512
KEPT_S = 60.0
KEPT_BYTES = 1024 * 1024
"""How much of what the port has last sent can be sent again."""


class _PortConnection(Stream):
    def __init__(self, server: Stream) -> None:
        self._server, self.delivered = server, 0
        self._read, self._tail, self._again = 0, bytearray(), b""

    def rewind(self, received: int) -> bool:
        if possible := 0 <= (missed := self._read - received) <= len(self._tail):
            self._again = bytes(self._tail[len(self._tail) - missed :])
        return possible

    async def receive(self) -> bytes:
        again, self._again = self._again, b""
        if again:
            return again
        self._tail += (data := await self._server.receive())
        self._read += len(data)
        del self._tail[:-KEPT_BYTES]
        return data

    def write(self, data: bytes) -> None:
        self.delivered += len(data)
        with suppress(OSError):  # a server may answer, and close, before it has read everything
            self._server.write(data)

    def drain(self) -> Awaitable[None]:
        return self._server.drain()

    def write_eof(self) -> None:
        self._server.write_eof()

    def close(self) -> None:
        self._server.close()

    @property
    def is_quiet(self) -> bool:
        return self._server.is_quiet and not self._again

    @property
    def is_blocked(self) -> bool:
        return self._server.is_blocked


class InboundConnections:
    def __init__(self, connect: Callable[[m.Connect], Awaitable[Stream]]) -> None:
        self._connect, self._tasks = connect, ConnectionTasks()
        self._interrupted: dict[str, tuple[_PortConnection, asyncio.TimerHandle]] = {}

    def start(self, owner: ReplicaChannel, stream: ChannelStream) -> None:
        if len(self._tasks) >= MAX_CONNECTIONS:
            stream.close()
        else:
            self._tasks.start(lambda each: self._serve(owner, each), stream)

    async def close(self) -> None:
        await self._tasks.finish()
        for name in list(self._interrupted):
            self._forget(name)

    async def _serve(self, owner: ReplicaChannel, stream: ChannelStream) -> None:
        messages = MessageStream(stream)
        try:
            async with asyncio.timeout(HANDSHAKE_S):
                wanted = m.expect(m.Connect, await messages.receive())
                await owner.activated.wait()
                server = await self._connection_for(wanted)
        except ProxyError as error:
            return await messages.send(m.Declined(code=error.code, detail=error.detail))
        try:
            await messages.send(m.Connected(delivered=server.delivered))
            await Splice(server, owner).run(stream, b"")
        finally:
            if owner.lost.is_set() and len(self._interrupted) < MAX_CONNECTIONS:
                self._forget(wanted.name)
                expiry = asyncio.get_running_loop().call_later(KEPT_S, self._forget, wanted.name)
                self._interrupted[wanted.name] = server, expiry
            else:
                server.close()

    async def _connection_for(self, wanted: m.Connect) -> _PortConnection:
        if wanted.received is not None:
            server, expiry = self._interrupted.get(wanted.name, (None, None))
            if server is None or expiry is None or not server.rewind(wanted.received):
                raise ProxyError("upstream_failed", "its runtime no longer has the connection")
            del self._interrupted[wanted.name]
            expiry.cancel()
            return server
        return _PortConnection(await self._connect(wanted))

    def _forget(self, name: str) -> None:
        if name in self._interrupted:
            server, expiry = self._interrupted.pop(name)
            expiry.cancel()
            server.close()
