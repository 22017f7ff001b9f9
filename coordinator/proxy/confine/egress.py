"""Connect an agent's TCP socket to the runtime, and pass the connection to the owner.

A connection to the proxy's address is passed on as it is. Any other becomes a CONNECT, and the
agent's call returns only when the owner has answered that. Nothing listens at the proxy's address,
so no process outside the sandbox can use it.
"""

import asyncio
import errno
import socket
from collections.abc import Callable
from contextlib import ExitStack

from coordinator.proxy.confine import kernel
from coordinator.proxy.confine.addresses import as_seen_by
from coordinator.proxy.policy.hosts import Destination
from coordinator.proxy.runtime.agent import MAX_AGENT_CONNECTIONS
from coordinator.proxy.runtime.outbound import AgentConnections
from coordinator.proxy.wire.messages import Opened
from coordinator.proxy.wire.sockets import SocketStream
from coordinator.proxy.wire.streams import ConnectionTasks

ACCEPT_S = 2.0
MAX_HEAD_BYTES = 16 * 1024
_ERRORS = {b"200": 0, b"403": errno.EACCES, b"502": errno.ECONNREFUSED}


class _Tunnel(SocketStream):
    """It starts with a CONNECT in the agent's place, and has no socket until that succeeds."""

    def __init__(self, destination: Destination) -> None:
        super().__init__()
        self.inbox.put(f"CONNECT {destination} HTTP/1.1\r\nHost: {destination}\r\n\r\n".encode())
        self.outcome: asyncio.Future[int] = self._loop.create_future()
        self._early, self._has_ended, self._joined = b"", False, asyncio.Event()

    def join(self) -> None:
        self._joined.set()
        if early := self._early.partition(b"\r\n\r\n")[2]:
            self.write(early)
        if self._has_ended:
            self.write_eof()

    def write(self, data: bytes) -> None:
        if self._joined.is_set():
            super().write(data)
            return
        self._early += data
        if b"\r\n\r\n" in self._early or len(self._early) > MAX_HEAD_BYTES:
            self._settle(_ERRORS.get(self._early[9:12], errno.ENETUNREACH))

    async def drain(self) -> None:
        if self.outcome.done():
            await self._joined.wait()
        await super().drain()

    def write_eof(self) -> None:
        self._has_ended = True
        if self._joined.is_set():
            super().write_eof()
        self._settle(errno.ENETUNREACH)

    def close(self) -> None:
        if self._joined.is_set():
            super().close()
        self._settle(errno.ENETUNREACH)

    def _settle(self, error: int) -> None:
        if not self.outcome.done():
            self.outcome.set_result(error)


class Egress:
    def __init__(self, connections: AgentConnections) -> None:
        self._connections, self._tasks = connections, ConnectionTasks()
        self._listener, self._joining = socket.create_server(("127.0.0.1", 0)), asyncio.Lock()
        self._listener.setblocking(False)
        self._listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    async def close(self) -> None:
        await self._tasks.finish()
        self._listener.close()

    async def to_proxy(self, agents: socket.socket, about: Opened) -> None:
        self._require_room()
        self._serve(await self._join(agents, SocketStream), about)

    async def to_host(self, agents: socket.socket, destination: Destination, about: Opened) -> None:
        self._require_room()
        task = self._serve(tunnel := _Tunnel(destination), about)
        try:
            if error := await tunnel.outcome:
                raise kernel.failure(error)
            await self._join(agents, lambda: tunnel)
            tunnel.join()
            if task.done():
                tunnel.close()
        except BaseException:
            task.cancel()
            raise

    def _require_room(self) -> None:
        if len(self._tasks) >= MAX_AGENT_CONNECTIONS:
            raise kernel.failure(errno.EADDRNOTAVAIL)

    def _serve(self, stream: SocketStream, about: Opened) -> "asyncio.Task[None]":
        return self._tasks.start(lambda each: self._connections.serve(each, about), stream)

    async def _join(
        self, agents: socket.socket, stream: Callable[[], SocketStream]
    ) -> SocketStream:
        """Connect the agent's socket, and return the other end of that very connection."""
        loop, own = asyncio.get_running_loop(), Destination(*self._listener.getsockname())
        if agents.family == socket.AF_INET6 and agents.getsockname()[1] == 0:
            agents.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        async with self._joining, asyncio.timeout(ACCEPT_S):
            # On a thread, because the agent decides whether its socket blocks.
            error = await asyncio.to_thread(agents.connect_ex, as_seen_by(agents, own))
            if error not in (0, errno.EINPROGRESS):
                raise kernel.failure(error)
            host, port = agents.getsockname()[:2]
            while True:
                accepted, peer = await loop.sock_accept(self._listener)
                if peer == (host.removeprefix("::ffff:"), port):
                    break
                accepted.close()
        with ExitStack() as on_failure:
            on_failure.enter_context(accepted)
            _, joined = await loop.connect_accepted_socket(stream, accepted)
            on_failure.pop_all()
        return joined
