"""Everything that one sandbox's requests run in, under one revision of its terms.

A context is made from a session and the channel that was authenticated for it. No request can name
another. Policy, addresses, secrets and certificates hang from it, so nothing is looked up by a
name that a tenant could supply, and all of it is dropped with the revision. Only the record of the
secrets that were sent stays, so that responses are still masked.
"""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from anyio.abc import ByteStream

from coordinator import Fenced, Session, Terms
from coordinator.proxy.masking.masker import SentSecrets
from coordinator.proxy.policy.hosts import Destination, Ip
from coordinator.proxy.policy.rules import Allowed, Policy, Route
from coordinator.proxy.refusals import Refusal
from coordinator.proxy.supervisor.decisions import Attempt, DecisionLog, record
from coordinator.proxy.supervisor.dialer import Dialer
from coordinator.proxy.supervisor.settings import CHUNK_BYTES
from coordinator.proxy.supervisor.sharing import Share
from coordinator.proxy.supervisor.vault import Vault

ADDRESSES_KEPT_S = 30.0
NAMES_KEPT = 64


@dataclass(frozen=True)
class Context:
    session: Session
    terms: Terms
    policy: Policy | str
    """Or why there is none, in which case everything is denied."""
    share: Share
    vault: Vault
    sent_secrets: SentSecrets
    """The session's own, which its next context takes over."""
    dialer: Dialer
    log: DecisionLog
    lookups: asyncio.Semaphore
    """The workspace's share of the resolver's threads."""
    idle_s: float
    _names: dict[str, tuple[Sequence[Ip], float]] = field(default_factory=dict)

    def check(self) -> None:
        self.session.check()
        if self.session.terms is not self.terms:
            raise Fenced("the terms have been revised")

    async def route(self, destination: Destination) -> Route:
        if isinstance(self.policy, str):
            raise Refusal("policy_denied", self.policy)
        async with self.share.deciding():
            return self.policy.route(destination)

    async def addresses(self, route: Route) -> Sequence[Ip]:
        """Resolved and checked."""
        host = route.destination.host
        found, until = self._names.get(host, ((), 0))
        if time.monotonic() >= until:
            async with self.lookups:
                self.check()  # a lookup leaves the machine too
                found = await self.dialer.resolve(route)
            if len(self._names) >= NAMES_KEPT:
                self._names.clear()
            self._names[host] = found, time.monotonic() + ADDRESSES_KEPT_S
        async with self.share.deciding():
            self.dialer.check(route, found)
        return found

    async def note(self, attempt: Attempt, verdict: Allowed | Refusal) -> None:
        line = record(self.session, attempt, verdict)
        await self.share.spend("log", len(line))
        await self.log.add(line)


class Governed(ByteStream):
    """Each chunk is paid for, and is sent only straight after a check of the session."""

    def __init__(self, context: Context, stream: ByteStream) -> None:
        self._context, self._stream, self._unread = context, stream, b""
        self.used_at = time.monotonic()

    async def receive(self, max_bytes: int = CHUNK_BYTES) -> bytes:
        # It is kept here, so that a caller who is cancelled while it waits its turn loses nothing.
        self._unread = self._unread or await self._stream.receive(max_bytes)
        await self._context.share.turn()
        data, self._unread = self._unread[:max_bytes], self._unread[max_bytes:]
        self.used_at = time.monotonic()
        return data

    async def send(self, item: bytes) -> None:
        await self._context.share.spend("bytes", len(item))
        self._context.check()
        await self._stream.send(item)
        self.used_at = time.monotonic()

    async def send_eof(self) -> None:
        await self._stream.send_eof()

    async def aclose(self) -> None:
        await self._stream.aclose()
