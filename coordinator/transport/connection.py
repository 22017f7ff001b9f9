"""A client's connection to one cell: the servers, the clock, and the root keys to trust."""

import secrets
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from dataclasses import dataclass
from functools import cached_property

from coordinator.cell_log import CellLog
from coordinator.clock import Clock, SystemClock
from coordinator.config import Config
from coordinator.errors import InvalidInput
from coordinator.protocol.codec import printable
from coordinator.protocol.keys import PublicKey
from coordinator.protocol.trust import TrustStore
from coordinator.transport.kafka.bus import KafkaBus
from coordinator.transport.ports import Bus, ProjectionReader, PubSub, Topic
from coordinator.transport.redis.pubsub import RedisPubSub
from coordinator.transport.redis.reader import RedisProjectionReader


@dataclass(frozen=True)
class Connection:
    cell: str
    partition: int
    root: PublicKey
    bus: Bus
    projection: ProjectionReader
    clock: Clock
    entropy: Callable[[int], bytes] = secrets.token_bytes
    roots: tuple[PublicKey, ...] = ()
    snapshot_keys: tuple[PublicKey, ...] = ()
    pubsub: PubSub | None = None

    @cached_property
    def log(self) -> CellLog:
        return CellLog(self.cell)

    @property
    def all_roots(self) -> tuple[PublicKey, ...]:
        return self.roots or (self.root,)

    def trust(self) -> TrustStore:
        return TrustStore(self.all_roots, self.cell)


async def server_addresses(config: Config) -> set[tuple[str, int]]:
    """Return every Kafka broker and Redis server, including those that are not configured."""
    async with (
        aclosing(KafkaBus(config.kafka)) as bus,
        aclosing(RedisProjectionReader(config.redis, config.cell)) as projection,
    ):
        await bus.partitions(Topic.OWNERSHIP)
        return bus.brokers.addresses | await projection.addresses()


@asynccontextmanager
async def connect(config: Config, cell: str | None = None) -> AsyncIterator[Connection]:
    async with connect_cells(config, [cell or config.cell]) as [connection]:
        yield connection


@asynccontextmanager
async def connect_cells(config: Config, cells: Collection[str]) -> AsyncIterator[list[Connection]]:
    """Open a connection to each cell, with the configured one first if it is among them.

    Each server is dialled on first use, so an outage affects only its calls.
    """
    if unknown := set(cells) - set(config.cells):
        raise InvalidInput(f"cell {printable(min(unknown))} is not listed under [cells]")
    keys = tuple(map(PublicKey.parse, config.snapshot_keys))
    async with AsyncExitStack() as exits:
        bus, opened = await exits.enter_async_context(aclosing(KafkaBus(config.kafka))), []
        for cell in sorted(set(cells), key=lambda cell: (cell != config.cell, cell)):
            redis = await exits.enter_async_context(
                aclosing(RedisProjectionReader(config.redis, cell))
            )
            servers = cell, config.cells[cell], config.root, bus, redis, SystemClock()
            pubsub = RedisPubSub(config.redis, redis)
            opened.append(
                Connection(*servers, roots=config.roots, snapshot_keys=keys, pubsub=pubsub)
            )
        yield opened
