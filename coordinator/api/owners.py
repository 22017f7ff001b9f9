"""Reach a port in a sandbox through its owner, and wake the sandbox if it is suspended.

No byte of a request is sent before the port has accepted the connection. If the owner goes after
that, the same connection goes on through the next one, so no byte is sent to the port twice.
"""

import asyncio
import secrets
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress

from coordinator.engine.rules.rows import Sandbox
from coordinator.engine.rules.state import State
from coordinator.errors import CoordinatorError, Refused, Unavailable
from coordinator.protocol.codec import printable
from coordinator.protocol.enums import Phase, Reason
from coordinator.protocol.keys import PublicKey, SigningKey
from coordinator.protocol.values import MAX_MESSAGE_CHARS, SandboxKey
from coordinator.proxy.policy.hosts import Destination
from coordinator.proxy.wire import messages as m
from coordinator.proxy.wire.identity import identity_of
from coordinator.proxy.wire.streams import MessageStream, Stream
from coordinator.proxy.wire.tls import TlsStream
from coordinator.replay.follower import Follower

HOLD_S = 60.0
ANSWER_S = 25.0
FIRST_POLL_S, LONGEST_POLL_S = 0.005, 0.1

MAX_OWNERS = 16
"""Through how many one request may go."""

Wake = Callable[[], Awaitable[object]]


class OwnerConnections:
    def __init__(self, key: SigningKey) -> None:
        self.key = key
        self.in_flight = Counter[str]()
        """The open requests of each authority."""
        self._waking: dict[tuple[str, SandboxKey], asyncio.Future[object]] = {}

    async def wake_once(self, subject: tuple[str, SandboxKey], wake: Wake) -> None:
        def forget(done: asyncio.Future[object]) -> None:
            del self._waking[subject]
            if not done.cancelled():
                done.exception()  # its callers may all have left

        if subject not in self._waking:
            self._waking[subject] = asyncio.ensure_future(wake())
            self._waking[subject].add_done_callback(forget)
        with suppress(Unavailable):  # the log shows whether it applied
            await asyncio.shield(self._waking[subject])


class PortConnection(Stream):
    """It keeps all that is written, which is one request. Its failures are `OSError`s."""

    _stream: TlsStream

    def __init__(
        self, owners: OwnerConnections, follower: Follower, key: SandboxKey, port: int, wake: Wake
    ) -> None:
        self._owners, self._follower, self._wake = owners, follower, wake
        self._key, self._port, self._name = key, port, secrets.token_hex(16)
        self._written = self._unread = b""
        self._received, self._connections = 0, 0

    async def open(self) -> None:
        """Wait for an active owner. Raise `Refused` or `Unavailable` if there is no way in."""
        wait_s, may_be_starting, why = FIRST_POLL_S, False, "its owner did not answer"
        with suppress(TimeoutError):
            async with asyncio.timeout(HOLD_S):
                while True:
                    state = (await self._follower.current(HOLD_S)).state
                    row = _able_to_run(state, self._key)
                    if row.goal is Phase.SUSPENDED:
                        await self._owners.wake_once((state.cell, self._key), self._wake)
                    if row.phase is not Phase.ACTIVE:
                        may_be_starting = not self._connections
                        why = f"it is {row.phase} ({row.reason})"
                    elif declined := await self._dial(state, row):
                        why = printable(declined.detail[:MAX_MESSAGE_CHARS])
                        _raise_if_final(declined.code, why, may_be_starting)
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
                    self._received += len(data)
                    return data
            self.close()
            if self._connections >= MAX_OWNERS:
                raise ConnectionError("it has lost too many owners")
            try:
                await self.open()
            except CoordinatorError as error:
                raise ConnectionError(str(error)) from None

    def write(self, data: bytes) -> None:
        self._written += data
        with suppress(OSError):  # `receive` finds the next owner
            self._stream.write(data)

    async def drain(self) -> None:
        """Return at once, since a server may answer before it has read all of a request."""

    def write_eof(self) -> None:
        self._stream.write_eof()

    def close(self) -> None:
        self._stream.close()

    @property
    def is_quiet(self) -> bool:
        return self._stream.is_quiet and not self._unread

    @property
    def is_blocked(self) -> bool:
        return False

    async def _dial(self, state: State, row: Sandbox) -> m.Declined | None:
        owner, (workspace, sandbox) = state.replicas[row.owned.replica], self._key
        if owner.address is None:
            raise Refused("no_route", "its owner has no address; start supervisors with --listen")
        wanted = m.Connect(
            workspace=workspace,
            sandbox=sandbox,
            epoch=row.epoch,
            port=self._port,
            name=self._name,
            received=self._received if self._connections else None,
        )
        with suppress(OSError, ValueError), ExitStack() as on_failure:
            address, identity = Destination.parse(owner.address), identity_of(self._owners.key)
            stream = on_failure.enter_context(await identity.dial(address, PublicKey(owner.key)))
            await (messages := MessageStream(stream)).send(wanted)
            async with asyncio.timeout(ANSWER_S):
                answer = await messages.receive()
            if isinstance(answer, m.Declined):
                return answer
            stream.write(self._written[m.expect(m.Connected, answer).delivered :])
            self._stream, self._unread = stream, messages.unread
            self._connections += 1
            on_failure.pop_all()
            return None
        return m.Declined(code="no_owner", detail=f"its owner does not answer at {owner.address}")


def _able_to_run(state: State, key: SandboxKey) -> Sandbox:
    row = state.find(key)
    if row is not None and row.goal is Phase.DELETED:
        raise Refused(Reason.SANDBOX_DELETED, "it has been deleted")
    if row is None or row.admission is None:
        raise Refused(Reason.UNKNOWN_SANDBOX, "no sandbox with this id has been admitted")
    if row.goal is Phase.STOPPED:
        raise Refused(Reason.GENERATION_RETIRED, f"it has stopped ({row.reason})")
    if row.message and row.rejected:
        raise Refused(Reason.POLICY_REJECTED, row.message.text)
    return row


def _raise_if_final(code: str, why: str, may_be_starting: bool) -> None:
    """The server of a sandbox that has only just woken may not be listening yet."""
    if code == "policy_denied":
        raise Refused("port_not_exposed", why)
    if code == "limit_reached":
        raise Refused(Reason.RATE_LIMITED, why)
    if code == "upstream_failed" and not may_be_starting:
        raise Refused("no_route", why)
