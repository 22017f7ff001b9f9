"""The controller's copy of its cell. It comes from the signed log, and never from Redis."""

from collections.abc import Callable, Iterator

from coordinator.controller.work_queue import Waiting
from coordinator.engine.log.chain import Chain
from coordinator.engine.rules import rows
from coordinator.engine.rules.state import State
from coordinator.engine.rules.templates import is_managed_by
from coordinator.protocol.enums import Role
from coordinator.protocol.keys import PublicKey, SigningKey
from coordinator.protocol.records import Batch
from coordinator.protocol.replies import SandboxStatus
from coordinator.protocol.values import SandboxKey
from coordinator.replay.follower import Follower
from coordinator.sdk.authority import Authority
from coordinator.transport.connection import Connection

ACTOR = "the Kubernetes controller"


class Cell:
    def __init__(
        self, connection: Connection, authority: Authority, key: SigningKey, timeout: float
    ) -> None:
        self.name, self.authority, self.key = connection.cell, authority, key
        self.follower, self._timeout = Follower(connection, self._on_batch), timeout
        self.on_change: Callable[[SandboxKey], object] = lambda _: None

    @property
    def state(self) -> State:
        """Raise unless it is current."""
        if not self.follower.following:
            raise Waiting("unavailable", "the controller cannot read the cell's log")
        return self.follower.chain.state

    @property
    def holder(self) -> str:
        """The name of the authority whose key this is."""
        known = self.state.keys.get(self.key.public.id)
        if known is None or known.role is not Role.AUTHORITY:
            why = f"the controller's key, {self.key.public}, is not an authority's in the cell"
            raise Waiting("unknown_key", why)
        return known.holder

    def own_keys(self) -> list[PublicKey]:
        """Return every key of its authority, so that a pod made during a rotation suits each."""
        state = self.follower.chain.state if self.follower.has_state else None
        known = state.keys.get(self.key.public.id) if state else None
        keys = state.keys.values() if state and known else ()
        same = (each.raw for each in keys if known and each[1:3] == (known.role, known.holder))
        return [*map(PublicKey, dict.fromkeys((self.key.public.raw, *same)))]

    def has_workspace(self, name: str) -> bool:
        """Say whether it is live, and this authority's to delete."""
        state = self.state
        is_live = name in state.workspaces and name not in state.ended_workspaces
        return is_live and is_managed_by(state, self.holder, name)

    def workspaces(self) -> Iterator[str]:
        return filter(self.has_workspace, self.state.workspaces)

    def row(self, key: SandboxKey) -> rows.Sandbox | None:
        return self.state.find(key)

    async def catch_up(self, to: SandboxStatus | None = None) -> None:
        """Wait until the copy has a reply's status, or with none until it is at the log's end."""
        if to is not None and self.state.version < to.version:
            await self.follower.moved(self._timeout)
        if to is None or self.state.version < to.version:
            await self.follower.current(self._timeout)

    def _on_batch(self, chain: Chain, _batch: Batch) -> None:
        for key in chain.touched.sandboxes:
            self.on_change(key)
