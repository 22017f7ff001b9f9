"""The SDK for whoever runs a cell."""

import zlib
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from os import PathLike
from pathlib import Path
from typing import Literal, Self

from coordinator.config import Config, ConfigSource
from coordinator.errors import InvalidInput, Refused
from coordinator.protocol import commands as c
from coordinator.protocol import tokens
from coordinator.protocol.claims import Certificate
from coordinator.protocol.codec import checked, encode
from coordinator.protocol.declaration import MAX_DECLARATION_BYTES
from coordinator.protocol.enums import Reason
from coordinator.protocol.keys import PublicKey, SigningKey
from coordinator.protocol.levels import FIRST_LEVEL, FIRST_RELEASE, LATEST_LEVEL
from coordinator.protocol.replies import (
    CellStatus,
    Change,
    ReplicaStatus,
    RunningSoftware,
    UpgradeStatus,
)
from coordinator.protocol.values import EPOCH_COUNT_BITS
from coordinator.sdk.authority import DEFAULT_TIMEOUT_S
from coordinator.sdk.cellfile import CellFile
from coordinator.sdk.command_client import CommandClient
from coordinator.sdk.status_reader import StatusReader
from coordinator.transport.connection import Connection, connect

MAX_COMPRESSED_BYTES = 300 * 1024


