"""TCP proxies that can cut, black-hole and delay each direction.

Kafka and Sentinel tell their clients where to connect next, which would bypass the proxy. So a
proxy replaces the servers' addresses with its own in the responses that it relays.
"""

import asyncio
import threading
from collections.abc import Callable, Coroutine, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, TypeVar

from coordinator.dev.local.processes import HOST

T = TypeVar("T")
Way = Literal["up", "down"]
"""Up is towards the server."""

CHUNK_BYTES = 1024 * 1024


@dataclass(eq=False)
class LinkFault:
    kind: Literal["cut", "blackhole", "delay"]
    delay_s: float = 0.0
    port: int | None = None
    """If given, only the traffic of the server on this port is affected."""
    affected_bytes: int = 0
    lifted: asyncio.Event = field(default_factory=asyncio.Event)


class FaultProxy:
    """Relay all connections from one party to one service. It runs on a `LoopThread`."""

    def __init__(self) -> None:
        self.ports: dict[int, int] = {}
        """The proxy's port for each of the servers' ports."""
        self._faults: dict[Way, list[LinkFault]] = {"up": [], "down": []}
        self._swaps: list[tuple[bytes, bytes]] = []
        self._servers: list[asyncio.Server] = []
        self._tasks: set[asyncio.Task[Any]] = set()

    async def relay(
        self, target: int, at: tuple[str, int], encode_address: Callable[[int], bytes] | None
    ) -> None:
        self._servers.append(await asyncio.start_server(partial(self._serve, target), *at))
        self.ports[target] = at[1]
        if encode_address is not None:
            self._swaps.append((encode_address(target), encode_address(at[1])))

    async def inject(self, link_fault: LinkFault, ways: Iterable[Way]) -> None:
        for way in ways:
            self._faults[way].append(link_fault)

    async def lift(self, link_fault: LinkFault) -> None:
        for way, link_faults in self._faults.items():
            self._faults[way] = [other for other in link_faults if other is not link_fault]
        link_fault.lifted.set()

    async def close(self) -> None:
        for server in self._servers:
            server.close()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _serve(
        self, target: int, client: asyncio.StreamReader, to_client: asyncio.StreamWriter
    ) -> None:
        task, writers = asyncio.current_task(), [to_client]
        self._tasks.update(filter(None, [task]))
        try:
            server, to_server = await asyncio.open_connection(HOST, target, limit=CHUNK_BYTES)
            writers.append(to_server)
            await asyncio.gather(
                self._pump("up", target, client, to_server, to_client),
                self._pump("down", target, server, to_client, to_server),
            )
        except (OSError, asyncio.CancelledError):
            pass
        finally:
            self._tasks.difference_update([task])
            for writer in writers:
                writer.close()

    async def _pump(
        self,
        way: Way,
        port: int,
        source: asyncio.StreamReader,
        sink: asyncio.StreamWriter,
        back: asyncio.StreamWriter,
    ) -> None:
        with suppress(OSError):
            while data := await source.read(CHUNK_BYTES):
                if not await self._apply_faults(way, port, len(data)):
                    back.transport.abort()
                    break
                for real, relayed in self._swaps if way == "down" else ():
                    data = data.replace(real, relayed)
                sink.write(data)
                await sink.drain()
        sink.close()

    def _faults_on(self, way: Way, port: int) -> list[LinkFault]:
        return [link_fault for link_fault in self._faults[way] if link_fault.port in (None, port)]

    async def _apply_faults(self, way: Way, port: int, size: int) -> bool:
        """Return False to cut. A black hole delivers everything when it lifts, as TCP would."""
        applied: list[LinkFault] = []
        while link_fault := next((o for o in self._faults_on(way, port) if o not in applied), None):
            applied.append(link_fault)
            link_fault.affected_bytes += size
            if link_fault.kind == "cut":
                return False
            if link_fault.kind == "delay":
                await asyncio.sleep(link_fault.delay_s)
            else:
                await link_fault.lifted.wait()
        return True


class LoopThread:
    """A thread for the proxies, which must run while the caller's loop is busy or absent."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)

    def do(self, work: Coroutine[Any, Any, T]) -> T:
        if self._thread.ident is None:
            self._thread.start()
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    def close(self) -> None:
        if self._thread.is_alive():
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
        self._loop.close()


def kafka_address(port: int) -> bytes:
    return HOST.encode() + port.to_bytes(4)


def sentinel_address(port: int) -> bytes:
    """Encode a port. Every local port has five digits, so the length prefix stays right."""
    return f"$5\r\n{port}\r\n".encode()
