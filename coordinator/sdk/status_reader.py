"""Read statuses from Redis. They are routing hints, and never a reason to grant anything."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

from coordinator.errors import InvalidInput, Unavailable
from coordinator.protocol.codec import decode
from coordinator.protocol.replies import ReplicaStatus, SandboxStatus
from coordinator.transport.connection import Connection
from coordinator.transport.ports import Checkpoint

T = TypeVar("T")
S = TypeVar("S", SandboxStatus, ReplicaStatus)

PAGE = 500
CATCH_UP_S = 0.005
LONGEST_POLL_S = 0.1


class StatusReader:
    def __init__(self, connection: Connection, timeout: float) -> None:
        self._connection, self._timeout = connection, timeout
        self.decided_ms = 0
        """The Unix time of the last batch that Redis held at the last lookup."""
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

    async def changes(self, workspace: str, after: int) -> tuple[list[SandboxStatus], int, bool]:
        """Return a page of statuses above a version, the last version, and whether more follow."""
        projection = self._connection.projection
        changed = await self._when_current(lambda: projection.changed(workspace, after, PAGE))
        if not changed:
            return [], after, False
        rows = await self._when_current(
            lambda: projection.sandboxes(workspace, [i for i, _ in changed])
        )
        statuses = []
        for (sandbox, version), row in zip(changed, rows, strict=True):
            status = _sandbox_status(workspace, sandbox, row)
            if status is None or status.version < version:
                raise Unavailable("redis", "Redis lost rows while they were being read")
            if status.version == version:  # one that has changed again comes on a later page
                statuses.append(status)
        return statuses, changed[-1][1], len(changed) == PAGE or len(statuses) < len(changed)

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
