"""The system calls that the standard library lacks.

The Landlock and seccomp bindings on PyPI find their libraries with ldconfig, or need the system's
libseccomp. A side-loaded runtime has neither, so these calls go straight to libc.
"""

import ctypes
import os
from pathlib import Path

ARCHITECTURES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}
"""Each with its AUDIT_ARCH value."""
NUMBERS = {
    "add_key": (248, 217),
    "bind": (49, 200),
    "bpf": (321, 280),
    "clone": (56, 220),
    "clone3": (435, 435),
    "connect": (42, 203),
    "fcntl": (72, 25),
    "getsockname": (51, 204),
    "io_uring_enter": (426, 426),
    "io_uring_register": (427, 427),
    "io_uring_setup": (425, 425),
    "ioctl": (16, 29),
    "ioprio_set": (251, 30),
    "keyctl": (250, 219),
    "kill": (62, 129),
    "landlock_add_rule": (445, 445),
    "landlock_create_ruleset": (444, 444),
    "landlock_restrict_self": (446, 446),
    "listen": (50, 201),
    "perf_event_open": (298, 241),
    "pidfd_getfd": (438, 438),
    "pidfd_open": (434, 434),
    "pidfd_send_signal": (424, 424),
    "prctl": (157, 167),
    "prlimit64": (302, 261),
    "process_vm_readv": (310, 270),
    "process_vm_writev": (311, 271),
    "ptrace": (101, 117),
    "recvfrom": (45, 207),
    "recvmsg": (47, 212),
    "request_key": (249, 218),
    "rt_sigqueueinfo": (129, 138),
    "rt_tgsigqueueinfo": (297, 240),
    "sched_setaffinity": (203, 122),
    "sched_setattr": (314, 274),
    "sched_setparam": (142, 118),
    "sched_setscheduler": (144, 119),
    "seccomp": (317, 277),
    "sendmmsg": (307, 269),
    "sendmsg": (46, 211),
    "sendto": (44, 206),
    "setns": (308, 268),
    "setpgid": (109, 154),
    "setpriority": (141, 140),
    "setsockopt": (54, 208),
    "socket": (41, 198),
    "socketpair": (53, 199),
    "tgkill": (234, 131),
    "tkill": (200, 130),
    "unshare": (272, 97),
    "userfaultfd": (323, 282),
}
"""Each call's number on each of the architectures, in their order."""
LAST_KNOWN_CALL = 469
"""The last of Linux 6.17. A later one might be a way out, so the agent may not use it."""

PR_SET_DUMPABLE, PR_SET_CHILD_SUBREAPER = 4, 36
MACHINE = os.uname().machine

_libc = ctypes.CDLL(None, use_errno=True)
_libc.syscall.restype = ctypes.c_long


def number(name: str) -> int:
    return NUMBERS[name][list(ARCHITECTURES).index(MACHINE)]


def call(name: str, *arguments: "int | bytes | ctypes.Array[ctypes.c_char]") -> int:
    """Make a system call, or raise `OSError`."""
    words = (ctypes.c_long(each) if isinstance(each, int) else each for each in arguments)
    if (result := int(_libc.syscall(ctypes.c_long(number(name)), *words))) < 0:
        raise failure(ctypes.get_errno())
    return result


def failure(code: int) -> OSError:
    return OSError(code, os.strerror(code))


def status_field(task: int | str, name: str) -> str:
    """Return a field of /proc/TASK/status. The task's own name, in the first, is escaped."""
    text = Path(f"/proc/{task}/status").read_bytes()
    return text.partition(f"\n{name}:".encode())[2].partition(b"\n")[0].strip().decode()
