"""Hold everything that one sandbox's requests use, under one revision of its terms.

A context is made from a session and the channel that was authenticated for it, and no request can
choose another. It holds the policy, addresses, secrets and certificates, so nothing is looked up by
a name that a tenant could supply, and all of it is dropped at the next revision. Only the record of
the secrets that were sent is kept, so that responses are still masked.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from anyio.abc import ByteStream
from cachetools import TTLCache

from coordinator import Fenced, Session, Terms
from coordinator.proxy.errors import ProxyError
from coordinator.proxy.masking.masker import SentSecrets
from coordinator.proxy.policy.hosts import Destination, Ip
from coordinator.proxy.policy.rules import Allowed, Policy, Route
from coordinator.proxy.supervisor.credential_cache import CredentialCache
from coordinator.proxy.supervisor.decision_log import Attempt, DecisionLog, record
from coordinator.proxy.supervisor.dialer import Dialer
from coordinator.proxy.supervisor.settings import CHUNK_BYTES
from coordinator.proxy.supervisor.throttle import Throttle

ADDRESSES_KEPT_S = 30.0
NAMES_KEPT = 64


@dataclass(frozen=True)
class SandboxContext:
    session: Session
    terms: Terms
    policy: Policy | None
    """With none, everything is denied."""
    throttle: Throttle
    credentials: CredentialCache
    sent_secrets: SentSecrets
    """Shared with the session's later contexts."""
    dialer: Dialer
    log: DecisionLog
    idle_s: float
    _resolved: TTLCache[str, Sequence[Ip]] = field(
        default_factory=lambda: TTLCache(NAMES_KEPT, ADDRESSES_KEPT_S)
    )

    def check(self) -> None:
        self.session.check()
        if self.session.terms is not self.terms:
            raise Fenced("the terms have been revised")

    @cached_property
    def needs_credential_service(self) -> bool:
        return self.policy is not None and bool(self.policy.intercepted())

    async def route(self, destination: Destination) -> Route:
        if self.policy is None:
            raise ProxyError("policy_denied", "the sandbox has no policy")
        async with self.throttle.deciding():
            return self.policy.route(destination)

    async def addresses(self, route: Route) -> Sequence[Ip]:
        """Resolve the route's host, and check every address."""
        host = route.destination.host
        if (found := self._resolved.get(host)) is None:
            async with self.throttle.resolver_slots:
                self.check()  # a DNS query is network traffic too
                found = await self.dialer.resolve(route)
            self._resolved[host] = found
        async with self.throttle.deciding():
            self.dialer.check(route, found)
        return found

    async def log_decision(self, attempt: Attempt, decision: Allowed | ProxyError) -> None:
        line = record(self.session, attempt, decision)
        await self.throttle.spend("log", len(line))
        await self.log.add(line)


class GuardedStream(ByteStream):
    """A stream that is rate-limited, and checks the session straight before each send."""

    def __init__(self, context: SandboxContext, stream: ByteStream) -> None:
        self._context, self._stream, self._unread = context, stream, b""
        self.used_at = time.monotonic()

    async def receive(self, max_bytes: int = CHUNK_BYTES) -> bytes:
        # Stored first, so that a caller that is cancelled while it waits loses no data.
        self._unread = self._unread or await self._stream.receive(max_bytes)
        await self._context.throttle.wait_turn()
        data, self._unread = self._unread[:max_bytes], self._unread[max_bytes:]
        self.used_at = time.monotonic()
        return data

    async def send(self, item: bytes) -> None:
        await self._context.throttle.spend("bytes", len(item))
        self._context.check()
        await self._stream.send(item)
        self.used_at = time.monotonic()

    async def send_eof(self) -> None:
        await self._stream.send_eof()

    async def aclose(self) -> None:
        await self._stream.aclose()
