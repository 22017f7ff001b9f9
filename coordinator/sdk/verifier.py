"""Decide whether a replica owns a sandbox, from the log and never from Redis."""

from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import asynccontextmanager
from typing import Self

from coordinator.config import Config, ConfigSource
from coordinator.engine.rules.rows import Sandbox
from coordinator.engine.rules.state import State
from coordinator.engine.rules.status import sandbox_status
from coordinator.errors import Fenced, InvalidInput
from coordinator.protocol import tokens
from coordinator.protocol.claims import Proof
from coordinator.protocol.codec import checked
from coordinator.protocol.enums import Phase, Role
from coordinator.protocol.keys import PublicKey
from coordinator.protocol.replies import SandboxStatus
from coordinator.protocol.values import AboutSandbox, AboutSession
from coordinator.replay.follower import Follower, follower_of
from coordinator.sdk.authority import DEFAULT_TIMEOUT_S
from coordinator.tasks import background
from coordinator.transport.connection import connect_cells


class Verifier:
    """Checks owners' proofs. It reads each of its cells' logs, and holds their states in memory."""

    def __init__(self, followers: Sequence[Follower], workspace: str, timeout: float) -> None:
        """Use `Verifier.connect` instead."""
        self._followers, self._workspace, self._timeout = followers, workspace, timeout

    @classmethod
    @asynccontextmanager
    async def connect(
        cls,
        config: ConfigSource = None,
        *,
        timeout: float = DEFAULT_TIMEOUT_S,
        cells: Collection[str] = (),
    ) -> AsyncIterator[Self]:
        """Follow the configured cell, or else `cells`, among which it finds each workspace."""
        settings = Config.load(config)
        async with connect_cells(settings, cells or [settings.cell]) as connections:
            followers = list(map(Follower, connections))
            async with background(*(follower.run() for follower in followers)):
                yield cls(followers, settings.workspace, timeout)

    @property
    def ready(self) -> bool:
        """Whether it has recently been at the log's end."""
        return all(follower.following for follower in self._followers)

    async def verify(
        self, sandbox: str, *, epoch: int, challenge: str, proof: str, workspace: str | None = None
    ) -> SandboxStatus:
        """Raise `Fenced` unless `proof` comes from the active owner at `epoch`.

        `proof` is that replica's `Session.prove(challenge)`, for a fresh challenge of the caller's.
        Every decision acknowledged before the call counts. If that cannot be known, it raises
        `Unavailable`.
        """
        workspace = self._workspace if workspace is None else workspace
        key = checked(AboutSession, workspace=workspace, sandbox=sandbox, epoch=epoch).key
        follower = await follower_of(
            self._followers, lambda s: workspace in s.workspaces, self._timeout
        )
        state = follower.chain.state
        _active(state, state.sandboxes.get(key), epoch)
        now_ms = await follower.cell_time_ms(self._timeout)
        state = follower.chain.state  # again, as the log may have moved on during the wait
        row = _active(state, state.sandboxes.get(key), epoch)
        owner = state.replicas[row.owned.replica]
        if now_ms >= owner.deadline_ms:
            raise Fenced("the owner's lease has run out")
        try:
            claims = tokens.verify(Proof, proof, PublicKey(owner.key))
        except InvalidInput as error:
            raise Fenced(f"the proof is not the owner's: {error}") from None
        if (claims.cell, claims.workspace, claims.sandbox, claims.epoch) != (
            state.cell,
            *key,
            epoch,
        ):
            raise Fenced("the proof is for another session")
        if claims.challenge != challenge:
            raise Fenced("the proof answers another challenge")
        return sandbox_status(row)

    def policy(self, sandbox: str, *, workspace: str | None = None) -> bytes | None:
        """Return a sandbox's policy as far as the log has been read. Call it after `verify`."""
        workspace = self._workspace if workspace is None else workspace
        state = self._state_of(workspace)
        row = state.sandboxes.get(checked(AboutSandbox, workspace=workspace, sandbox=sandbox).key)
        return state.policy_of(row) if row else None

    def speaks_for(self, key_id: str, workspace: str) -> bool:
        """Say whether a key is the workspace's authority's, or an API key that may relay for it.

        It answers as far as the log has been read. Call it after `verify`.
        """
        state = self._state_of(workspace)
        key, found = state.keys.get(key_id), state.workspaces.get(workspace)
        if key is None or found is None:
            return False
        if key.role is Role.API:
            return state.authorities[found.terms.authority].http
        return (key.role, key.holder) == (Role.AUTHORITY, found.terms.authority)

    def _state_of(self, workspace: str) -> State:
        states = (follower.chain.state for follower in self._followers if follower.has_state)
        home = self._followers[0]
        return next((s for s in states if workspace in s.workspaces), None) or home.chain.state


def _active(state: State, row: Sandbox | None, epoch: int) -> Sandbox:
    if row is None or row.key.workspace in state.ended_workspaces:
        raise Fenced("there is no such sandbox, or its workspace has ended")
    if row.phase is not Phase.ACTIVE or row.epoch != epoch:
        raise Fenced(f"the sandbox is {row.phase} at epoch {row.epoch}")
    if row.owned.replica in state.ended:
        raise Fenced("the owner has ended")
    if row.owned.acknowledged != row.revision.number:
        raise Fenced("the owner has not acknowledged the current revision")
    return row
