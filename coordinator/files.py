"""Reading users' files within a limit, and writing files that survive a crash."""

import os
import tempfile
from pathlib import Path

from coordinator.errors import InvalidInput


def read_limited(path: Path, limit: int, what: str) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise InvalidInput(f"cannot read {what} {path}: {error.strerror}") from None
    if len(data) > limit:
        raise InvalidInput(f"{what} {path} is larger than the limit of {limit} bytes")
    return data


def write_durably(path: Path, data: bytes) -> None:
    """Replace `path` atomically with a file of mode 0600, and return once it is on disk."""
    descriptor, name = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(descriptor)
        Path(name).replace(path)
    except BaseException:
        Path(name).unlink(missing_ok=True)
        raise
    directory = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(directory)
    finally:
        os.close(directory)
