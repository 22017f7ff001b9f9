"""Turn a policy's paths into a Landlock ruleset that also protects the runtime's own files.

Landlock can only grant, and a grant on a folder covers all that is below it. So a folder that holds
a protected file is replaced by its other entries, as they are at the start. It can then still be
listed, but no file can be made directly in it.
"""

import errno
import fcntl
import os
import stat
import struct
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from coordinator.proxy.confine import kernel
from coordinator.proxy.runtime.hooks import RunEnded
from coordinator.proxy.wire.messages import Confinement
from coordinator.proxy.wire.streams import log

FULL_ABI, SCOPE_ABI = 3, 6
"""The first versions that can refuse a truncation, and that can keep signals inside a domain."""
EXECUTE, WRITE_FILE, READ_FILE, LIST, TRUNCATE = 1, 2, 4, 8, 1 << 14
_MAKE_DEVICES = 1 << 6 | 1 << 11
_HANDLED = {1: 2**13 - 1, 2: 2**14 - 1, FULL_ABI: 2**15 - 1}
_OF_A_FILE = EXECUTE | WRITE_FILE | READ_FILE | TRUNCATE
READ = EXECUTE | READ_FILE
WRITE = _HANDLED[FULL_ABI] & ~(READ | LIST | _MAKE_DEVICES)
_SCOPES = 1 | 2
"""Abstract Unix sockets, and signals."""

ROOT = Path("/")
DEVICES = [Path("/dev", name) for name in ("null", "zero", "full", "random", "urandom", "tty")]
WRITABLE_BY_DEFAULT = [*map(Path, ("/tmp", "/dev/shm", "/dev/ptmx", "/dev/pts"))]
NEVER_WRITABLE = [Path("/proc"), Path("/sys")]


class OwnFiles(NamedTuple):
    """The runtime's files, which need not exist yet."""

    secret: Collection[Path]
    read_only: Collection[Path]
    needed: Collection[Path]
    """The agent may read these whatever the policy says."""


def abi() -> int:
    """Return the kernel's version of Landlock, or 0 if it has none."""
    try:
        return kernel.call("landlock_create_ruleset", 0, 0, 1)
    except OSError:
        return 0


def ruleset(confinement: Confinement, own: OwnFiles, version: int) -> int | None:
    """Return a ruleset's descriptor. Raise `RunEnded` if the policy cannot be enforced."""
    if version < FULL_ABI:
        lack = "has no Landlock" if not version else "lets a read-only file be truncated"
        if confinement.compatibility != "best_effort":
            raise RunEnded(
                f"the agent was not started, because this kernel {lack}; use Linux 6.2 or later, "
                "or a sidecar, or set the policy's landlock.compatibility to best_effort"
            )
        log.warning("this kernel %s, which the policy's best_effort accepts", lack)
    if not version:
        return None
    grants, handled = list(_grants(confinement, own)), _HANDLED[min(version, FULL_ABI)]
    described = struct.pack("QQQ", handled, 0, _SCOPES if version >= SCOPE_ABI else 0)
    made = kernel.call("landlock_create_ruleset", described, len(described), 0)
    for path, access in grants:
        _add(made, path, access & handled)
    return made


def _grants(confinement: Confinement, own: OwnFiles) -> Iterator[tuple[Path, int]]:
    if confinement.read_only is None:
        readable = [each for each in _entries(ROOT) if each != Path("/dev")]
        writable = list(WRITABLE_BY_DEFAULT)
        yield ROOT, LIST
    else:
        readable = _existing(confinement.read_only, confinement)
        writable = _existing(confinement.read_write, confinement)
    if confinement.include_workdir and Path.cwd() != ROOT:
        writable.append(Path.cwd())
    secret = _both_forms(own.secret)
    unwritable = secret | _both_forms([*own.read_only, *NEVER_WRITABLE])
    for path in _real([*readable, *writable, *DEVICES, *own.needed]):
        yield path, LIST
        yield from ((each, READ) for each in _without(path, secret))
    for path in _real([*writable, *DEVICES]):
        if inside := sorted(each for each in unwritable if each.is_relative_to(path)):
            why = "it holds the runtime's %s; keep that elsewhere"
            log.warning(
                f"the agent cannot make files directly in %s, because {why}", path, inside[0]
            )
        yield from ((each, WRITE) for each in _without(path, unwritable))
    for descriptor in range(3):  # so that /dev/stdout and the like can be opened
        with suppress(OSError):
            mode = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE
            access = (mode != os.O_WRONLY) * READ_FILE | (mode != os.O_RDONLY) * WRITE
            if not (path := Path(f"/proc/self/fd/{descriptor}").resolve(strict=True)).is_dir():
                yield path, access


def _existing(paths: Iterable[str], confinement: Confinement) -> list[Path]:
    found = [*map(Path, paths)]
    if missing := [str(path) for path in found if not os.path.exists(path)]:  # noqa: PTH110
        if confinement.compatibility == "hard_requirement":
            why = "landlock.compatibility is hard_requirement"
            raise RunEnded(f"the agent was not started, because {missing[0]} is missing, and {why}")
        log.warning(
            "the policy's %s cannot be found, and will stay out of reach", ", ".join(missing)
        )
    return found


def _real(paths: Iterable[Path]) -> set[Path]:
    return {Path(os.path.realpath(path)) for path in paths}


def _both_forms(paths: Collection[Path]) -> set[Path]:
    """Return each file, and each symbolic link by which it was named."""
    links = (part for path in paths for part in (path.absolute(), *path.absolute().parents))
    own = (Path(os.path.realpath(each.parent), each.name) for each in links if each.is_symlink())
    return _real(paths) | set(own)


def _entries(folder: Path) -> list[Path]:
    """A symbolic link is left out, because the place of its target decides."""
    with suppress(OSError):
        return [each for each in folder.iterdir() if not each.is_symlink()]
    return []


def _without(path: Path, excluded: Collection[Path]) -> Iterator[Path]:
    """Yield the fewest paths that cover `path`, apart from what is excluded."""
    if any(path.is_relative_to(each) for each in excluded):
        return
    if inside := [each for each in excluded if each.is_relative_to(path)]:
        for entry in _entries(path):
            yield from _without(entry, inside)
    else:
        yield path


def _add(ruleset: int, path: Path, access: int) -> None:
    try:
        opened = os.open(path, os.O_PATH | os.O_NOFOLLOW)
    except OSError:
        return
    try:
        if access := access if stat.S_ISDIR(os.fstat(opened).st_mode) else access & _OF_A_FILE:
            kernel.call("landlock_add_rule", ruleset, 1, struct.pack("=Qi", access, opened), 0)
    except OSError as error:
        if error.errno != errno.EBADFD:  # it is of a kind that Landlock does not restrict
            raise
    finally:
        os.close(opened)
