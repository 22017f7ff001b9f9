"""A signed head as a small file, to keep where the log's keepers cannot reach it."""

from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from coordinator.crypto.frames import Frame, Purpose
from coordinator.errors import InvalidInput
from coordinator.files import read_text
from coordinator.model.codec import decode, explain
from coordinator.model.records import Head
from coordinator.model.values import Bytes, Count, Model, Name

MAX_FILE_BYTES = 16 * 1024


class HeadFile(Model):
    v: Literal[1] = 1
    cell: Name
    seq: Count
    frame: Bytes

    @property
    def signer(self) -> bytes:
        return decode(Frame, self.frame).key

    @classmethod
    def of(cls, data: bytes, cell: str) -> "HeadFile":
        """Whether its signer was a key of the cell is for the log to say."""
        frame = decode(Frame, data)
        frame.require(Purpose.HEAD, cell)
        return cls(cell=cell, seq=frame.read(Head).seq, frame=data)

    @classmethod
    def read(cls, path: Path, cell: str) -> "HeadFile":
        try:
            stored = cls.model_validate_json(read_text(path, MAX_FILE_BYTES, "the head"))
            return cls.of(stored.frame, cell)
        except ValidationError as error:
            raise InvalidInput(f"{path} is not from `audit head`: {explain(error)}") from None
        except InvalidInput as error:
            raise InvalidInput(f"{path} holds no signed head of cell {cell}: {error}") from None
