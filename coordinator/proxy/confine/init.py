"""The sandbox's first process. It confines itself, starts each command, and reaps orphans.

It is run as a script, with the standard library alone. All of the sandbox's processes descend from
it, so they share one Landlock domain and one seccomp filter, and the runtime is outside both. It
holds no secret, and has no right that the agent lacks. Each message is one packet of JSON.
"""

import ctypes
import fcntl
import json
import os
import select
import signal
import socket
import struct
import sys
from contextlib import suppress

MAX_MESSAGE_BYTES = 192 * 1024
MAX_DESCRIPTORS = 3
LISTENER_FLAGS = 8 | 32
"""A new listener, whose calls no signal interrupts once it has received them."""
NOT_EXECUTABLE, NOT_FOUND = 126, 127

_PR_SET_PDEATHSIG, _PR_SET_DUMPABLE, _PR_SET_CHILD_SUBREAPER, _PR_SET_NO_NEW_PRIVS = 1, 4, 36, 38
_libc = ctypes.CDLL(None, use_errno=True)


def _checked(what: str, result: int) -> int:
    if result < 0:
        raise OSError(0, f"{what} failed: {os.strerror(ctypes.get_errno())}")
    return result


def _prctl(option: int, value: int) -> None:
    _checked("prctl", _libc.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))))


def _become(user: int, group: int) -> None:
    """Take these ids, with no capabilities and no way to gain any."""
    if (user, group) != (os.getuid(), os.getgid()):
        os.setgroups([])
        os.setresgid(group, group, group)
        os.setresuid(user, user, user)
    _checked("capset", _libc.capset(struct.pack("Ii", 0x20080522, 0), bytes(24)))
    _prctl(_PR_SET_NO_NEW_PRIVS, 1)
    _prctl(_PR_SET_DUMPABLE, 0)
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def _filter_calls(seccomp: int, program: bytes) -> int:
    code = ctypes.create_string_buffer(program)
    described = struct.pack("HP", len(program) // 8, ctypes.addressof(code))
    return _checked("seccomp", _libc.syscall(seccomp, 1, LISTENER_FLAGS, described))


def _require_refused(paths: list[str], mode: int, verb: str) -> None:
    for path in paths:
        try:
            os.close(os.open(path, mode | os.O_NONBLOCK))
        except OSError:
            continue
        raise OSError(0, f"the agent could {verb} {path}")


def _execute(command: list[str], descriptors: list[int], takes_terminal: bool) -> None:
    """Become the command, in a process group of its own. `descriptors` start at number 3."""
    try:
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        os.setpgid(0, 0)
        if takes_terminal:
            os.tcsetpgrp(0, os.getpid())
        moved = [fcntl.fcntl(each, fcntl.F_DUPFD_CLOEXEC, 16) for each in descriptors]
        for number, descriptor in enumerate(moved, 3):
            os.dup2(descriptor, number)
        # The agent inherits nohup, as any child would. A command of `sandbox exec` must not.
        own = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT) if descriptors else ()
        for ignored in (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGTTOU, *own):
            signal.signal(ignored, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        os.execvp(command[0], command)
    except (OSError, ValueError) as error:
        denied = isinstance(error, PermissionError)
        hint = "; the policy's filesystem_policy may not let it be read" if denied else ""
        why = getattr(error, "strerror", error)
        os.write(2, f"Error: cannot run {command[0]!r}: {why}{hint}\n".encode())
        os._exit(NOT_FOUND if isinstance(error, FileNotFoundError) else NOT_EXECUTABLE)
    finally:
        os._exit(NOT_EXECUTABLE)


def _start(command: list[str], descriptors: list[int], takes_terminal: bool = False) -> int:
    if (pid := os.fork()) == 0:
        _execute(command, descriptors, takes_terminal)
    return pid


def _kill_everything(processes: int) -> None:
    """Kill each child, and each orphan that this makes. `processes` is /proc, opened earlier."""
    with suppress(ChildProcessError, ProcessLookupError):
        while True:
            for name in filter(str.isdecimal, os.listdir(processes)):
                with suppress(ChildProcessError):
                    os.waitid(os.P_PID, int(name), os.WEXITED | os.WNOHANG | os.WNOWAIT)
                    os.kill(int(name), signal.SIGKILL)
            os.wait()


def _serve(runtime: socket.socket, agent: int) -> None:
    """Return when the runtime has gone."""
    wakeups, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    while True:
        with suppress(ChildProcessError):
            while (found := os.waitpid(-1, os.WNOHANG | os.WUNTRACED))[0]:
                pid, status = found
                if pid == agent and not os.WIFSTOPPED(status):
                    agent = 0
                    runtime.send(json.dumps({"exited": os.waitstatus_to_exitcode(status)}).encode())
                elif pid == agent and os.WSTOPSIG(status) == signal.SIGTSTP:
                    os.killpg(agent, signal.SIGCONT)  # no shell knows of it, so none could
        readable = select.select([runtime.fileno(), wakeups], [], [])[0]
        if wakeups in readable:
            os.read(wakeups, 4096)
        if runtime.fileno() in readable:
            data, descriptors, _, _ = socket.recv_fds(runtime, MAX_MESSAGE_BYTES, MAX_DESCRIPTORS)
            if not data:
                return
            with suppress(OSError):
                if "signal" in (message := json.loads(data)) and agent:
                    os.kill(agent, message["signal"])
                elif "start" in message:
                    for each in descriptors:
                        os.set_inheritable(each, False)
                    _start(message["start"], descriptors)
            for each in descriptors:
                os.close(each)


def main(descriptor: int, command: list[str]) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - {signal.SIGCHLD})
    runtime, processes = socket.socket(fileno=descriptor), os.open("/proc", os.O_RDONLY)
    runtime.set_inheritable(False)
    os.get_exec_path()  # it imports a module, which may be out of reach once this is confined
    data, rulesets, _, _ = socket.recv_fds(runtime, MAX_MESSAGE_BYTES, 1)
    setup = json.loads(data)
    try:
        _become(setup["user"], setup["group"])
        for ruleset in rulesets:
            _checked("Landlock", _libc.syscall(setup["landlock"], ruleset, 0))
            os.close(ruleset)
        _require_refused(setup["unreadable"], os.O_RDONLY, "read")
        _require_refused(setup["unwritable"], os.O_WRONLY, "change")
        listener = _filter_calls(setup["seccomp"], bytes.fromhex(setup["filter"]))
    except OSError as error:
        runtime.send(json.dumps({"failed": error.strerror}).encode())
        return
    socket.send_fds(runtime, [b"{}"], [listener])
    os.close(listener)
    try:
        if runtime.recv(MAX_MESSAGE_BYTES):  # the runtime says when the agent may start
            with suppress(ConnectionError):
                _serve(runtime, _start(command, [], setup["takes_terminal"]))
    finally:
        with suppress(OSError):
            _kill_everything(processes)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
