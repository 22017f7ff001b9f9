"""Connect to a port in a sandbox through its owner, and wake the sandbox if it is suspended.

No byte of a request is sent before the port has accepted the connection, so every step here can be
repeated.
"""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress

from coordinator.engine.rules.rows import Sandbox
from coordinator.engine.rules.state import State
from coordinator.errors import Refused, Unavailable
from coordinator.protocol.codec import printable
from coordinator.protocol.enums import Phase, Reason
from coordinator.protocol.keys import PublicKey, SigningKey
from coordinator.protocol.values import MAX_MESSAGE_CHARS, SandboxKey
from coordinator.proxy.policy.hosts import Destination
from coordinator.proxy.wire import messages as m
from coordinator.proxy.wire.identity import identity_of
from coordinator.proxy.wire.streams import MessageStream, Stream
from coordinator.replay.follower import Follower

HOLD_S = 60.0
FIRST_POLL_S, LONGEST_POLL_S = 0.005, 0.1

Connected = tuple[Stream, bytes]
"""A connection to the port, and what has been received on it."""


class OwnerConnections:
    def __init__(self, key: SigningKey) -> None:
        self._key = key
        self.in_flight = Counter[str]()
        """The open requests of each authority."""
        self._waking: dict[tuple[str, SandboxKey], asyncio.Future[object]] = {}

    async def connect(
        self, follower: Follower, key: SandboxKey, port: int, wake: Callable[[], Awaitable[object]]
    ) -> Connected:
        """Wait for an active owner. Raise `Refused` or `Unavailable` if there is no way in."""
        wait_s, has_waited, why = FIRST_POLL_S, False, "its owner did not answer"
        with suppress(TimeoutError):
            async with asyncio.timeout(HOLD_S):
                while True:
                    state = (await follower.current(HOLD_S)).state
                    row = _able_to_run(state, key)
                    if row.goal is Phase.SUSPENDED:
                        await self._wake_once((state.cell, key), wake)
                    if row.phase is not Phase.ACTIVE:
                        has_waited, why = True, f"it is {row.phase} ({row.reason})"
                    elif isinstance(answer := await self._dial(state, row, port), m.Declined):
                        why = printable(answer.detail[:MAX_MESSAGE_CHARS])
                        _raise_if_final(answer.code, why, has_waited)
                    else:
                        return answer
                    await asyncio.sleep(wait_s)
                    wait_s = min(2 * wait_s, LONGEST_POLL_S)
        raise Unavailable("sandbox", f"nothing was sent, because after {HOLD_S:g} s {why}")

    async def _wake_once(
        self, subject: tuple[str, SandboxKey], wake: Callable[[], Awaitable[object]]
    ) -> None:
        def forget(done: asyncio.Future[object]) -> None:
            del self._waking[subject]
            if not done.cancelled():
                done.exception()  # its callers may all have left

        if subject not in self._waking:
            self._waking[subject] = asyncio.ensure_future(wake())
            self._waking[subject].add_done_callback(forget)
        with suppress(Unavailable):  # the log shows whether it applied
            await asyncio.shield(self._waking[subject])

    async def _dial(self, state: State, row: Sandbox, port: int) -> Connected | m.Declined:
        owner = state.replicas[row.owned.replica]
        if owner.address is None:
            raise Refused("no_route", "its owner has no address; start supervisors with --listen")
        wanted = m.Connect(
            workspace=row.key.workspace, sandbox=row.key.id, epoch=row.epoch, port=port
        )
        with suppress(OSError, ValueError), ExitStack() as on_failure:
            dialling = identity_of(self._key).dial(
                Destination.parse(owner.address), PublicKey(owner.key)
            )
            messages = MessageStream(stream := on_failure.enter_context(await dialling))
            await messages.send(wanted)
            if isinstance(answer := await messages.receive(), m.Declined):
                return answer
            m.expect(m.Connected, answer)
            on_failure.pop_all()
            return stream, messages.unread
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


def _raise_if_final(code: str, why: str, has_waited: bool) -> None:
    """The server of a sandbox that has only just woken may not be listening yet."""
    if code == "policy_denied":
        raise Refused("port_not_exposed", why)
    if code == "limit_reached":
        raise Refused(Reason.RATE_LIMITED, why)
    if code == "upstream_failed" and not has_waited:
        raise Refused("no_route", why)
