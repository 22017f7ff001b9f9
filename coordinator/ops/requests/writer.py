"""Send a supervisor's decision records to Kafka.

Adding a record only queues it, and the writer has connections of its own, so a slow broker delays
no heartbeat. No record is dropped. When too many are waiting, new requests wait too.
"""

import asyncio
import logging
import time
from collections import Counter, deque
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from coordinator.errors import Unavailable
from coordinator.protocol import request_records
from coordinator.protocol.frames import Purpose, signed_bytes
from coordinator.protocol.request_records import RequestBatch
from coordinator.sdk.replica.session import Session
from coordinator.tasks import background
from coordinator.transport.connection import Connection
from coordinator.transport.ports import Message, Topic, Writer

MAX_WORKSPACE_BYTES = 16 * 1024 * 1024
MAX_QUEUED_BYTES = 64 * 1024 * 1024
SHORTEST_REST_S, LONGEST_REST_S = 0.1, 1.0
REST_FACTOR = 20
"""With many busy sessions it signs less often, so that signing takes about 5% of a core."""
BYTES_PER_SEND = 1024 * 1024
RETRY_S = 0.5
FLUSH_S = 3.0

log = logging.getLogger("coordinator.proxy")


@dataclass(eq=False, slots=True)
class _Run:
    session: Session
    number: int
    batches: int = 0
    has_ended: bool = False
    lines: list[bytes] = field(default_factory=list)


class _Signed(NamedTuple):
    message: Message
    workspace: str
    records: int


class RequestWriter:
    def __init__(self, connection: Connection) -> None:
        self._cell, self._bus = connection.cell, connection.bus
        self._runs, self._numbers = dict[Session, _Run](), count()
        self._unsigned: dict[_Run, None] = {}
        self._unsent: deque[_Signed] = deque()
        self._queued, self._queued_in_all, self._partitions = Counter[str](), 0, 1
        self._has_unsigned, self._has_unsent = asyncio.Event(), asyncio.Event()
        self._has_shrunk = asyncio.Event()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Raise `Unavailable` at once if the topic is missing, or this user may not write it."""
        self._partitions = await self._bus.partitions(Topic.REQUESTS)
        async with self._bus.writer() as writer:
            try:
                async with background(self._keep_signing(), self._keep_sending(writer)):
                    yield
            finally:
                await self._flush(writer)

    @contextmanager
    def recording(self, session: Session) -> Iterator[None]:
        """Mark where a session's records begin and end, so that a reader notices any loss."""
        run = self._runs[session] = _Run(session, next(self._numbers))
        self._note(run)
        try:
            yield
        finally:
            del self._runs[session]
            run.has_ended = True
            self._note(run)

    def add(self, session: Session, line: bytes) -> None:
        run = self._runs.get(session) or _Run(session, next(self._numbers), has_ended=True)
        run.lines.append(line)
        self._count(session.workspace, len(line))
        self._note(run)

    async def wait_for_room(self, workspace: str) -> None:
        while (
            self._queued[workspace] >= MAX_WORKSPACE_BYTES
            or self._queued_in_all >= MAX_QUEUED_BYTES
        ):
            self._has_shrunk.clear()
            await self._has_shrunk.wait()

    def _note(self, run: _Run) -> None:
        self._unsigned[run] = None
        self._has_unsigned.set()

    def _count(self, workspace: str, size: int) -> None:
        self._queued[workspace] += size
        self._queued_in_all += size
        if size < 0:
            self._has_shrunk.set()

    async def _keep_signing(self) -> None:
        spent_s = 0.0
        while await self._has_unsigned.wait():
            await asyncio.sleep(min(max(REST_FACTOR * spent_s, SHORTEST_REST_S), LONGEST_REST_S))
            self._has_unsigned.clear()
            spent_s = 0.0
            for run in list(self._unsigned):
                has_more = True
                while has_more:
                    began = time.perf_counter()
                    has_more = self._sign(run)
                    spent_s += time.perf_counter() - began
                    await asyncio.sleep(0)
            self._has_unsent.set()

    def _sign(self, run: _Run) -> bool:
        """Turn a run's oldest records into a batch, and return whether it has more."""
        session, size, taken = run.session, 0, 0
        for line in run.lines[: request_records.MAX_RECORDS]:
            if taken and size + len(line) > request_records.MAX_BYTES:
                break
            size, taken = size + len(line), taken + 1
        batch = RequestBatch(
            grant=session.grant or "",
            run=run.number,
            number=run.batches,
            last=run.has_ended and taken == len(run.lines),
            records=request_records.compressed(run.lines[:taken]),
        )
        value = signed_bytes(
            session.key, Purpose.REQUESTS, self._cell, batch, request_records.LEVEL
        )
        key = request_records.message_key(self._cell, session.workspace, session.sandbox)
        message = Message(
            Topic.REQUESTS, request_records.partition_of(key, self._partitions), value, key
        )
        self._unsent.append(_Signed(message, session.workspace, taken))
        self._count(session.workspace, len(value) - size)
        run.batches += 1
        del run.lines[:taken]
        if not run.lines:
            del self._unsigned[run]
        return bool(run.lines)

    async def _keep_sending(self, writer: Writer) -> None:
        while await self._has_unsent.wait():
            self._has_unsent.clear()
            await self._send_all(writer)

    async def _send_all(self, writer: Writer) -> None:
        is_failing = False
        while self._unsent:
            messages, size = [], 0
            for each in self._unsent:
                messages.append(each.message)
                if (size := size + len(each.message.value)) >= BYTES_PER_SEND:
                    break
            try:
                await writer.send(messages)
            except Unavailable as error:
                if not is_failing:
                    log.warning("decision records are waiting to be sent: %s", error)
                is_failing = True
                await asyncio.sleep(RETRY_S)
                continue
            for message in messages:
                self._count(self._unsent.popleft().workspace, -len(message.value))
        if is_failing:
            log.info("the decision records that were waiting have been sent")

    async def _flush(self, writer: Writer) -> None:
        for run in list(self._unsigned):
            while self._sign(run):
                pass
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(FLUSH_S):
                    await self._send_all(writer)
        finally:
            if lost := sum(each.records for each in self._unsent):
                log.error(
                    "%d decision records did not reach Kafka; the decision log has them", lost
                )
