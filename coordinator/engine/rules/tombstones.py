"""What a cell remembers about removals, from level 2 on.

A deleted sandbox keeps its row for a while, so that watchers see the deletion. Then it is
compacted: only a digest of its id is kept, or nothing if its whole workspace is deleted.
"""

from collections import OrderedDict
from dataclasses import dataclass, field, replace

from coordinator.engine.rules import digest_set
from coordinator.engine.rules.digest_set import DigestSet
from coordinator.protocol.values import SandboxKey


@dataclass
class Tombstones:
    recent: OrderedDict[SandboxKey, int] = field(default_factory=OrderedDict)
    """The deleted sandboxes that still have rows, oldest first, each with its wall time."""
    digests: dict[str, DigestSet] = field(default_factory=dict)
    """For each workspace, its compacted ids and its spent conditional removals."""
    unseen: dict[str, int] = field(default_factory=dict)
    """How many of each workspace's remembered removals ended nothing."""
    horizons: dict[str, int] = field(default_factory=dict)
    """The highest version among each workspace's compacted rows."""
    compacted_at: int = 0
    """The cell's version after the last compaction."""

    def copy(self) -> "Tombstones":
        return replace(
            self,
            recent=self.recent.copy(),
            digests={workspace: buckets.copy() for workspace, buckets in self.digests.items()},
            unseen=self.unseen.copy(),
            horizons=self.horizons.copy(),
        )

    def is_compacted(self, key: SandboxKey) -> bool:
        return self._has(key.workspace, key.id.encode())

    def add_compacted(self, key: SandboxKey) -> None:
        self._add(key.workspace, key.id.encode())

    def is_spent(self, workspace: str, request: bytes, refusal: str | None) -> bool:
        """Say whether the request with this digest was decided, with this reason or with none."""
        return self._has(workspace, _outcome(request, refusal))

    def add_spent(self, workspace: str, request: bytes, refusal: str | None) -> None:
        self._add(workspace, _outcome(request, refusal))

    def count_unseen(self, workspace: str) -> None:
        self.unseen[workspace] = self.unseen.get(workspace, 0) + 1

    def _has(self, workspace: str, item: bytes) -> bool:
        return workspace in self.digests and digest_set.contains(self.digests[workspace], item)

    def _add(self, workspace: str, item: bytes) -> None:
        digest_set.add(self.digests.setdefault(workspace, []), item)


def _outcome(request: bytes, refusal: str | None) -> bytes:
    # No id holds a zero byte, so this never equals an id.
    return b"\0" + request + (refusal or "").encode()
