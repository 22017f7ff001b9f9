"""Read and write this process's standard streams from a coroutine.

They are used on threads, because they may be files, and making a terminal non-blocking would change
it for the shell too.
"""

import asyncio
import os
import threading
from collections.abc import AsyncIterator
from concurrent.futures import CancelledError
from contextlib import suppress

from coordinator.proxy.wire.streams import Stream
from coordinator.tasks import background

CHUNK_BYTES = 64 * 1024


async def standard_input() -> AsyncIterator[bytes]:
    loop, chunks = asyncio.get_running_loop(), asyncio.Queue[bytes](1)

    def read() -> None:
        data = b"?"
        with suppress(RuntimeError, CancelledError):  # the loop has closed
            while data:
                try:
                    data = os.read(0, CHUNK_BYTES)
                except OSError:
                    data = b""
                asyncio.run_coroutine_threadsafe(chunks.put(data), loop).result()

    threading.Thread(target=read, daemon=True).start()
    while data := await chunks.get():
        yield data


async def write_to(descriptor: int, data: bytes) -> None:
    while data:
        data = data[await asyncio.to_thread(os.write, descriptor, data) :]


async def relay_stdio(stream: Stream) -> None:
    """Return when the stream ends."""

    async def upload() -> None:
        async for data in standard_input():
            await stream.send(data)
        stream.write_eof()

    async with background(upload()):
        while data := await stream.receive():
            await write_to(1, data)
