"""Read users' files up to a size limit, and write files so that they survive a crash."""

import json
import os
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from coordinator.errors import InvalidInput


class ExposedSecret(InvalidInput):
    """Other users can read or change a key or password file."""

    remedy = "chmod 600 it"

    def __init__(self, problem: str) -> None:
        super().__init__(f"{problem}; {self.remedy}")
        self.problem = problem


def read_limited(path: Path, limit: int, what: str) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise InvalidInput(f"cannot read {what} {path}: {error.strerror}") from None
    if len(data) > limit:
        raise InvalidInput(f"{what} {path} is larger than the limit of {limit} bytes")
    return data


def read_secret(path: Path, limit: int, what: str) -> bytes:
    data = read_limited(path, limit, what)
    # The group may read it, which is how Kubernetes shares a secret with a non-root user.
    if path.stat().st_mode & (stat.S_IRWXO | stat.S_IWGRP):
        raise ExposedSecret(f"{what} {path} is open to other users")
    return data


def write_durably(path: Path, data: bytes) -> None:
    """Replace `path` atomically with a file of mode 0600, and return once it is on disk."""
    with replacing(path, "wb") as file:
        file.write(data)


@contextmanager
def replacing(path: Path, mode: str, **options: Any) -> Iterator[Any]:
    """Yield a temporary file that durably replaces `path`, unless the block raises."""
    if path.exists() and not path.is_file():
        raise InvalidInput(f"cannot write {path}: it is not a regular file")
    try:
        descriptor, name = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    except OSError as error:
        raise InvalidInput(f"cannot write {path}: {error.strerror}") from None
    try:
        with os.fdopen(descriptor, mode, **options) as file:
            yield file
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


def read_text(path: Path, limit: int, what: str) -> str:
    return as_text(read_limited(path, limit, what), str(path))


def as_text(data: bytes, name: str) -> str:
    """Decode UTF-8, UTF-16 or UTF-32, with or without a byte-order mark."""
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InvalidInput(f"{name}: line {line} is not UTF-8; save the file as UTF-8") from None
