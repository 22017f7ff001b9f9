"""Read statuses from Redis. They are routing hints, and never a reason to grant anything."""

from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

from coordinator.errors import InvalidInput, Refused, Unavailable
from coordinator.protocol.codec import decode
from coordinator.protocol.replies import ReplicaStatus, SandboxStatus
from coordinator.transport.connection import Connection
from coordinator.transport.ports import HORIZON, Checkpoint

T = TypeVar("T")
S = TypeVar("S", SandboxStatus, ReplicaStatus)

PAGE = 500
CATCH_UP_S = 0.005
LONGEST_POLL_S = 0.1


CURSOR_GONE = "cursor_gone"


def deletions_missed(after: int) -> Refused:
    detail = f"deletions since version {after} are no longer held; list the sandboxes again"
    return Refused(CURSOR_GONE, detail)


@dataclass
class Cursor:
    """How far a reader has got through a workspace's changes."""

    after: int = 0
    listed_from: int | None = None
    """For a reader that began with nothing, the cell's version then. It missed no removal up to
    that, as it never saw those rows."""


class StatusReader:
    def __init__(self, connection: Connection, timeout: float) -> None:
        self._connection, self._timeout = connection, timeout
        self.decided_ms = 0
        """The Unix time of the last batch that Redis held at the last lookup."""
        self._complete_through = 0
        self.seen = 0
        """The highest version in a reply to this client. No lookup shows anything older."""

    async def sandbox(self, workspace: str, sandbox: str) -> SandboxStatus | None:
        [row] = await self._when_current(
            lambda: self._connection.projection.sandboxes(workspace, [sandbox])
        )
        return _sandbox_status(workspace, sandbox, row)

    async def replicas(self) -> list[ReplicaStatus]:
        return [
            _status(ReplicaStatus, r)
            for r in await self._when_current(self._connection.projection.replicas)
        ]

    async def sandboxes(self, workspace: str) -> list[SandboxStatus]:
        cursor, more, found = Cursor(), True, dict[str, SandboxStatus]()
        while more:
            try:
                page, more = await self.changes(workspace, cursor)
            except Refused as refusal:
                if refusal.reason != CURSOR_GONE:
                    raise
                page, cursor, found = [], Cursor(), {}
            found.update((status.id, status) for status in page)
        return [found[sandbox] for sandbox in sorted(found)]

    async def watch(self, workspace: str, after: int) -> AsyncGenerator[list[SandboxStatus], None]:
        """Yield each page that is read, empty ones too, and ride out outages within the timeout."""
        clock = self._connection.clock
        answered, cursor = clock.now(), Cursor(after)
        while True:
            try:
                page, more = await self.changes(workspace, cursor)
            except Unavailable:
                if clock.now() - answered >= self._timeout:
                    raise
                more = False
            else:
                yield page
                answered = clock.now()
            if not more:
                await clock.sleep(LONGEST_POLL_S / 2)

    async def changes(self, workspace: str, cursor: Cursor) -> tuple[list[SandboxStatus], bool]:
        """Return the next page of statuses and whether more follow, and move the cursor past it.

        Raise `Refused` if a deletion after the cursor has been compacted.
        """
        projection, after = self._connection.projection, cursor.after
        changed = await self._when_current(lambda: projection.changed(workspace, after, PAGE))
        if not after:
            cursor.listed_from = self._complete_through
        versions = dict(changed)
        if versions.pop(HORIZON, 0) > (cursor.listed_from or 0):
            raise deletions_missed(after)
        statuses = []
        if versions:
            rows = await self._when_current(lambda: projection.sandboxes(workspace, list(versions)))
            for (sandbox, version), row in zip(versions.items(), rows, strict=True):
                if (status := _sandbox_status(workspace, sandbox, row)) is None:
                    return await self._after_missing_row(workspace, cursor, sandbox)
                if status.version < version:
                    raise Unavailable("redis", "Redis lost rows while they were being read")
                if status.version == version:  # one that has changed again comes on a later page
                    statuses.append(status)
        cursor.after = changed[-1][1] if changed else after
        return statuses, len(changed) == PAGE or len(statuses) < len(versions)

    async def _after_missing_row(
        self, workspace: str, cursor: Cursor, sandbox: str
    ) -> tuple[list[SandboxStatus], bool]:
        """Have the page read again if the row was compacted meanwhile, or else report its loss."""
        projection = self._connection.projection
        again = await self._when_current(lambda: projection.changed(workspace, cursor.after, PAGE))
        if sandbox in dict(again):
            raise Unavailable("redis", "Redis lost rows while they were being read")
        return [], True

    async def _when_current(self, read: Callable[[], Awaitable[tuple[Checkpoint, T]]]) -> T:
        """Repeat `read` until Redis is up to date, so that a lost row is not taken as absent."""
        clock, wait_s = self._connection.clock, CATCH_UP_S
        why = Unavailable("redis", f"Redis did not answer within {self._timeout:g} s")
        with suppress(TimeoutError):
            async with clock.timeout(self._timeout):
                while True:
                    checkpoint, answer = await read()
                    if (
                        checkpoint.ready
                        and (checkpoint.complete_through or 0) >= self.seen
                        and not checkpoint.halted
                    ):
                        self.decided_ms = checkpoint.wall_ms
                        self._complete_through = checkpoint.complete_through or 0
                        return answer
                    cell = self._connection.cell
                    behind = f"Redis has not caught up with cell {cell}; is a worker up?"
                    why = Unavailable(
                        "worker" if checkpoint.halted else "redis", checkpoint.halted or behind
                    )
                    await clock.sleep(wait_s)
                    wait_s = min(2 * wait_s, LONGEST_POLL_S)
        raise why


def _sandbox_status(workspace: str, sandbox: str, row: bytes | None) -> SandboxStatus | None:
    status = None if row is None else _status(SandboxStatus, row)
    if status is not None and (status.workspace, status.id) != (workspace, sandbox):
        raise Unavailable("redis", "Redis holds a row under another sandbox's id; flush it")
    return status


def _status(model: type[S], row: bytes) -> S:
    try:
        return decode(model, row)
    except InvalidInput as error:
        raise Unavailable("redis", f"Redis holds a damaged row ({error}); flush it") from None
