"""Serve one program's stream: its deadline, its sessions, and the order of what it is told.

The program acts until the deadline that it was last sent. So a deadline is sent only after every
end and revision that came before its lease, and only once the last one has been answered. A session
counts as stopped when the program says so, or when the deadline from before its end has passed.
"""

import asyncio
from collections import deque
from collections.abc import AsyncIterable, Awaitable, Callable
from contextlib import closing, suppress
from itertools import count

from coordinator import InvalidInput, Replica, Session
from coordinator.clock import Clock
from coordinator.sdk.replica.delegation import Delegation, deadline_of
from coordinator.sidecar import sidecar_pb2 as pb
from coordinator.sidecar.sessions import RemoteSession

LOOK_EVERY_S = 0.1
LONGEST_AHEAD_S = 30.0
"""However long a lease and its grace are, a program that hangs loses its sessions this soon."""
SHORTEST_PATIENCE_S = 2.0
BATCH_BYTES = 1024 * 1024
MAX_BACKLOG = 100_000
"""While this many events are unsent, no request is read."""
NS = 1_000_000_000
ROUNDING_S = 1e-6


class Hung(Exception):
    """The program has not answered a deadline in time."""


class Program:
    def __init__(self, clock: Clock) -> None:
        self._clock, self._numbers = clock, count(1)
        self._replica: Replica | None = None
        self._sessions: dict[int, RemoteSession] = {}
        self._unsent: deque[pb.Event] = deque()
        self._has_events, self._has_room = asyncio.Event(), asyncio.Event()
        self._deadline = self._latest_deadline = 0.0
        self._asked_at: float | None = None
        """When the deadline that is still unanswered was sent."""
        self.has_answered, self.wants_to_drain = asyncio.Event(), asyncio.Event()
        self._has_no_sessions = asyncio.Event()
        self._load: float | None = None
        self._send_deadline(0.0)

    def joined(self, replica: Replica) -> None:
        self._replica = replica
        replica.report_load(self._load)
        self._renew()

    async def supervise(self, session: Session) -> None:
        number = next(self._numbers)
        with (
            Delegation(session) as delegation,
            closing(RemoteSession(number, session, delegation, self._emit)) as remote,
        ):
            if self._deadline <= self._clock.now():
                self._renew()  # before it is listed, because its first event must be Started
            self._sessions[number] = remote
            self._has_no_sessions.clear()
            try:
                await remote.run()
            except InvalidInput as error:
                session.release(message=f"its supervisor made a bad request: {error}")
            finally:
                session.release()
                remote.catch_up()
                await self._until_stopped(remote, self._latest_deadline)
                del self._sessions[number]
                if not self._sessions:
                    self._has_no_sessions.set()

    async def until_all_have_stopped(self) -> None:
        """Once every session has ended, wait until the replica may say that it has left."""
        while self._sessions:
            with suppress(asyncio.CancelledError):
                await self._has_no_sessions.wait()

    async def write(self, send: Callable[[pb.Events], Awaitable[object]]) -> None:
        while await self._has_events.wait():
            batch, size = [], 0
            while self._unsent and size < BATCH_BYTES:
                batch.append(self._unsent.popleft())
                size += batch[-1].ByteSize()
            if not self._unsent:
                self._has_events.clear()
            await send(pb.Events(events=batch))
            self._has_room.set()

    async def read(self, batches: AsyncIterable[pb.Requests]) -> None:
        """Return when the program has closed its side."""
        async for batch in batches:
            for request in batch.requests:
                self._handle(request)
            while len(self._unsent) >= MAX_BACKLOG:
                self._has_room.clear()
                await self._has_room.wait()

    async def keep_renewing(self) -> None:
        """Raise `Hung` once an unanswered deadline has passed."""
        while True:
            await self._clock.sleep(LOOK_EVERY_S)
            self._renew()
            if self._asked_at is not None:
                patience = self._asked_at + (
                    SHORTEST_PATIENCE_S if self._replica else LONGEST_AHEAD_S
                )
                if self._clock.now() > max(self._deadline, patience):
                    raise Hung

    async def _until_stopped(self, remote: RemoteSession, deadline: float) -> None:
        """A cancellation must not shorten this wait, which is what keeps a second owner out."""
        while not remote.stopped.is_set() and (left_s := deadline - self._clock.now()) > 0:
            with suppress(asyncio.CancelledError):
                await self._clock.wait(remote.stopped, left_s)

    def _handle(self, request: pb.Request) -> None:
        match request.WhichOneof("kind"):
            case "alive":
                self._note_answer(request.alive.boot_time_ns / NS)
            case "load":
                self._load = request.load.load
                if self._replica is not None:
                    self._replica.report_load(self._load)
            case "drain":
                self.wants_to_drain.set()
            case None:
                raise InvalidInput(
                    "a request is empty, or of a kind that this sidecar does not know"
                )
            case _:
                if remote := self._sessions.get(request.session):
                    remote.handle(request)

    def _note_answer(self, at: float) -> None:
        if self._asked_at is None:
            raise InvalidInput("Alive answers no Deadline")
        if not self._asked_at - ROUNDING_S <= at <= self._clock.now() + ROUNDING_S:
            raise InvalidInput(
                f"the program's clock is {at - self._clock.now():+.3f} s from the sidecar's; both "
                "must read one CLOCK_BOOTTIME, in nanoseconds"
            )
        self._asked_at = None
        self.has_answered.set()

    def _renew(self) -> None:
        if self._replica is None or self._asked_at is not None:
            return
        due, now = max(deadline_of(self._replica), 0.0), self._clock.now()
        if due > now + LONGEST_AHEAD_S:
            due = max(self._deadline, (now + LONGEST_AHEAD_S) // 1)
        if due != self._deadline:
            for remote in self._sessions.values():
                remote.catch_up()
            self._send_deadline(due)

    def _send_deadline(self, due: float) -> None:
        self._deadline, self._latest_deadline = due, max(self._latest_deadline, due)
        self._asked_at = self._clock.now()
        self._emit(pb.Event(deadline=pb.Deadline(boot_time_ns=int(due * NS))))

    def _emit(self, event: pb.Event) -> None:
        self._unsent.append(event)
        self._has_events.set()
