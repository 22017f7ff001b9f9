"""Connect an owner to a port inside the sandbox, if the runtime was told to expose that port."""

import asyncio
from collections.abc import Collection
from contextlib import suppress

from coordinator.proxy.runtime.owner import ReplicaChannel
from coordinator.proxy.runtime.splice import Splice
from coordinator.proxy.wire import messages as m
from coordinator.proxy.wire.channel import ChannelStream
from coordinator.proxy.wire.sockets import connect
from coordinator.proxy.wire.streams import MessageStream, Stream
from coordinator.proxy.wire.tls import HANDSHAKE_S

MAX_CONNECTIONS = 512
LOOPBACK = ("127.0.0.1", "::1")


async def serve(exposed: Collection[int], owner: ReplicaChannel, stream: ChannelStream) -> None:
    messages = MessageStream(stream)
    async with asyncio.timeout(HANDSHAKE_S):
        port = m.expect(m.Connect, await messages.receive()).port
        await owner.activated.wait()
        server = await _dial(port) if port in exposed else None
    if server is not None:
        with server:
            await messages.send(m.Connected())
            await Splice(server, owner).run(stream, b"")
    elif port in exposed:
        await messages.send(m.Declined(code="upstream_failed", detail=f"nothing listens on {port}"))
    else:
        why = f"its runtime was not started with --expose {port}"
        await messages.send(m.Declined(code="policy_denied", detail=why))


async def _dial(port: int) -> Stream | None:
    for host in LOOPBACK:
        with suppress(OSError):
            return await connect(host, port)
    return None