class Operator:
    """Declares a cell's tenants and keys, and manages its replicas. Every call is safe to repeat.

    Calls about a replica take its id. They return its status, or None for one that ended too long
    ago to be listed.
    """

    def __init__(
        self,
        connection: Connection,
        key: SigningKey,
        timeout: float,
        by: c.Attributed | None = None,
    ) -> None:
        """Use `Operator.connect` instead."""
        self._cell = connection.cell
        self._channel = CommandClient(connection, key, timeout, by)
        self._statuses = StatusReader(connection, timeout)

    @classmethod
    @asynccontextmanager
    async def connect(
        cls,
        config: ConfigSource = None,
        *,
        timeout: float = DEFAULT_TIMEOUT_S,
        actor: str | None = None,
        reason: str | None = None,
    ) -> AsyncIterator[Self]:
        """The log keeps `actor` and `reason` with each change that this client makes."""
        settings, by = Config.load(config), checked(c.Attributed, actor=actor, reason=reason)
        async with connect(settings) as connection:
            operator = cls(connection, settings.key("operator"), timeout, by)
            async with operator._channel.open():
                yield operator

    async def apply(
        self, file: str | PathLike[str] | CellFile, *, dry_run: bool = False, prune: bool = False
    ) -> list[Change]:
        """Make the cell match a YAML file. With `prune`, remove what the file omits.

        A mistake raises `InvalidInput` with its line, and nothing is applied.
        """
        source = file if isinstance(file, CellFile) else CellFile(Path(file))
        packed = encode(source.declaration)
        compressed = zlib.compress(packed, 9)
        if len(packed) > MAX_DECLARATION_BYTES or len(compressed) > MAX_COMPRESSED_BYTES:
            limit = f"{MAX_COMPRESSED_BYTES} bytes when compressed"
            raise InvalidInput(f"{source.name} is over {limit}; apply it as several files")
        command = c.Configure(declaration=compressed, prune=prune, dry_run=dry_run)
        try:
            return list((await self._channel.call(command)).changes or ())
        except Refused as refusal:
            if refusal.reason != Reason.BAD_DECLARATION:
                raise
            raise InvalidInput(source.at(refusal.path, refusal.detail)) from None

    async def describe(self) -> CellStatus:
        """Return the cell's pools, workspaces and keys, from its leader and not from Redis."""
        pages: list[CellStatus] = []
        after = None
        while after or not pages:
            reply = await self._channel.call(checked(c.Describe, after=after))
            if reply.cell is None:
                raise RuntimeError("the cell sent no description")
            pages.append(reply.cell)
            after = reply.next
        return CellStatus(
            pools=tuple(pool for page in pages for pool in page.pools),
            workspaces=tuple(workspace for page in pages for workspace in page.workspaces),
            keys=tuple(key for page in pages for key in page.keys),
        )

    async def upgrade_status(self) -> UpgradeStatus:
        """Return the cell's format level, and the releases that its leader has heard from."""
        try:
            return await self._about_upgrade(c.DescribeUpgrade())
        except Refused as refusal:
            if refusal.reason != Reason.MALFORMED:
                raise
        # Only the first release does not know the command.
        problem = f"reads only level {FIRST_LEVEL}, and cannot list other processes"
        leader = RunningSoftware(
            role="leader", release=FIRST_RELEASE, problem=problem, count=1, names=()
        )
        return UpgradeStatus(level=FIRST_LEVEL, latest=LATEST_LEVEL, running=(leader,))

    async def finalize_upgrade(self) -> UpgradeStatus:
        """Raise the cell to the latest level, for good. Every older process then stops working.

        It checks nothing, so look at `upgrade_status` first.
        """
        return await self._about_upgrade(c.RaiseLevel(level=LATEST_LEVEL))

    async def _about_upgrade(self, command: c.DescribeUpgrade | c.RaiseLevel) -> UpgradeStatus:
        if (status := (await self._channel.call(command)).upgrade) is None:
            raise RuntimeError("the cell sent no status of its upgrade")
        return status

    async def replicas(self) -> list[ReplicaStatus]:
        """Return the replicas in Redis, recently ended ones included, sorted by pool and name."""
        return sorted(await self._statuses.replicas(), key=lambda r: (r.pool, r.name, r.id))

    async def cordon(self, replica: str) -> ReplicaStatus | None:
        """Give a replica no new sessions. It keeps those that it has."""
        return (await self._channel.call(checked(c.Cordon, replica=replica))).replica

    async def uncordon(self, replica: str) -> ReplicaStatus | None:
        """Undo a cordon, or call off a drain."""
        return (await self._channel.call(checked(c.Uncordon, replica=replica))).replica

    async def drain(
        self,
        replica: str,
        *,
        batch: int = 64,
        deadline: float | None = None,
        force_after: float | None = None,
    ) -> ReplicaStatus | None:
        """Cordon it, and move its sessions as room allows, at most `batch` at a time.

        A busy session waits for a quiet moment until `deadline` seconds have passed, which by
        default is five minutes. After `force_after` seconds the rest are released even if they
        have nowhere to go.
        """
        times = {"deadline_ms": deadline, "force_after_ms": force_after}
        in_ms = {name: round(value * 1000) for name, value in times.items() if value is not None}
        command = checked(c.Drain, replica=replica, batch=batch, **in_ms)
        return (await self._channel.call(command)).replica

    async def evict(self, replica: str) -> ReplicaStatus | None:
        """End a replica. Its reports are refused, and its sessions move when its lease runs out."""
        return (await self._channel.call(checked(c.Evict, replica=replica))).replica

    async def attest_death(self, replica: str) -> ReplicaStatus | None:
        """Declare a replica dead, and move its sessions without waiting for its lease.

        If it still runs, two replicas may both pass `check`.
        """
        return (await self._channel.call(checked(c.AttestDeath, replica=replica))).replica

    async def set_canary(self, workspace: str, pool: str | None, percent: int = 0) -> None:
        """Send `percent` of a workspace to `pool`. A `pool` of None ends the canary.

        It is refused unless there is room for the running sandboxes that would have to move. They
        move when their authority calls `migrate` or `restart`.
        """
        command = checked(c.SetCanary, workspace=workspace, pool=pool, percent=percent)
        await self._channel.call(command)

    async def certify(
        self, key: PublicKey, role: Literal["cell", "root"], root: SigningKey
    ) -> None:
        """Add a cell key or another root key, certified by a current `root`."""
        serial = max(known.serial or 0 for known in (await self.describe()).keys) + 1
        # Like an epoch, a serial has the incarnation in its high bits.
        about = {"cell": self._cell, "incarnation": serial >> EPOCH_COUNT_BITS, "serial": serial}
        claims = checked(Certificate.model_validate, {**about, "key": key.raw, "role": role})
        await self._channel.call(c.AddCertifiedKey(certificate=tokens.issue(root, claims)))

    async def revoke_key(self, key_id: str, *, evict: bool = False) -> None:
        """Revoke a key for good. With `evict`, also evict the replicas that joined with it."""
        await self._channel.call(checked(c.RevokeKey, key=key_id, evict=evict))

    async def revoke_authority(self, authority: str) -> None:
        """Revoke an authority's keys and stop its workspaces' sandboxes, for good."""
        await self._channel.call(checked(c.RevokeAuthority, authority=authority))

    async def delete_workspace(self, workspace: str) -> None:
        """Delete a workspace and its sandboxes, for good."""
        await self._channel.call(checked(c.DeleteWorkspace, workspace=workspace))
