"""Connect into a sandbox through its owner, and go on through the next one if that owner goes.

Nothing is sent before the sandbox has accepted the connection. A later owner is told the byte at
which each direction stopped, so none is lost and none is sent twice.
"""

import asyncio
import secrets
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from typing import NamedTuple

import msgspec

from coordinator import CoordinatorError, Reason, Refused, SigningKey, Unavailable
from coordinator.proxy.policy.hosts import Destination
from coordinator.proxy.wire import messages as m
from coordinator.proxy.wire.identity import identity_of
from coordinator.proxy.wire.streams import MessageStream, Stream
from coordinator.proxy.wire.tls import TlsStream

HOLD_S = 60.0
ANSWER_S = 25.0
FIRST_POLL_S, LONGEST_POLL_S = 0.005, 0.1
MAX_DETAIL_CHARS = 512
MAX_SILENT_OWNERS = 16
"""Through how many it may go without receiving anything."""
UNPACED_BYTES = 2 * 1024 * 1024
"""A server may answer before it has read a request, so this much is written without waiting."""
KEPT_BYTES = 16 * 1024 * 1024
"""How much of what was last written can be sent again."""


class Owner(NamedTuple):
    id: str
    address: str | None
    epoch: int


FindOwner = Callable[[], Awaitable[Owner | str]]
"""Returns the active owner, or why there is none yet. It wakes a sandbox that is suspended, and
raises `Refused` for one that will not run again."""


class InboundConnection(Stream):
    """Once it is open, its failures are `OSError`s. Only `receive` finds the next owner."""

    _stream: TlsStream

    def __init__(self, key: SigningKey, wanted: m.Connect, find_owner: FindOwner) -> None:
        self._key, self._find_owner = key, find_owner
        self._wanted = msgspec.structs.replace(wanted, name=secrets.token_hex(16))
        self._tail, self._unread, self._has_ended = bytearray(), b"", False
        self._written = self._received = self._silent_owners = 0
        self._was_opened, self._is_up = False, asyncio.Event()

    async def open(self) -> None:
        """Wait for an active owner. Raise `Refused` or `Unavailable` if there is no way in."""
        wait_s, may_be_starting, why = FIRST_POLL_S, False, "its owner did not answer"
        with suppress(TimeoutError):
            async with asyncio.timeout(HOLD_S):
                while True:
                    if isinstance(owner := await self._find_owner(), str):
                        may_be_starting, why = not self._was_opened, owner
                    elif declined := await self._dial(owner):
                        why = repr(declined.detail[:MAX_DETAIL_CHARS])[1:-1]
                        self._raise_if_final(declined.code, why, may_be_starting)
                    else:
                        return
                    await asyncio.sleep(wait_s)
                    wait_s = min(2 * wait_s, LONGEST_POLL_S)
        raise Unavailable("sandbox", f"nothing was sent, because after {HOLD_S:g} s {why}")

    async def receive(self) -> bytes:
        while True:
            with suppress(OSError):
                data, self._unread = self._unread or await self._stream.receive(), b""
                if data or self._stream.got_close_notify:
                    self._received, self._silent_owners = self._received + len(data), 0
                    return data
            self._is_up.clear()
            self.close()
            if self._silent_owners >= MAX_SILENT_OWNERS:
                raise ConnectionError("it has lost too many owners")
            try:
                await self.open()
            except CoordinatorError as error:
                raise ConnectionError(str(error)) from error

    def write(self, data: bytes) -> None:
        self._written += len(data)
        self._tail += data
        del self._tail[:-KEPT_BYTES]
        with suppress(OSError):
            self._stream.write(data)

    async def drain(self) -> None:
        if self._written > UNPACED_BYTES:
            with suppress(OSError):
                await self._stream.drain()
            await asyncio.sleep(0)  # so that `receive` can notice a failure
            await self._is_up.wait()

    def write_eof(self) -> None:
        self._has_ended = True
        self._stream.write_eof()

    def close(self) -> None:
        self._stream.close()

    @property
    def is_quiet(self) -> bool:
        return self._stream.is_quiet and not self._unread

    @property
    def is_blocked(self) -> bool:
        return self._written > UNPACED_BYTES and self._stream.is_blocked

    async def _dial(self, owner: Owner) -> m.Declined | None:
        if owner.address is None:
            raise Refused("no_route", "its owner has no address; start supervisors with --listen")
        received = self._received if self._was_opened else None
        wanted = msgspec.structs.replace(self._wanted, epoch=owner.epoch, received=received)
        with suppress(OSError, ValueError), ExitStack() as on_failure:
            address, identity = Destination.parse(owner.address), identity_of(self._key)
            stream = on_failure.enter_context(await identity.dial(address, owner.id))
            await (messages := MessageStream(stream)).send(wanted)
            async with asyncio.timeout(ANSWER_S):
                answer = await messages.receive()
            if isinstance(answer, m.Declined):
                return answer
            missed = self._written - m.expect(m.Connected, answer).delivered
            if not 0 <= missed <= len(self._tail):
                raise Refused("no_answer", "too much was lost with its last owner")
            stream.write(bytes(self._tail[len(self._tail) - missed :]))
            if self._has_ended:
                stream.write_eof()
            self._stream, self._unread, self._was_opened = stream, messages.unread, True
            self._silent_owners += 1
            self._is_up.set()
            on_failure.pop_all()
            return None
        return m.Declined(code="no_owner", detail=f"its owner does not answer at {owner.address}")

    def _raise_if_final(self, code: str, why: str, may_be_starting: bool) -> None:
        """The server of a sandbox that has only just woken may not be listening yet."""
        if code == "policy_denied":
            is_port = self._wanted.service == "port"
            raise Refused("port_not_exposed" if is_port else Reason.OUT_OF_SCOPE, why)
        if code == "limit_reached":
            raise Refused(Reason.RATE_LIMITED, why)
        if code == "upstream_failed" and not may_be_starting:
            raise Refused("no_route", why)
