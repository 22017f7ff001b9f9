"""The interfaces to the two servers. The real and the in-memory adapters pass the same tests.

Every call has a deadline, and raises `Unavailable` with the server's name when it passes.
"""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple, Protocol, TypeVar

from coordinator.errors import Unavailable

T = TypeVar("T")


class Topic(StrEnum):
    COMMANDS = "commands"
    REVOCATIONS = "revocations"
    REPORTS = "reports"
    LOG = "log"
    SNAPSHOTS = "snapshots"
    CELLS = "cells"
    """Always empty. The consumer group's assignment of its partitions says who should lead."""
    OWNERSHIP = "ownership"
    REPLIES = "replies"
    OCSF = "ocsf"
    REQUESTS = "requests"
    """The proxy's decision records. A sandbox's id chooses its partition."""
    USAGE = "usage"
    USAGE_PROGRESS = "usage-progress"


SHARED_TOPICS = (Topic.OWNERSHIP, Topic.REPLIES)
"""Each reader picks one partition of these."""
CELL_TOPICS = tuple(topic for topic in Topic if topic not in (*SHARED_TOPICS, Topic.REQUESTS))
"""In these, a partition is a cell."""
OUTPUT_TOPICS = (Topic.OCSF, Topic.REQUESTS, Topic.USAGE, Topic.USAGE_PROGRESS)
WORKER_TOPICS = tuple(topic for topic in Topic if topic not in OUTPUT_TOPICS)


class PoolTopic(NamedTuple):
    """The ownership topic of one pool, which its replicas read from level 2 on."""

    cell: str
    pool: str

    def __str__(self) -> str:
        return f"{Topic.OWNERSHIP}.{self.cell}.{self.pool}"


AnyTopic = Topic | PoolTopic
InPool = tuple[str | None, T]
"""A name in one pool's part of Redis, or with None in the part that all shared at level 1."""


def kind_of(topic: AnyTopic) -> Topic:
    """Return the topic itself, or for a pool's topic, the shared ownership topic."""
    return Topic.OWNERSHIP if isinstance(topic, PoolTopic) else topic


def scope_of(pool: str | None, level: int) -> str | None:
    return pool if level >= 2 else None


HORIZON = ""
"""The id of a workspace's extra row in Redis, whose version is that of its last compacted row."""


class Record(NamedTuple):
    offset: int
    key: bytes | None
    value: bytes
    at_ms: int = 0
    """When the broker appended it, if known."""


class Message(NamedTuple):
    topic: AnyTopic
    partition: int
    value: bytes
    key: bytes | None = None


class NotCreated(Unavailable):
    """Kafka answers, and has no such topic or partition."""


class OutOfRange(Exception):
    """The partition no longer holds the reader's position."""


class Reader(Protocol):
    position: int
    """Every record before it has been returned. Offsets may have holes."""

    async def read(self, wait_s: float) -> list[Record]:
        """Return the next records, or none after `wait_s`. An outage also returns none."""


class Writer(Protocol):
    async def send(self, messages: Sequence[Message]) -> list[int]:
        """Append in order, and return the offsets. After a failure, any may still land."""


class Bus(Protocol):
    def reader(
        self, topic: AnyTopic, partition: int, offset: int
    ) -> AbstractAsyncContextManager[Reader]: ...

    def writer(self) -> AbstractAsyncContextManager[Writer]: ...

    async def bounds(self, topic: AnyTopic, partition: int) -> tuple[int, int]:
        """Return the first offset that is held, and the next to be written."""

    async def offset_at(self, topic: AnyTopic, partition: int, at_ms: int) -> int:
        """Return the first offset that was appended at or after a Unix time, or else the end."""

    async def partitions(self, topic: AnyTopic) -> int: ...

    async def pool_topics(self, cell: str) -> list[PoolTopic]: ...

    async def create(self, topic: PoolTopic) -> None:
        """Make a pool's topic, as durable as the shared one, unless it exists."""

    async def trim(self, topic: AnyTopic, partition: int, before: int) -> None: ...


