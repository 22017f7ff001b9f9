"""Call runtimes in another process over loopback, with one line of JSON each way."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

from coordinator.dev.local.processes import HOST
from coordinator.errors import Fenced

FENCE_CALLS = ("challenge", "accept", "activate")


@asynccontextmanager
async def listen(answer: Callable[..., object]) -> AsyncIterator[int]:
    """Serve calls with `answer`, and yield the port."""

    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(ConnectionError, ValueError, KeyError, TypeError, asyncio.CancelledError):
            try:
                reply = {"value": answer(*json.loads(await reader.readline()))}
            except Fenced as refusal:
                reply = {"refused": str(refusal)}
            writer.write(json.dumps(reply).encode() + b"\n")
        writer.close()

    server = await asyncio.start_server(serve, HOST, 0)
    try:
        yield server.sockets[0].getsockname()[1]
    finally:
        server.close()


async def call(port: int, *message: object) -> Any:
    """Make one call, and raise `Fenced` if the runtime refuses it."""
    reader, writer = await asyncio.open_connection(HOST, port)
    try:
        writer.write(json.dumps(message).encode() + b"\n")
        reply = json.loads(await reader.readline())
    finally:
        writer.close()
    if "refused" in reply:
        raise Fenced(reply["refused"])
    return reply["value"]
