"""What a confined agent needs of this machine: a kernel that can confine it, and an account."""

import errno
import grp
import os
import pwd
import signal
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path

from coordinator import InvalidInput
from coordinator.proxy.confine import kernel
from coordinator.proxy.confine.init import LISTENER_FLAGS
from coordinator.proxy.confine.process_tree import SEIZE
from coordinator.proxy.runtime.hooks import RunEnded
from coordinator.proxy.wire.messages import Confinement
from coordinator.proxy.wire.streams import log

PACKAGE = Path(__file__).parents[2]
_TO_GOVERN_ANOTHER_USER = {"DAC_OVERRIDE": 1, "KILL": 5, "SETGID": 6, "SETUID": 7, "SYS_PTRACE": 19}


def require_support() -> None:
    """Raise `InvalidInput` unless this process can filter, inspect and freeze its children."""
    if sys.platform != "linux" or kernel.MACHINE not in kernel.ARCHITECTURES:
        raise _unsupported("it needs Linux on x86_64 or aarch64")
    try:
        kernel.call("seccomp", 1, LISTENER_FLAGS, 0)
    except OSError as error:
        if error.errno != errno.EFAULT:  # which shows that it got as far as reading the filter
            raise _unsupported("seccomp here lacks the user notifications of Linux 5.19") from None
    waiting, release = os.pipe()
    if (child := os.fork()) == 0:
        os.close(release)
        os._exit(len(os.read(waiting, 1)))
    try:
        kernel.call("ptrace", SEIZE, child, 0, 0)
    except OSError as error:
        why = f"ptrace fails on its own child ({error.strerror})"
        raise _unsupported(f"{why}; see the seccomp profile and kernel.yama.ptrace_scope") from None
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
        os.close(waiting)
        os.close(release)


def _unsupported(why: str) -> InvalidInput:
    return InvalidInput(f"cannot confine an agent: {why}. `coordinator runtime` runs anywhere")


def protect_this_process() -> None:
    """Keep the same user's processes out of its memory, and the workdir out of its imports."""
    kernel.call("prctl", kernel.PR_SET_DUMPABLE, 0)
    kernel.call("prctl", kernel.PR_SET_CHILD_SUBREAPER, 1)
    sys.path[:] = [each for each in sys.path if Path(each).resolve() != Path.cwd()]


def own_code() -> list[Path]:
    """Return what this runtime, or the next, could load."""
    environment = [sys.prefix] if sys.prefix != sys.base_prefix else []
    return [PACKAGE, *map(Path, [*sys.path, *environment, sys.executable]), *_libraries()]


def ssh_server_code() -> list[Path]:
    """Return what the SSH server loads, which it does inside the sandbox."""
    folders = (sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
    packages = (each for each in sys.path if each.endswith(("-packages", "lib-dynload")))
    files = sys.executable, f"{sys.prefix}/pyvenv.cfg", "/etc/ld.so.cache", "/etc/passwd"
    return [Path(__file__).parent, *map(Path, [*folders, *packages, *files]), *_libraries()]


def _libraries() -> set[Path]:
    """Return the folders of the shared libraries that are loaded."""
    lines = Path("/proc/self/maps").read_text(errors="surrogateescape").splitlines()
    return {
        Path(line[line.index("/") :]).parent for line in lines if ".so" in line.rpartition("/")[2]
    }


def account(confinement: Confinement) -> tuple[int, int]:
    """Return the agent's user and group. Raise `RunEnded` if root cannot give it the policy's."""
    own = os.getuid(), os.getgid()
    if confinement.user is None and confinement.group is None:
        return own
    try:
        wanted = _named(confinement)
    except KeyError:
        wanted = None
    held = int(kernel.status_field("self", "CapEff"), 16)
    lacking = [
        f"CAP_{name}" for name, bit in _TO_GOVERN_ANOTHER_USER.items() if not held >> bit & 1
    ]
    if wanted == own or (wanted and not lacking):
        return wanted
    why = f"it lacks {', '.join(lacking)}" if wanted else "there is no user or group named sandbox"
    if os.getuid() == 0:
        raise RunEnded(f"the agent was not started, because it would be root: {why}")
    log.warning(
        "the agent runs as user %d, and not as the policy's `process` says: %s", own[0], why
    )
    return own


def _named(confinement: Confinement) -> tuple[int, int]:
    user, group = confinement.user or os.getuid(), confinement.group
    user = pwd.getpwnam(user).pw_uid if isinstance(user, str) else user
    if group is None:
        with suppress(KeyError):
            return user, pwd.getpwuid(user).pw_gid
    return user, grp.getgrnam(group).gr_gid if isinstance(group, str) else group or user
