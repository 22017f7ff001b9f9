"""A signed head as a small file, to keep where the log's keepers cannot reach it."""

from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from coordinator.errors import InvalidInput
from coordinator.files import read_text
from coordinator.ops.audit.witnesses import SignedHead, open_signed_head
from coordinator.protocol.codec import explain
from coordinator.protocol.values import Bytes, Count, Model, Name

MAX_FILE_BYTES = 16 * 1024


class HeadFile(Model):
    v: Literal[1] = 1
    cell: Name
    seq: Count
    frame: Bytes

    @classmethod
    def of(cls, data: bytes, cell: str) -> "HeadFile":
        return cls(cell=cell, seq=open_signed_head(data, cell).head.seq, frame=data)

    @classmethod
    def read(cls, path: Path, cell: str) -> SignedHead:
        try:
            stored = cls.model_validate_json(read_text(path, MAX_FILE_BYTES, "the head"))
            return open_signed_head(stored.frame, cell)
        except ValidationError as error:
            raise InvalidInput(f"{path} is not from `audit head`: {explain(error)}") from None
        except InvalidInput as error:
            raise InvalidInput(f"{path} holds no signed head of cell {cell}: {error}") from None
