"""Redis in memory."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from coordinator.transport.ports import Checkpoint, InPool, Write, WriteResult

T = TypeVar("T")


@dataclass
class MemoryStore:
    checkpoint: Checkpoint = field(default_factory=Checkpoint)
    sandboxes: dict[str, dict[str, tuple[int, bytes]]] = field(default_factory=dict)
    replicas: dict[str, bytes | None] = field(default_factory=dict)
    policies: dict[InPool[bytes], bytes | None] = field(default_factory=dict)
    leases: dict[InPool[str], bytes] = field(default_factory=dict)
    directives: dict[InPool[str], dict[bytes, int]] = field(default_factory=dict)

    def statuses(self, workspace: str, ids: Sequence[str]) -> list[bytes | None]:
        rows = self.sandboxes.get(workspace, {})
        return [rows[name][1] if name in rows else None for name in ids]

    def changed(self, workspace: str, after: int, limit: int) -> list[tuple[str, int]]:
        rows = self.sandboxes.get(workspace, {})
        newer = sorted((version, name) for name, (version, _) in rows.items() if version > after)
        return [(name, version) for version, name in newer[:limit]]

    def notices(self, replica: InPool[str], applied: int) -> list[bytes]:
        held = self.directives.get(replica, {})
        notices = sorted((data for data in held if held[data] > applied), key=held.__getitem__)
        return notices + ([self.leases[replica]] if replica in self.leases else [])

    def note_halt(self, cause: str) -> None:
        self.checkpoint = self.checkpoint._replace(halted=cause)

    def write(self, write: Write) -> WriteResult:
        if self.checkpoint.stamp == write.checkpoint.stamp:
            return WriteResult.DONE
        if write.clear is None and self.checkpoint.seq > write.checkpoint.seq:
            return WriteResult.STALE
        if self.checkpoint.stamp != write.after:
            return WriteResult.DIVERGED
        for workspace in write.clear or ():
            self.sandboxes.pop(workspace, None)
        if write.restart is not None:
            self.replicas, self.policies = {}, {}
        for workspace, sandbox, version, status in write.sandboxes:
            self.sandboxes.setdefault(workspace, {})[sandbox] = version, status
        for workspace, sandbox in write.compacted:
            self.sandboxes.get(workspace, {}).pop(sandbox, None)
        self.replicas.update(write.replicas)
        self.policies.update(write.policies)
        self.leases.update(write.leases)
        for replica, last, notice in write.directives:
            self.directives.setdefault(replica, {})[notice] = last
        for replica, applied in write.applied.items():
            held = self.directives.get(replica, {})
            self.directives[replica] = {data: last for data, last in held.items() if last > applied}
        if any(len(self.sandboxes.get(w, ())) != rows for w, rows in write.population.items()):
            torn = self.checkpoint._replace(stamp="torn", ready=False, complete_through=None)
            self.checkpoint = torn
            return WriteResult.DAMAGED
        self.checkpoint = write.checkpoint
        return WriteResult.DONE


class StoreClient(ABC):
    """`Projection` on a `MemoryStore`. A subclass supplies the network, as `_call`."""

    @abstractmethod
    async def _call(self, operation: Callable[[MemoryStore], T], writes: bool = False) -> T: ...

    async def checkpoint(self) -> Checkpoint:
        return await self._call(lambda store: store.checkpoint)

    async def sandboxes(
        self, workspace: str, ids: Sequence[str]
    ) -> tuple[Checkpoint, list[bytes | None]]:
        return await self._call(lambda store: (store.checkpoint, store.statuses(workspace, ids)))

    async def changed(
        self, workspace: str, after: int, limit: int
    ) -> tuple[Checkpoint, list[tuple[str, int]]]:
        return await self._call(
            lambda store: (store.checkpoint, store.changed(workspace, after, limit))
        )

    async def ids(self, workspace: str) -> set[str]:
        return await self._call(lambda store: set(store.sandboxes.get(workspace, ())))

    async def replicas(self) -> tuple[Checkpoint, list[bytes]]:
        return await self._call(
            lambda store: (store.checkpoint, [*filter(None, store.replicas.values())])
        )

    async def notices(self, replica: InPool[str], applied: int) -> list[bytes]:
        return await self._call(lambda store: store.notices(replica, applied))

    async def policy(self, digest: InPool[bytes]) -> bytes | None:
        return await self._call(lambda store: store.policies.get(digest))

    async def note_halt(self, cause: str) -> None:
        await self._call(lambda store: store.note_halt(cause), writes=True)

    async def write(self, write: Write) -> WriteResult:
        return await self._call(lambda store: store.write(write), writes=True)
