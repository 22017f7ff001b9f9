"""Find the cell in which an authority's workspace lives.

The configured cell is always asked first, because two cells may each have a workspace with one id.
Only when it does not serve the workspace are the others tried. The answer is remembered until that
cell refuses a command as out of scope.
"""

import asyncio
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress

from cachetools import LRUCache

from coordinator.errors import InvalidInput, Refused, Unavailable
from coordinator.protocol.codec import printable
from coordinator.protocol.commands import Attributed, Inspect, SandboxCommand
from coordinator.protocol.enums import Reason
from coordinator.protocol.keys import SigningKey
from coordinator.protocol.replies import Reply
from coordinator.sdk.command_client import CommandClient
from coordinator.sdk.status_reader import StatusReader
from coordinator.transport.connection import Connection

WORKSPACES_REMEMBERED = 65_536
_NOT_HERE = (Reason.OUT_OF_SCOPE, Reason.UNKNOWN_KEY, Reason.KEY_REVOKED)


class CellClient:
    def __init__(
        self, connection: Connection, key: SigningKey, timeout: float, by: Attributed | None
    ) -> None:
        self.cell, self._projection = connection.cell, connection.projection
        self.commands = CommandClient(connection, key, timeout, by)
        self.statuses = StatusReader(connection, timeout)

    async def call(self, command: SandboxCommand, command_id: str | None = None) -> Reply:
        reply = await self.commands.call(command, command_id)
        self.statuses.seen = max(self.statuses.seen, reply.status.version)
        return reply

    async def has_rows(self, workspace: str) -> bool:
        """Say whether Redis has a row of the workspace. It is a hint that needs no worker."""
        with suppress(Unavailable):
            return bool((await self._projection.changed(workspace, 0, 1))[1])
        return False

    async def serves(self, workspace: str) -> bool:
        try:
            await self.call(Inspect(workspace=workspace, sandbox="?"))
        except Refused as refusal:
            return refusal.reason not in _NOT_HERE
        except Unavailable as error:  # only a question was sent, so no outcome is in doubt
            why = f"cell {self.cell} did not say whether it has workspace {printable(workspace)}"
            raise Unavailable(error.service, f"{why}; is its {error.service} up?") from error
        return True


class Cells:
    def __init__(
        self,
        connections: Sequence[Connection],
        key: SigningKey,
        timeout: float,
        by: Attributed | None = None,
    ) -> None:
        """The first connection is to the configured cell."""
        self.all = [CellClient(connection, key, timeout, by) for connection in connections]
        self.home, *self._others = self.all
        self._found: LRUCache[str, CellClient] = LRUCache(WORKSPACES_REMEMBERED)

    @asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        async with AsyncExitStack() as exits:
            for client in self.all:
                await exits.enter_async_context(client.commands.open())
            yield

    async def call(self, command: SandboxCommand, command_id: str | None) -> Reply:
        if not self._others:
            return await self.home.call(command, command_id)
        workspace, refused = command.workspace, dict[CellClient, Refused]()
        client: CellClient | None = self._found.get(workspace, self.home)
        while client is not None:
            try:
                reply = await client.call(command, command_id)
            except Refused as refusal:
                if refusal.reason not in _NOT_HERE:
                    raise
                refused[client] = refusal
                client = await self._next(workspace, refused)
            else:
                self._found[workspace] = client
                return reply
        self._found.pop(workspace, None)
        raise refused[self.home]

    async def require(self, workspace: str) -> None:
        """Raise `Refused` unless the workspace is live and is this authority's."""
        try:
            await self.call(Inspect(workspace=workspace, sandbox="?"), None)
        except Refused as refusal:
            if refusal.reason != Reason.UNKNOWN_SANDBOX:
                raise

    async def statuses(self, workspace: str) -> StatusReader:
        """Return the reader of the workspace's cell, or the configured cell's if none has it."""
        if self._others and workspace not in self._found:
            here = await self.home.has_rows(workspace) or await self.home.serves(workspace)
            if client := self.home if here else await self._next(workspace, [self.home]):
                self._found[workspace] = client
        return self._found.get(workspace, self.home).statuses

    async def _next(self, workspace: str, ruled_out: Collection[CellClient]) -> CellClient | None:
        if self.home not in ruled_out:
            return self.home
        others = [client for client in self._others if client not in ruled_out]
        # Redis comes first, so that a revocation need not wait on any cell's commands lane.
        hints = await asyncio.gather(*(client.has_rows(workspace) for client in others))
        if sum(hints) == 1:
            return others[hints.index(True)]
        asking = (client.serves(workspace) for client in others)
        answers = await asyncio.gather(*asking, return_exceptions=True)
        found = [client for client, answer in zip(others, answers, strict=True) if answer is True]
        require_one_cell(workspace, [client.cell for client in found])
        for answer in () if found else answers:
            if isinstance(answer, BaseException):
                raise answer
        return found[0] if found else None


def require_one_cell(workspace: str, cells: Sequence[str]) -> None:
    if len(cells) > 1:
        both = " and ".join(cells[:2])
        raise InvalidInput(
            f"workspace {printable(workspace)} is in cells {both}; set `cell` to one"
        )
