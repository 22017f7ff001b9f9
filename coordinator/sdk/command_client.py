"""Send commands and match their signed replies, with retries that cannot apply twice."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from itertools import chain

from opentelemetry.trace import SpanKind

from coordinator.errors import InvalidInput, OutcomeUnknown, Refused, TooOld, Unavailable
from coordinator.protocol.codec import checked, encode
from coordinator.protocol.commands import (
    Attributed,
    Command,
    Describe,
    DescribeUpgrade,
    RaiseLevel,
    Request,
    Requests,
    SandboxCommand,
    lane_of,
)
from coordinator.protocol.encryption import Cipher
from coordinator.protocol.enums import Lane, Reason
from coordinator.protocol.frames import Purpose, signed_bytes
from coordinator.protocol.keys import SigningKey
from coordinator.protocol.levels import Software
from coordinator.protocol.pushes import LONGEST_WAIT_S, PATIENCE_S, PUSHED_COMMANDS
from coordinator.protocol.replies import Replies, Reply
from coordinator.protocol.values import MAX_ENVELOPE_MESSAGES
from coordinator.sdk.push_sender import PushSender
from coordinator.tasks import background
from coordinator.telemetry.instrumentation import traceparent, tracer, tracing
from coordinator.transport.connection import Connection
from coordinator.transport.inbox import RETRY_S, Inbox
from coordinator.transport.linger import AdaptiveLinger
from coordinator.transport.ports import Channel, Message, Topic

COMMAND_LIFE_S = 60.0
"""How long a command lives past its timeout. The sender's clock may be this far behind."""
KEEP_NAMED_MS = 15 * 60 * 1000
"""How much longer an outcome is kept when the caller chose the command id."""
MAX_TIMEOUT_S = 300.0
FIRST_RESEND_S = 1.0
LAST_RESEND_S = 4.0
ENVELOPE_BYTES = 128 * 1024
REQUEST_OVERHEAD_BYTES = 192
MAX_CALLS = 8192
"""The most calls in progress on each lane. Further callers wait, within their timeout."""
CALLS_PER_PUSH = 32
"""The leader decides an envelope without a pause, so large ones would hold up its answers."""
DIAGNOSIS_S = 0.25

_AT_ONCE = nullcontext()
_SOFTWARE = Software().encode()


@dataclass(eq=False, slots=True)
class _Call:
    request: Request
    woken: asyncio.Event = field(default_factory=asyncio.Event)
    reply: Reply | None = None
    attempts: int = 0
    delivered: bool = False

    def is_answered_by(self, reply: Reply) -> bool:
        """Say whether the reply is to this call. A refusal of an earlier call with its id is
        not."""
        same_copy = reply.refusal is None or reply.expires_ms == self.request.expires_ms
        return same_copy and reply.on_behalf_of == self.request.on_behalf_of


def _lacks_its_status(reply: Reply, command: Command) -> bool:
    if isinstance(command, SandboxCommand):
        return reply.sandbox is None
    if isinstance(command, DescribeUpgrade | RaiseLevel):
        return reply.upgrade is None
    return isinstance(command, Describe) and reply.cell is None


class _SendQueue:
    def __init__(self) -> None:
        self.calls: dict[_Call, None] = {}
        self.ready = asyncio.Event()
        self.places = asyncio.Semaphore(MAX_CALLS)

    def next_envelope(self, most: int = MAX_ENVELOPE_MESSAGES) -> list[_Call]:
        """Return the calls that were queued while the last envelope was being sent."""
        calls: list[_Call] = []
        size = 0
        for call in self.calls:
            size += len(call.request.command) + len(call.request.id.encode())
            size += REQUEST_OVERHEAD_BYTES
            if calls and (size > ENVELOPE_BYTES or len(calls) == most):
                break
            calls.append(call)
        return calls


