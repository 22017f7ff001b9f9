"""TCP relays that can cut, black-hole and delay each direction.

Kafka and Sentinel tell their clients where to connect next, and a client that believed them would
go round its relay. So a wire replaces the servers' addresses with its own in what it hands back.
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
class Obstacle:
    kind: Literal["cut", "blackhole", "delay"]
    delay_s: float = 0.0
    port: int | None = None
    """If given, only the traffic of the server on this port meets it."""
    met_bytes: int = 0
    lifted: asyncio.Event = field(default_factory=asyncio.Event)


class Wire:
    """All the connections from one party to one service. It lives on the switchboard's loop."""

    def __init__(self) -> None:
        self.ports: dict[int, int] = {}
        """The relay for each of the servers' ports."""
        self._obstacles: dict[Way, list[Obstacle]] = {"up": [], "down": []}
        self._swaps: list[tuple[bytes, bytes]] = []
        self._servers: list[asyncio.Server] = []
        self._tasks: set[asyncio.Task[Any]] = set()

    async def relay(
        self, target: int, at: tuple[str, int], spelling: Callable[[int], bytes] | None
    ) -> None:
        self._servers.append(await asyncio.start_server(partial(self._serve, target), *at))
        self.ports[target] = at[1]
        if spelling is not None:
            self._swaps.append((spelling(target), spelling(at[1])))

    async def obstruct(self, obstacle: Obstacle, ways: Iterable[Way]) -> None:
        for way in ways:
            self._obstacles[way].append(obstacle)

    async def lift(self, obstacle: Obstacle) -> None:
        for way, obstacles in self._obstacles.items():
            self._obstacles[way] = [other for other in obstacles if other is not obstacle]
        obstacle.lifted.set()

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
                if not await self._clear(way, port, len(data)):
                    back.transport.abort()
                    break
                for real, relayed in self._swaps if way == "down" else ():
                    data = data.replace(real, relayed)
                sink.write(data)
                await sink.drain()
        sink.close()

    def _facing(self, way: Way, port: int) -> list[Obstacle]:
        return [obstacle for obstacle in self._obstacles[way] if obstacle.port in (None, port)]

    async def _clear(self, way: Way, port: int, size: int) -> bool:
        """What a black hole holds is delivered when it lifts, as TCP would: late, but whole."""
        met: list[Obstacle] = []
        while obstacle := next((o for o in self._facing(way, port) if o not in met), None):
            met.append(obstacle)
            obstacle.met_bytes += size
            if obstacle.kind == "cut":
                return False
            if obstacle.kind == "delay":
                await asyncio.sleep(obstacle.delay_s)
            else:
                await obstacle.lifted.wait()
        return True


class Switchboard:
    """A thread for the wires, so that they go on while their user's own loop is busy or absent."""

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


def as_kafka_spells(port: int) -> bytes:
    return HOST.encode() + port.to_bytes(4)


def as_sentinel_spells(port: int) -> bytes:
    """Every local port has five digits, so the length before it stays right."""
    return f"$5\r\n{port}\r\n".encode()
