"""Reading users' files within a limit, and writing files that survive a crash."""

import os
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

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


def read_secret(path: Path, limit: int, what: str) -> bytes:
    data = read_limited(path, limit, what)
    # The group may read it, which is how Kubernetes shares a secret with a non-root user.
    if path.stat().st_mode & (stat.S_IRWXO | stat.S_IWGRP):
        raise InvalidInput(f"{what} {path} is open to other users; chmod 600 it")
    return data


def write_durably(path: Path, data: bytes) -> None:
    """Replace `path` atomically with a file of mode 0600, and return once it is on disk."""
    with replacing(path, "wb") as file:
        file.write(data)


@contextmanager
def replacing(path: Path, mode: str, **options: Any) -> Iterator[Any]:
    """The same, for what is written during a block. If the block raises, `path` is left alone."""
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
    """Text as editors save it: UTF-8 with or without a byte-order mark, or UTF-16 with one."""
    try:
        return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InvalidInput(f"{name}: line {line} is not UTF-8; save the file as UTF-8") from None
