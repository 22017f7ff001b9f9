"""Hold everything that one sandbox's requests use.

A context is made from a session and the channel that was authenticated for it, and no request can
choose another. It holds the policy, addresses, secrets, certificates and upstream connections, so
nothing is looked up by a name that a tenant could supply. A revision drops all of them, apart from
the connections that are in use and still allowed, and the record of the secrets that were sent.
"""

import asyncio
import time
from functools import cached_property
from typing import NamedTuple

from coordinator import Session, Terms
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
from coordinator.proxy.supervisor.guarded import Gate, GuardedStream
from coordinator.proxy.supervisor.middleware import Middlewares
from coordinator.proxy.supervisor.revisions import NO_POLICY, OpenWork, Revised
from coordinator.proxy.supervisor.service_client import ServiceClient
from coordinator.proxy.supervisor.settings import Settings
from coordinator.proxy.supervisor.throttle import Throttle
from coordinator.proxy.supervisor.upstreams import Upstreams
from coordinator.proxy.wire.messages import Program
from coordinator.proxy.wire.streams import Stream

ADDRESSES_KEPT_S = 30.0
DESTINATIONS_KEPT = 64


class Shared(NamedTuple):
    """What all of a replica's sessions use."""

    settings: Settings
    dialer: Dialer
    middlewares: Middlewares
    log: DecisionLog
    service: ServiceClient


class SandboxContext:
    def __init__(
        self, session: Session, policy: Policy | None, throttle: Throttle, shared: Shared
    ) -> None:
        """With no policy, everything is denied."""
        self.session, self.policy, self.throttle = session, policy, throttle
        self.settings, self.dialer, self.middlewares, self.log, self._service = shared
        self.gate, self.open_work = Gate(session.check), OpenWork(throttle, self.log)
        self.sent_secrets = SentSecrets()
        self.svid: str | None = None
        self.credentials = self._new_credentials()
        self.move_watchers: set[asyncio.Event] = set()
        """Each is set whenever `session.move` changes."""
        self._routes: dict[tuple[Destination, Program | None], tuple[Route, float]] = {}
        self._has_dialled = False

    @property
    def needs_credential_service(self) -> bool:
        policy = self.policy
        return policy is not None and (policy.intercepts_any_host or bool(policy.intercepted))

    @cached_property
    def upstreams(self) -> Upstreams:
        self._has_dialled = True
        return Upstreams(self.dialer, self.dial, self.pace, self.gate.wait)

    def forget_expired(self) -> None:
        self.credentials.forget_expired()
        if self._has_dialled:
            self.upstreams.close_idle()

    def close(self) -> None:
        if self._has_dialled:
            self.upstreams.close()

    async def revise(self, terms: Terms, policy: Policy | None) -> None:
        """Cut what the new terms do not allow, acknowledge them, and let the rest go on."""
        await self.open_work.cut(Revised(self.session.terms, terms, policy, self.dialer))
        self.policy, self._routes, self.credentials = policy, {}, self._new_credentials()
        if self._has_dialled:
            self.upstreams.retire()
        self.session.acknowledge(terms)
        self.gate.reopen()

    async def wait_to_start(self) -> None:
        """Keep new work waiting while a move is imminent, so that the next owner can do it."""
        if self.session.move == "imminent":
            self.move_watchers.add(changed := asyncio.Event())
            try:
                while self.session.move == "imminent":
                    await changed.wait()
                    changed.clear()
            finally:
                self.move_watchers.discard(changed)
        await self.gate.wait()

    async def route(self, destination: Destination, program: Program | None) -> Route:
        """Return the endpoints for a destination, once every address of it has been checked.

        When it returns, no revision is waiting to be applied.
        """
        while True:
            await self.gate.wait()
            route, until = (routes := self._routes).get((destination, program), (None, 0.0))
            if route is not None and time.monotonic() <= until:
                return route
            if (route := await self._resolve(destination, program)) is None:
                continue
            if len(routes) >= DESTINATIONS_KEPT:
                del routes[next(iter(routes))]
            routes[destination, program] = route, time.monotonic() + ADDRESSES_KEPT_S

    async def dial(self, route: Route) -> Stream:
        await self.gate.wait()
        stream, received = await self.dialer.dial(route)
        return GuardedStream(stream, self.gate, self.throttle, "bytes_sent", received)

    async def pace(self, requests: float) -> None:
        await self.throttle.spend("requests", requests)
        await self.throttle.wait_turn()

    async def allow(self, attempt: Attempt, decision: Allowed) -> None:
        await self.pay_for_a_record(attempt)
        self.throttle.counts["requests"] += 1
        self.log.allowed(attempt, decision)

    async def deny(self, attempt: Attempt, refusal: ProxyError) -> None:
        changes_no_decision = attempt.decision is not None and refusal.code == "upstream_failed"
        attempt.failure = refusal if changes_no_decision else None
        self.log.ended(attempt)
        if not changes_no_decision:
            self.throttle.counts["denials"] += 1
            self.log.denied(attempt, refusal)
            await self.pay_for_a_record(attempt)

    def _new_credentials(self) -> CredentialCache:
        return CredentialCache(
            self.session, self._service, self.throttle, self.gate, lambda: self.svid
        )

    async def pay_for_a_record(self, attempt: Attempt) -> None:
        program = (attempt.program and attempt.program.path) or ""
        text = sum(min(len(each), MAX_TEXT_CHARS) for each in (attempt.path, program))
        await self.throttle.spend("log", RECORD_BYTES + text)
        await self.log.wait_for_room(self.session.workspace)

    async def _resolve(self, destination: Destination, program: Program | None) -> Route | None:
        """Return None if the policy changes before the name is looked up."""
        if (policy := self.policy) is None:
            raise ProxyError("policy_denied", NO_POLICY)
        decide = self.throttle.decide
        if not policy.depends_on_addresses(destination):
            await decide(policy.route, destination, (), program)  # never look up a denied name
        async with self.throttle.workspace.resolver_slots:
            await self.gate.wait()  # a DNS query is network traffic too
            if policy is not self.policy:
                return None
            addresses = await self.dialer.resolve(destination)
        route = await decide(policy.route, destination, addresses, program)
        await decide(self.dialer.check, route)
        return route
