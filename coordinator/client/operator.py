"""The SDK for whoever runs a cell's replicas."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Self

from coordinator.client.authority import DEFAULT_TIMEOUT_S
from coordinator.client.channel import Channel
from coordinator.client.directory import Directory
from coordinator.config import Config, ConfigSource
from coordinator.crypto.keys import SigningKey
from coordinator.model.codec import checked
from coordinator.model.commands import AttestDeath, Drain, Evict, ReplicaCommand
from coordinator.model.replies import ReplicaStatus
from coordinator.transport.connection import Connection, connect


class Operator:
    """Each command takes a replica's id and is safe to repeat.

    It returns the replica's status, or None for one that ended too long ago to be listed.
    """

    def __init__(self, via: Connection, key: SigningKey, timeout: float) -> None:
        """Use `connect`."""
        self._channel = Channel(via, key, timeout)
        self._directory = Directory(via, timeout)

    @classmethod
    @asynccontextmanager
    async def connect(
        cls, config: ConfigSource = None, *, timeout: float = DEFAULT_TIMEOUT_S
    ) -> AsyncIterator[Self]:
        settings = Config.load(config)
        async with connect(settings) as via:
            operator = cls(via, settings.key("operator"), timeout)
            async with operator._channel.open():
                yield operator

    async def replicas(self) -> list[ReplicaStatus]:
        """The replicas in Redis, the most recently ended among them, by pool and name."""
        return sorted(await self._directory.replicas(), key=lambda r: (r.pool, r.name, r.id))

    async def drain(self, replica: str) -> ReplicaStatus | None:
        """Give it no new sessions, and move those that it has as room allows."""
        return await self._command(checked(Drain, replica=replica))

    async def evict(self, replica: str) -> ReplicaStatus | None:
        """End it. It is no longer believed, so its sessions move when its lease runs out."""
        return await self._command(checked(Evict, replica=replica))

    async def attest_death(self, replica: str) -> ReplicaStatus | None:
        """Move its sessions now. If the process still runs, two replicas may both pass `check`."""
        return await self._command(checked(AttestDeath, replica=replica))

    async def _command(self, command: ReplicaCommand) -> ReplicaStatus | None:
        return (await self._channel.call(command, None)).replica
