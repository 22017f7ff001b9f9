"""Store a fence's highest epoch on disk."""

from pathlib import Path
from typing import Literal

import msgspec

from coordinator.errors import InvalidInput
from coordinator.files import read_limited, write_durably
from coordinator.protocol.fence_claims import Count

MAX_BYTES = 16 * 1024


class StoredEpoch(msgspec.Struct, forbid_unknown_fields=True):
    v: Literal[1]
    cell: str
    workspace: str
    sandbox: str
    epoch: Count


class EpochFile:
    def __init__(self, path: Path, sandbox: tuple[str, str, str]) -> None:
        self._path, self._sandbox = path, sandbox

    def load(self) -> int:
        """Return the stored epoch. A damaged file raises, because 0 would let old owners back
        in."""
        if not self._path.exists():
            return 0
        data = read_limited(self._path, MAX_BYTES, "the epoch file")
        try:
            stored = msgspec.json.decode(data, type=StoredEpoch)
        except ValueError as error:
            raise InvalidInput(f"epoch file {self._path} is damaged: {str(error)!r}") from None
        if (stored.cell, stored.workspace, stored.sandbox) != self._sandbox:
            raise InvalidInput(f"epoch file {self._path} belongs to another sandbox")
        return stored.epoch

    def save(self, epoch: int) -> None:
        cell, workspace, sandbox = self._sandbox
        stored = StoredEpoch(v=1, cell=cell, workspace=workspace, sandbox=sandbox, epoch=epoch)
        write_durably(self._path, msgspec.json.encode(stored))
