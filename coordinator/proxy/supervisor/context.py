"""Hold everything that one sandbox's requests use, under one revision of its terms.

A context is made from a session and the channel that was authenticated for it, and no request can
choose another. It holds the policy, addresses, secrets, certificates and upstream connections, so
nothing is looked up by a name that a tenant could supply, and all of it is dropped at the next
revision. Only the record of the secrets that were sent is kept, so that responses are still masked.
"""

import time
from dataclasses import dataclass, field
from functools import cached_property

from coordinator import Fenced, Session, Terms
from coordinator.proxy.errors import ProxyError
from coordinator.proxy.masking.masker import SentSecrets
from coordinator.proxy.policy.hosts import Destination
from coordinator.proxy.policy.routes import Allowed, Route
from coordinator.proxy.policy.rules import Policy
from coordinator.proxy.supervisor.credential_cache import CredentialCache
from coordinator.proxy.supervisor.decision_log import (
    MAX_TEXT_CHARS,
    RECORD_BYTES,
    Attempt,
    DecisionLog,
)
from coordinator.proxy.supervisor.dialer import Dialer
from coordinator.proxy.supervisor.guarded import GuardedStream
from coordinator.proxy.supervisor.middleware import Middlewares
from coordinator.proxy.supervisor.throttle import Throttle
from coordinator.proxy.supervisor.upstreams import Upstreams
from coordinator.proxy.wire.streams import Stream

ADDRESSES_KEPT_S = 30.0
DESTINATIONS_KEPT = 64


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
    middlewares: Middlewares
    log: DecisionLog
    idle_s: float
    _routes: dict[Destination, tuple[Route, float]] = field(default_factory=dict)

    def check(self) -> None:
        self.session.check()
        if self.session.terms is not self.terms:
            raise Fenced("the terms have been revised")

    @cached_property
    def needs_credential_service(self) -> bool:
        policy = self.policy
        return policy is not None and (policy.intercepts_any_host or bool(policy.intercepted()))

    @cached_property
    def upstreams(self) -> Upstreams:
        return Upstreams(self.dialer, self.dial, self.pace)

    def forget_expired(self) -> None:
        self.credentials.forget_expired()
        if self._routes:  # or else it has never dialled
            self.upstreams.close_idle()

    def close(self) -> None:
        if self._routes:
            self.upstreams.close()

    async def route(self, destination: Destination) -> Route:
        """Return the endpoints for a destination, once every address of it has been checked."""
        route, until = self._routes.get(destination, (None, 0.0))
        if route is None or time.monotonic() > until:
            route = await self._resolve(destination)
            if len(self._routes) >= DESTINATIONS_KEPT:
                del self._routes[next(iter(self._routes))]
            self._routes[destination] = route, time.monotonic() + ADDRESSES_KEPT_S
        return route

    async def dial(self, route: Route) -> Stream:
        self.check()
        stream, received = await self.dialer.dial(route)
        return GuardedStream(stream, self.check, self.throttle, "bytes_sent", received)

    async def pace(self, requests: float) -> None:
        await self.throttle.spend("requests", requests)
        await self.throttle.wait_turn()

    async def allow(self, attempt: Attempt, decision: Allowed) -> None:
        await self._pay_for_a_record(attempt)
        self.throttle.counts["requests"] += 1
        self.log.allowed(attempt, decision)

    async def deny(self, attempt: Attempt, refusal: ProxyError) -> None:
        was_allowed = attempt.decision is not None
        self.log.ended(attempt)
        if not (was_allowed and refusal.code == "upstream_failed"):  # which changes no decision
            self.throttle.counts["denials"] += 1
            self.log.denied(attempt, refusal)
            await self._pay_for_a_record(attempt)

    async def _pay_for_a_record(self, attempt: Attempt) -> None:
        await self.throttle.spend("log", RECORD_BYTES + min(len(attempt.path), MAX_TEXT_CHARS))
        await self.log.wait_for_room()

    async def _resolve(self, destination: Destination) -> Route:
        if (policy := self.policy) is None:
            raise ProxyError("policy_denied", "the sandbox has no policy")
        decide = self.throttle.decide
        if not policy.depends_on_addresses(destination):
            await decide(policy.route, destination)  # so a name that is denied is never looked up
        async with self.throttle.workspace.resolver_slots:
            self.check()  # a DNS query is network traffic too
            addresses = await self.dialer.resolve(destination)
        route = await decide(policy.route, destination, addresses)
        await decide(self.dialer.check, route)
        return route
