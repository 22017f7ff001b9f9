"""Read a `cell.yaml` as a declaration."""

from pathlib import Path

from coordinator.documents import Document
from coordinator.files import read_text
from coordinator.protocol.declaration import MAX_DECLARATION_BYTES, Declaration


class CellFile(Document):
    def __init__(self, path: Path) -> None:
        super().__init__(str(path), read_text(path, MAX_DECLARATION_BYTES, "the declaration"))
        self.declaration = self.read(Declaration)
