"""Run replicas in child processes, report each one's death at once, and start another.

A child signs, in advance, the report that its replica has died, and leaves it in memory that only
it and its parent share. The parent has it sent only once `waitpid` has returned that child, so a
child that is paused or cut off still waits out its lease. The parent holds no key of a replica's.
"""

import asyncio
import logging
import mmap
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

import msgpack

from coordinator.config import Config, ConfigSource
from coordinator.errors import InvalidInput, Unavailable
from coordinator.protocol.levels import Software
from coordinator.transport.connection import connect
from coordinator.transport.inbox import RETRY_S
from coordinator.transport.ports import Message, Topic

NOTICES_BYTES = 256 * 1024
FIRST_RESTART_S, LONGEST_RESTART_S = 0.1, 5.0
STABLE_S = 10.0
FREE_RESTARTS = 3
"""After this many children in a row have died within `STABLE_S`, each next one starts later."""
_STOPS = (signal.SIGTERM, signal.SIGINT)

log = logging.getLogger("coordinator.replica")
_shared: mmap.mmap | None = None
"""In a child, the memory that its parent reads after its death."""
_notices: dict[object, bytes] = {}


def has_parent() -> bool:
    return _shared is not None


def leave_death_notice(replica: object, notice: bytes | None) -> None:
    """Replace or withdraw the report that the parent sends for this replica."""
    if _shared is not None:
        _notices.pop(replica, None)
        _notices.update({replica: notice} if notice else {})
        packed = msgpack.packb(list(_notices.values()))
        _shared[: len(packed)] = packed


def _forget_parent() -> None:
    global _shared
    _shared = None
    _notices.clear()


os.register_at_fork(after_in_child=_forget_parent)


def run_replicas(
    main: Callable[[int], int | None], config: ConfigSource = None, *, processes: int = 1
) -> int:
    """Call `main(number)` in each of `processes` children, and return an exit status.

    Call it from the main thread, before any event loop or thread starts. A child that a signal has
    killed is started again. When one exits, the others are told to stop. SIGTERM is passed on, and
    a second one, or Ctrl-C, is passed on as SIGINT.
    """
    if processes < 1:
        raise InvalidInput("processes: must be at least 1")
    return _Parent(main, Config.load(config)).run(processes)


@dataclass
class _Child:
    number: int
    early_deaths: int = 0
    """How many of its predecessors in a row have died before they were stable."""
    started: float = field(default_factory=time.monotonic)
    notices: mmap.mmap = field(default_factory=lambda: mmap.mmap(-1, NOTICES_BYTES))

    @property
    def delay_s(self) -> float:
        doublings = min(self.early_deaths, 16) - FREE_RESTARTS
        return 0 if doublings <= 0 else min(FIRST_RESTART_S * 2.0**doublings, LONGEST_RESTART_S)

    def successor(self) -> "_Child":
        was_stable = time.monotonic() - self.started >= STABLE_S
        return _Child(self.number, 0 if was_stable else self.early_deaths + 1)

    def last_notices(self) -> list[bytes]:
        unpacker = msgpack.Unpacker(max_buffer_size=NOTICES_BYTES)
        with self.notices, suppress(ValueError, TypeError, msgpack.UnpackException):
            unpacker.feed(self.notices[:])
            return [each for each in unpacker.unpack() if isinstance(each, bytes)]
        return []  # it had written none, or died while it wrote


class _Parent:
    def __init__(self, main: Callable[[int], int | None], config: Config) -> None:
        self._main, self._config = main, config
        self._children: dict[int, _Child] = {}
        self._senders: set[int] = set()
        self._stopping, self._terminated = False, False
        self._gone, self._alive = os.pipe()

    def run(self, processes: int) -> int:
        before = {number: signal.signal(number, self._pass_on) for number in _STOPS}
        try:
            for number in range(processes):
                self._start(_Child(number))
            return self._wait()
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
            os.close(self._gone)
            os.close(self._alive)

    def _wait(self) -> int:
        failure = 0
        while self._children or self._senders:
            pid, status = os.wait()
            self._senders.discard(pid)
            if (child := self._children.pop(pid, None)) is None:
                continue
            code = os.waitstatus_to_exitcode(status)
            if notices := child.last_notices():
                self._senders.add(self._fork(partial(self._report, notices), None))
            if code < 0 and not self._stopping:
                log.warning("process %d was killed by signal %d; starting another", pid, -code)
                self._start(child.successor())
                continue
            if -code not in _STOPS:  # a program that has drained ends by the signal that it got
                failure = failure or (code if code >= 0 else 1)
            if not self._stopping:
                self._signal_all(signal.SIGTERM)
        return failure

    def _start(self, child: _Child) -> None:
        def work() -> int | None:
            threading.Thread(target=self._stop_after_parent, daemon=True).start()
            time.sleep(child.delay_s)
            return self._main(child.number)

        if not self._stopping:
            self._fork(work, child)

    def _fork(self, work: Callable[[], int | None], child: _Child | None) -> int:
        sys.stdout.flush()
        sys.stderr.flush()
        signal.pthread_sigmask(signal.SIG_BLOCK, _STOPS)
        try:
            if not (pid := os.fork()):
                self._become_child(work, child)
            if child is not None:
                self._children[pid] = child
            return pid
        finally:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOPS)

    def _become_child(self, work: Callable[[], int | None], child: _Child | None) -> None:
        global _shared
        code = 1
        try:
            _shared = child.notices if child else None
            os.close(self._alive)
            for sibling in self._children.values():
                sibling.notices.close()
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.signal(signal.SIGINT, signal.default_int_handler)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOPS)
            code = work() or 0
        except KeyboardInterrupt:
            code = 0
        except SystemExit as stop:
            code = stop.code if isinstance(stop.code, int) else int(stop.code is not None)
        except BaseException:
            traceback.print_exc()
        finally:
            with suppress(OSError):
                sys.stdout.flush()
            os._exit(code)

    def _stop_after_parent(self) -> None:
        os.read(self._gone, 1)
        os.kill(os.getpid(), signal.SIGTERM)

    def _pass_on(self, number: int, _frame: object) -> None:
        drains = number == signal.SIGTERM and not self._terminated
        self._terminated = True
        self._signal_all(signal.SIGTERM if drains else signal.SIGINT)

    def _signal_all(self, number: int) -> None:
        self._stopping = True
        for pid in [*self._children, *(self._senders if number == signal.SIGINT else ())]:
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    def _report(self, notices: list[bytes]) -> None:
        """It runs in a process of its own, so that the parent has no threads when it forks."""
        asyncio.run(self._send(notices))

    async def _send(self, notices: list[bytes]) -> None:
        """Keep trying for a lease. After that the cell needs no report."""
        with suppress(TimeoutError):
            async with (
                asyncio.timeout(self._config.timing.lease_ms / 1000),
                connect(self._config) as connection,
                connection.bus.writer() as writer,
            ):
                to_lane = partial(Message, Topic.REPORTS, connection.partition)
                while True:
                    with suppress(Unavailable):
                        await writer.send([to_lane(each, Software().encode()) for each in notices])
                        return
                    await asyncio.sleep(RETRY_S)
