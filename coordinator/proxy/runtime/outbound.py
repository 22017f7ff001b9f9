"""Pass each of the agent's connections to the active owner, and hold it while there is none.

A connection goes to a second owner only if the first cannot have sent anything for it.
"""

import asyncio
import time
from contextlib import suppress

from coordinator.proxy.errors import ProxyError
from coordinator.proxy.runtime.owner import ReplicaChannel
from coordinator.proxy.runtime.splice import LINGER_S, Splice, discard
from coordinator.proxy.wire.messages import ProxyMessage, Refusals
from coordinator.proxy.wire.streams import BufferedStream, as_line

MAX_HELD = 256
MAX_COUNTED = 2**31 - 1

_NO_OWNER = ProxyError("no_owner", "no supervisor owns this sandbox at the moment").response()


class AgentConnections:
    def __init__(self, hold_s: float) -> None:
        self._hold_s = hold_s
        self._owner: ReplicaChannel | None = None
        self._expects_an_owner, self._changed = True, asyncio.Event()
        self._held: set[BufferedStream] = set()
        self._refusals: Refusals | None = None

    def use(self, owner: ReplicaChannel | None, expects_another: bool = True) -> None:
        self._owner, self._expects_an_owner = owner, expects_another
        self._changed.set()
        self._changed.clear()

    def take_refusals(self) -> Refusals | None:
        refusals, self._refusals = self._refusals, None
        return refusals

    async def serve(self, agent: BufferedStream, about: ProxyMessage | None = None) -> None:
        """`about` goes to each owner ahead of the agent's bytes."""
        unsent: bytes | None = b""
        owner = self._owner or await self._hold(agent)
        while owner is not None:
            stream = owner.channel.open()
            if about is not None and not stream.is_closed:
                stream.write(as_line(about))
            if (unsent := await Splice(agent, owner).run(stream, unsent or b"")) is None:
                return
            owner = await self._hold(agent)
        self._count_refusal()
        await agent.send(_NO_OWNER)
        agent.write_eof()
        async with asyncio.timeout(LINGER_S):
            await discard(agent)

    async def _hold(self, agent: BufferedStream) -> ReplicaChannel | None:
        """An agent that has closed its end may have given up, and sent its request again."""
        if self._owner is None and sum(not each.inbox.ended for each in self._held) < MAX_HELD:
            self._held.add(agent)
            try:
                with suppress(TimeoutError):
                    async with asyncio.timeout(self._hold_s):
                        while self._owner is None and self._expects_an_owner:
                            await self._changed.wait()
            finally:
                self._held.remove(agent)
        return None if agent.inbox.ended else self._owner

    def _count_refusal(self) -> None:
        now_ms, before = int(time.time() * 1000), self._refusals
        count, first_ms = (before.count, before.first_ms) if before else (0, now_ms)
        self._refusals = Refusals(
            count=min(count + 1, MAX_COUNTED), first_ms=first_ms, last_ms=now_ms
        )
