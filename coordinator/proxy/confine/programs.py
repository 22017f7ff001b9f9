"""Say which program a process runs, from the kernel's word alone, and pin each one's hash."""

import hashlib
import os
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import msgspec
from cachetools import LRUCache

from coordinator.proxy.wire.messages import MAX_PROGRAM_NAMES, Program

MAX_PINS = 4096
MAX_PATH_CHARS = 1024
MAX_NAMES_BYTES = 32 * 1024
MAX_PROGRAM_BYTES = 2**30
HASHES_KEPT = 256


class _InDoubt(Exception):
    pass


class Programs:
    """Its methods block, and may be called from any thread."""

    def __init__(self, own: Sequence[str]) -> None:
        """`own` is the command line of the runtime's SSH server, which is nobody's ancestor."""
        self._pins, self._lock = dict[str, str](), threading.Lock()
        self._own = b"\0".join(map(os.fsencode, own))
        self._hashes = LRUCache[tuple[int, ...], str](HASHES_KEPT)

    def identify(self, lineage: Sequence[int], listed: Sequence[str]) -> Program:
        """Describe the first process of `lineage`. A doubt about any of them leaves no name."""
        links = [(each, os.path.realpath(each)) for each in listed]
        names: dict[str, str] = {}
        path = sha256 = None
        try:
            with self._lock:
                for place, pid in enumerate(lineage):
                    if place and self._is_own(pid):
                        break
                    found, digest = self._executable(pid)
                    if not place:
                        path, sha256 = found, digest
                    for name in (found, *(link for link, real in links if real == found)):
                        self._require_pinned(name, digest)
                        names[name] = digest
            if len(names) > MAX_PROGRAM_NAMES or len(msgspec.json.encode(names)) > MAX_NAMES_BYTES:
                raise _InDoubt("it has too many ancestors")
        except _InDoubt as doubt:
            return Program(path, sha256, doubt=str(doubt))
        return Program(path, sha256, tuple(names), hashes=tuple(names.values()))

    def _require_pinned(self, path: str, sha256: str) -> None:
        if path not in self._pins and len(self._pins) >= MAX_PINS:
            raise _InDoubt(f"{MAX_PINS} programs are pinned already")
        if self._pins.setdefault(path, sha256) != sha256:
            raise _InDoubt(f"{path} has changed since its first use")

    def _is_own(self, pid: int) -> bool:
        """A command line is only the process's word, but this claim can only lose it names."""
        with suppress(OSError), Path(f"/proc/{pid}/cmdline").open("rb") as file:
            return self._own in file.read(4 * MAX_PATH_CHARS)
        return False

    def _executable(self, pid: int) -> tuple[str, str]:
        try:
            with Path(f"/proc/{pid}/exe").open("rb") as file:
                path = Path(f"/proc/self/fd/{file.fileno()}").readlink()
                found = os.fstat(file.fileno())
                if len(name := str(path)) > MAX_PATH_CHARS or not name.isprintable():
                    raise _InDoubt("a program's path is too long, or is not text")
                if not (path.exists() and os.path.samestat(found, path.stat())):
                    raise _InDoubt(f"{name.removesuffix(' (deleted)')} was removed while it ran")
                if found.st_size > MAX_PROGRAM_BYTES:
                    raise _InDoubt(f"{name} is over {MAX_PROGRAM_BYTES} bytes")
                # The kernel lets nobody write to a file that is running, and any write moves ctime.
                version = found.st_dev, found.st_ino, found.st_size, found.st_ctime_ns
                if version not in self._hashes:
                    self._hashes[version] = hashlib.file_digest(file, "sha256").hexdigest()
                return name, self._hashes[version]
        except OSError:
            raise _InDoubt("a program's file cannot be read") from None
