"""Find a sandbox's owner in the log, and wake the sandbox once however many callers wait."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress

from coordinator.engine.rules.rows import Sandbox
from coordinator.engine.rules.state import State
from coordinator.errors import Refused, Unavailable
from coordinator.protocol.enums import Phase, Reason
from coordinator.protocol.keys import SigningKey
from coordinator.protocol.values import SandboxKey
from coordinator.proxy.inbound_client import HOLD_S, Owner
from coordinator.replay.follower import Follower

Wake = Callable[[], Awaitable[object]]


class OwnerConnections:
    def __init__(self, key: SigningKey) -> None:
        self.key = key
        self.in_flight = Counter[str]()
        """The open requests of each authority."""
        self._waking: dict[tuple[str, SandboxKey], asyncio.Future[object]] = {}

    async def _wake_once(self, subject: tuple[str, SandboxKey], wake: Wake) -> None:
        def forget(done: asyncio.Future[object]) -> None:
            del self._waking[subject]
            if not done.cancelled():
                done.exception()  # its callers may all have left

        if subject not in self._waking:
            self._waking[subject] = asyncio.ensure_future(wake())
            self._waking[subject].add_done_callback(forget)
        with suppress(Unavailable):  # the log shows whether it applied
            await asyncio.shield(self._waking[subject])

    async def find_owner(self, follower: Follower, key: SandboxKey, wake: Wake) -> Owner | str:
        state = (await follower.current(HOLD_S)).state
        row = _able_to_run(state, key)
        if row.goal is Phase.SUSPENDED:
            await self._wake_once((state.cell, key), wake)
        if row.phase is not Phase.ACTIVE:
            return f"it is {row.phase} ({row.reason})"
        return Owner(row.owned.replica, state.replicas[row.owned.replica].address, row.epoch)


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