class CommandClient:
    def __init__(
        self, connection: Connection, key: SigningKey, timeout: float, by: Attributed | None = None
    ) -> None:
        """`by` is the actor and reason of each command that gives none of its own."""
        if not 0 < timeout <= MAX_TIMEOUT_S:
            raise InvalidInput(f"timeout: must be above 0 and at most {MAX_TIMEOUT_S:g} seconds")
        self._connection, self._key, self._timeout = connection, key, timeout
        self._by = by.model_dump(exclude_none=True) if by else {}
        self._trust, self._cipher = connection.trust(), Cipher(key)
        self._client = connection.entropy(16)
        self._inbox = Inbox(connection, Topic.REPLIES)
        self._queues = {Lane.COMMANDS: _SendQueue(), Lane.REVOCATIONS: _SendQueue()}
        self._pusher, self._to_push = PushSender(connection), _SendQueue()
        self._pushed_answers = 0
        self._waiting: dict[bytes, list[_Call]] = {}
        self._needed, self._listening = asyncio.Event(), asyncio.Event()
        self._last_error: Unavailable | None = None
        self._unverified: InvalidInput | None = None
        self._too_old: str | None = None

    @asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        async with background(self._listen(), self._push_all(), *map(self._send_all, self._queues)):
            yield

    async def call(
        self, command: Command, command_id: str | None = None, on_behalf_of: str | None = None
    ) -> Reply:
        """Send a command and return its reply.

        Raise `Refused`, `OutcomeUnknown`, or `Unavailable` if it was never sent.
        """
        if self._by and isinstance(command, Attributed):
            unset = {name: said for name, said in self._by.items() if not getattr(command, name)}
            command = command.model_copy(update=unset)
        if not tracing():
            return await self._call(command, command_id, on_behalf_of, None)
        with tracer.start_as_current_span(command.kind, kind=SpanKind.PRODUCER) as span:
            return await self._call(command, command_id, on_behalf_of, traceparent(span))

    async def _call(
        self, command: Command, command_id: str | None, on_behalf_of: str | None, trace: str | None
    ) -> Reply:
        connection, lane = self._connection, lane_of(command)
        life_ms = int((self._timeout + COMMAND_LIFE_S) * 1000)
        request = checked(
            Request,
            id=connection.entropy(16).hex() if command_id is None else command_id,
            command=encode(command),
            expires_ms=connection.clock.wall_ms() + life_ms if lane is Lane.COMMANDS else None,
            keep_ms=None if command_id is None else KEEP_NAMED_MS,
            on_behalf_of=on_behalf_of,
            trace=trace,
        )
        call, queue = _Call(request), self._queues[lane]
        give_up = connection.clock.now() + self._timeout
        with suppress(TimeoutError):
            async with (
                connection.clock.timeout(self._timeout) if queue.places.locked() else _AT_ONCE
            ):
                await queue.places.acquire()
            try:
                await self._repeat(call, queue, give_up, isinstance(command, PUSHED_COMMANDS))
            finally:
                queue.places.release()
        if call.reply is None and self._too_old:
            unknown = "; the command may have been applied" if call.attempts else ""
            raise TooOld(self._too_old + unknown)
        if call.reply is None:
            raise await self._diagnose(call)
        if (refusal := call.reply.refusal) is None:
            if _lacks_its_status(call.reply, command):
                raise OutcomeUnknown("worker", "the cell's reply has no status", request.id)
            return call.reply
        # The cell does not remember these two refusals, so another attempt may have applied.
        if refusal.reason in (Reason.EXPIRED, Reason.RATE_LIMITED) and call.attempts > 1:
            raise OutcomeUnknown("worker", refusal.detail, request.id)
        raise Refused(refusal.reason, refusal.detail, refusal.path or ())

    async def _repeat(self, call: _Call, queue: _SendQueue, give_up: float, may_push: bool) -> None:
        clock, digest, wait_s = self._connection.clock, call.request.digest(), FIRST_RESEND_S
        self._waiting.setdefault(digest, []).append(call)
        self._needed.set()
        try:
            if may_push and self._pusher.ticket is not None:
                await self._push(call, min(LONGEST_WAIT_S, (give_up - clock.now()) / 2))
            while not (call.reply or self._too_old) and (left_s := give_up - clock.now()) > 0:
                queue.calls[call] = None
                queue.ready.set()
                call.woken.clear()
                await clock.sleep_until_set(call.woken, min(wait_s, left_s))
                if left_s <= wait_s:
                    break
                wait_s = min(2 * wait_s, LAST_RESEND_S)
        finally:
            queue.calls.pop(call, None)
            self._waiting[digest].remove(call)
            if not self._waiting[digest]:
                del self._waiting[digest]

    async def _push(self, call: _Call, longest_s: float) -> None:
        """Push a call, and wait for its reply for as long as other pushes are being answered."""
        self._to_push.ready.set()
        if not self._pusher.is_usable:
            return
        self._to_push.calls[call], answers = None, -1
        try:
            while not call.reply and longest_s > 0 and answers != self._pushed_answers:
                answers = self._pushed_answers
                call.woken.clear()
                await self._connection.clock.sleep_until_set(call.woken, min(PATIENCE_S, longest_s))
                longest_s -= PATIENCE_S
        finally:
            self._to_push.calls.pop(call, None)
        if call.reply is None:
            self._pusher.missed()

    async def _push_all(self) -> None:
        queue, link = self._to_push, self._pusher.link
        await queue.ready.wait()  # a client that sends one command never subscribes
        async with background(link.run(lambda: Channel(client=self._client), self._on_push)):
            while True:
                while calls := queue.next_envelope(CALLS_PER_PUSH):
                    self._pusher.send(self._key, self._envelope(calls))
                    for call in calls:
                        del queue.calls[call]
                queue.ready.clear()
                await queue.ready.wait()

    def _on_push(self, data: bytes) -> None:
        self._pushed_answers += 1
        if self._waiting and self._receive(data) is not None:
            self._pusher.link.drop()

    def _envelope(self, calls: list[_Call]) -> Requests:
        for call in calls:
            call.attempts += 1
        requests = tuple([call.request for call in calls])
        partition = self._inbox.partition
        return Requests(client=self._client, reply_partition=partition, requests=requests)

    async def _diagnose(self, call: _Call) -> Unavailable:
        waited = f"within {self._timeout:g} s"
        if self._last_error is not None or not call.delivered:
            message = str(self._last_error or f"Kafka did not take the command {waited}")
            if not call.attempts:
                return Unavailable("kafka", f"{message}; the command was not sent")
            return OutcomeUnknown("kafka", message, call.request.id)
        cell = self._connection.cell
        message = f"Kafka took the command, but no worker of cell {cell} replied {waited}"
        if self._unverified is not None:
            message += f" with a reply that root_key verifies ({self._unverified})"
        with suppress(Unavailable, TimeoutError):
            async with self._connection.clock.timeout(DIAGNOSIS_S):
                message = (await self._connection.projection.checkpoint()).halted or message
        return OutcomeUnknown("worker", message, call.request.id)

    async def _listen(self) -> None:
        await self._needed.wait()  # a client that only looks things up never dials Kafka
        while not self._listening.is_set():
            try:
                await self._inbox.open()
                self._listening.set()
            except Unavailable as error:
                self._last_error = error
                await self._connection.clock.sleep(RETRY_S)
        await self._inbox.follow(self._on_record)

    def _on_record(self, recipient: bytes | None, data: bytes) -> None:
        if recipient == self._client:
            self._unverified = self._receive(data) or self._unverified

    def _receive(self, data: bytes) -> InvalidInput | None:
        """Wake the calls that the replies are for, or return why they cannot be trusted."""
        try:
            body = self._trust.open(Replies, Purpose.REPLIES, data, self._cipher)
        except TooOld as error:
            self._too_old = str(error)
            for call in chain.from_iterable(self._waiting.values()):
                call.woken.set()
            return None
        except InvalidInput as error:
            return error
        if (body.to, body.client) == (self._key.public.id, self._client):
            self._pusher.ticket = body.ticket
            for reply in body.replies:
                for call in self._waiting.get(reply.digest, ()):
                    if call.is_answered_by(reply):
                        call.reply = call.reply or reply
                        call.woken.set()
        return None

    async def _send_all(self, lane: Lane) -> None:
        connection, queue = self._connection, self._queues[lane]
        linger = AdaptiveLinger(connection.clock)
        await self._listening.wait()
        async with connection.bus.writer() as writer:
            while True:
                if lane is Lane.COMMANDS and 0 < len(queue.calls) < MAX_ENVELOPE_MESSAGES:
                    await linger.wait()
                if not (calls := queue.next_envelope()):
                    queue.ready.clear()
                    await queue.ready.wait()
                    continue
                body = self._envelope(calls)
                data = signed_bytes(self._key, Purpose(lane), connection.cell, body)
                try:
                    with linger:
                        await writer.send(
                            [Message(Topic(lane), connection.partition, data, _SOFTWARE)]
                        )
                except Unavailable as error:
                    self._last_error = error
                    await connection.clock.sleep(RETRY_S)
                    continue
                self._last_error = None
                for call in calls:
                    call.delivered = True
                    queue.calls.pop(call, None)