class Channel(NamedTuple):
    """Where a cell's pushed messages go: to its leader, to one client, or to one replica."""

    client: bytes | None = None
    replica: tuple[str, str] | None = None
    """Its pool and its id."""


LEADER = Channel()


class Subscription(Protocol):
    """A connection for messages that may be lost, repeated, reordered or forged."""

    async def receive(self) -> bytes:
        """Return the next message, however long that takes, or raise `Unavailable`."""

    def publish(self, channel: Channel, data: bytes) -> None:
        """Send without waiting. The message is dropped if the server is not keeping up."""


class PubSub(Protocol):
    def subscribe(self, channel: Channel) -> AbstractAsyncContextManager[Subscription]: ...


class Checkpoint(NamedTuple):
    """How much of the log the projection in Redis holds."""

    stamp: str = ""
    """Identifies the last write. Each write names the one before it, so a lost write is noticed."""
    seq: int = 0
    head: bytes | None = None
    complete_through: int | None = None
    """Every change up to this version is present."""
    ready: bool = False
    """It holds every change up to batch `seq`. Lookups wait while it does not."""
    halted: str | None = None
    wall_ms: int = 0
    """When batch `seq` was decided."""
    read: tuple[int, ...] = ()
    """The next offset of each lane, as of `seq`."""


@dataclass
class Write:
    """One atomic change to the projection."""

    after: str = ""
    checkpoint: Checkpoint = field(default_factory=Checkpoint)
    clear: list[str] | None = None
    """Start again: drop these workspaces' rows, and accept the write at any `seq`."""
    restart: list[str] | None = None
    """Drop the replicas and these pools' policies, which a repair writes again in full."""
    sandboxes: list[tuple[str, str, int, bytes]] = field(default_factory=list)
    """Workspace, id, version and status."""
    compacted: list[tuple[str, str]] = field(default_factory=list)
    """The workspace and id of each row to remove."""
    population: dict[str, int] = field(default_factory=dict)
    """How many rows these workspaces must then have. A difference means that keys were lost."""
    replicas: dict[str, bytes | None] = field(default_factory=dict)
    policies: dict[InPool[bytes], bytes | None] = field(default_factory=dict)
    leases: dict[InPool[str], bytes] = field(default_factory=dict)
    directives: list[tuple[InPool[str], int, bytes]] = field(default_factory=list)
    applied: dict[InPool[str], int] = field(default_factory=dict)


class WriteResult(StrEnum):
    DONE = "done"
    STALE = "stale"
    """Redis is further along the log. Nothing was written."""
    DIVERGED = "diverged"
    """Redis does not hold the previous write. Nothing was written."""
    DAMAGED = "damaged"
    """Rows were missing, so the projection is now marked as incomplete."""


class ProjectionReader(Protocol):
    """Reads one cell's projection. Nothing in it gives authority unless it is signed."""

    async def checkpoint(self) -> Checkpoint: ...

    async def sandboxes(
        self, workspace: str, ids: Sequence[str]
    ) -> tuple[Checkpoint, list[bytes | None]]: ...

    async def changed(
        self, workspace: str, after: int, limit: int
    ) -> tuple[Checkpoint, list[tuple[str, int]]]:
        """Return the ids and versions of sandboxes changed after a version, oldest first."""

    async def ids(self, workspace: str) -> set[str]: ...

    async def replicas(self) -> tuple[Checkpoint, list[bytes]]: ...

    async def notices(self, replica: InPool[str], applied: int) -> list[bytes]:
        """Return a replica's notices with directives after `applied`, and then its lease."""

    async def policy(self, digest: InPool[bytes]) -> bytes | None: ...


class Projection(ProjectionReader, Protocol):
    async def write(self, write: Write) -> WriteResult:
        """Apply a write atomically. It is safe to repeat."""

    async def note_halt(self, cause: str) -> None: ...
