"""The SDK for a router: follow a workspace's ownership in the signed log, with no private key."""

from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from typing import Self

from coordinator.config import Config, ConfigSource
from coordinator.engine.log.chain import Chain
from coordinator.engine.rules.rows import Sandbox
from coordinator.engine.rules.state import State
from coordinator.engine.rules.status import sandbox_status
from coordinator.errors import Refused
from coordinator.protocol.codec import checked, printable
from coordinator.protocol.enums import Reason
from coordinator.protocol.records import Batch
from coordinator.protocol.replies import SandboxStatus
from coordinator.protocol.values import AboutSandbox, SandboxKey, first_count
from coordinator.replay.follower import WAIT_S, Follower
from coordinator.sdk.authority import DEFAULT_TIMEOUT_S
from coordinator.sdk.status_reader import CURSOR_GONE, deletions_missed
from coordinator.tasks import background
from coordinator.transport.connection import Connection, connect


class _Changes:
    """The latest row of each sandbox of one workspace that a watcher has not been given yet."""

    def __init__(self, state: State, workspace: str, after: int) -> None:
        if 0 < after < state.tombstones.horizons.get(workspace, 0):
            raise deletions_missed(after)
        if after and not first_count(state.incarnation) <= after <= state.version:
            raise _other_log(after)
        self.state, self._workspace, self._after = state, workspace, after
        self._rows: dict[SandboxKey, Sandbox] = {}
        self.add(state.sandboxes)

    def add(self, keys: Iterable[SandboxKey]) -> None:
        for key in keys:
            row = self.state.sandboxes.get(key) if key.workspace == self._workspace else None
            if row is not None and row.version > self._after:
                self._rows[key] = row

    def take(self) -> list[Sandbox]:
        rows, self._rows = self._rows, {}
        return sorted(rows.values(), key=lambda row: row.version)


class Subscriber:
    """Reads statuses from a cell's log, and checks every record against the root key.

    It uses no Redis, and holds the cell's state in memory.
    """

    def __init__(self, connection: Connection, workspace: str, timeout: float) -> None:
        """Use `Subscriber.connect` instead."""
        self._follower = Follower(connection, self._on_batch)
        self._workspace, self._timeout = workspace, timeout
        self._watchers: set[_Changes] = set()

    @classmethod
    @asynccontextmanager
    async def connect(
        cls, config: ConfigSource = None, *, timeout: float = DEFAULT_TIMEOUT_S
    ) -> AsyncIterator[Self]:
        """Follow the configured cell."""
        settings = Config.load(config)
        async with connect(settings) as connection:
            subscriber = cls(connection, settings.workspace, timeout)
            async with background(subscriber._follower.run()):
                yield subscriber

    @property
    def ready(self) -> bool:
        """Whether it has been at the log's end within the last 5 s."""
        return self._follower.following

    async def lookup(self, sandbox: str, *, workspace: str | None = None) -> SandboxStatus | None:
        """Return a status that reflects every decision acknowledged before the call, or None."""
        key = self._key(workspace, sandbox)
        row = (await self._state_with(key.workspace)).find(key)
        return None if row is None else sandbox_status(row)

    async def watch(
        self, *, after: int = 0, workspace: str | None = None
    ) -> AsyncIterator[SandboxStatus]:
        """Yield each sandbox's status if its `version` is above `after`, and whenever it changes.

        Versions rise, so the last one is the cursor to store and go on from. Changes in quick
        succession may arrive as one. It raises `Unavailable` if reading the log makes no progress
        within the timeout, and `Refused` for an unknown workspace. For `cursor_gone`, forget every
        status and start again from 0.
        """
        name, follower = self._key(workspace, "all").workspace, self._follower
        self._watchers.add(changes := _Changes(await self._state_with(name), name, after))
        try:
            while True:
                rows = changes.take()
                for row in rows:
                    after = row.version
                    yield sandbox_status(row)
                if not rows:
                    await follower.moved(WAIT_S)
                if not follower.following:
                    await follower.caught_up(self._timeout)
                if follower.chain.state is not changes.state:
                    raise _other_log(after)
        finally:
            self._watchers.discard(changes)

    def _key(self, workspace: str | None, sandbox: str) -> SandboxKey:
        workspace = self._workspace if workspace is None else workspace
        return checked(AboutSandbox, workspace=workspace, sandbox=sandbox).key

    async def _state_with(self, workspace: str) -> State:
        state = (await self._follower.caught_up(self._timeout)).state
        if workspace not in state.workspaces:
            detail = f"cell {state.cell} has no workspace {printable(workspace)}"
            raise Refused(Reason.UNKNOWN_NAME, detail)
        return state

    def _on_batch(self, chain: Chain, _batch: Batch) -> None:
        for changes in self._watchers:
            if changes.state is chain.state:
                changes.add(chain.touched.sandboxes)


def _other_log(after: int) -> Refused:
    detail = f"version {after} is from another cell, or from before a recovery; start again from 0"
    return Refused(CURSOR_GONE, detail)
