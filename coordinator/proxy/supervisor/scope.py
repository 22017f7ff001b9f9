"""One request with the endpoints that decide it, and what it may use of its sandbox."""

from collections.abc import Callable
from typing import Any, TypeVar

from coordinator.proxy.errors import ProxyError
from coordinator.proxy.http.messages import Exchange, Request
from coordinator.proxy.policy.calls import Content, unreadable
from coordinator.proxy.policy.routes import Route, Selection
from coordinator.proxy.policy.targets import Target
from coordinator.proxy.supervisor import requests
from coordinator.proxy.supervisor.context import SandboxContext
from coordinator.proxy.supervisor.decision_log import Attempt
from coordinator.proxy.supervisor.middleware import Payload
from coordinator.proxy.supervisor.placeholders import Placeholders
from coordinator.proxy.supervisor.revisions import Revised, handled_differently
from coordinator.proxy.supervisor.upstreams import Origin
from coordinator.proxy.wire.messages import SecretResponse

T = TypeVar("T")


class RequestScope:
    """A revision replaces `route` and `selection`, so they must not be kept across a wait."""

    selection: Selection
    content: Content | None = None
    """What the policy has allowed, once it has."""
    passes_messages = False
    """It is a WebSocket whose messages are not read."""
    _is_selected = False
    _lent: tuple[SecretResponse, ...] = ()

    def __init__(
        self,
        context: SandboxContext,
        agent: Exchange,
        request: Request,
        where: tuple[Origin, Target, Route],
        attempt: Attempt,
    ) -> None:
        self.context, self._agent, self.request, self.attempt = context, agent, request, attempt
        self.origin, self.target, self.route = where

    async def select(self) -> None:
        same = self.route.same_for_all
        self.selection = same or await self.decide(lambda: self.route.select(self.target))
        self._is_selected = True

    async def decide(self, work: Callable[[], T]) -> T:
        """Run a decision, and again if a revision comes before its result can be used."""
        while True:
            route = self.route
            result = await self.context.throttle.decide(work)
            await self.context.gate.wait()
            if route is self.route:
                return result

    def recheck(self, revised: Revised) -> None:
        revised.require_still_lent(self._lent)
        route = revised.route(self.route)
        if self._is_selected:
            self._require_allowed(route, selection := route.select(self.target))
            self.selection = selection
        self.route = route

    def _require_allowed(self, route: Route, new: Selection) -> None:
        old, attempt = self.selection, self.attempt
        requests.check_head(self.request, route)
        if new.body_limit and not old.body_limit and self.request.has_body:
            raise unreadable("its body was not read")
        if self.content is not None:
            decision = new.decide(attempt.method or "", self.target, self.content)
            attempt.decision = attempt.decision and decision
        all_sent = self._agent.trailers is not None and (attempt.status or 0) >= 200
        same = all_sent or _changes_made(route, new) == _changes_made(self.route, old)
        if not same or any(new.provider not in (None, each.provider) for each in self._lent):
            raise handled_differently()
        if self.passes_messages and must_read_messages(route, new, self.target):
            raise handled_differently()

    async def run_middlewares(self, payload: Payload, kind: str) -> None:
        context, (destination, tls) = self.context, self.origin
        named = self.request.named.items()
        about: dict[str, Any] = {
            "kind": kind,
            "workspace": context.session.workspace,
            "sandbox": context.session.sandbox,
            "method": self.attempt.method,
            "url": f"{'https' if tls else 'http'}://{destination}{self.target.text}",
            "headers": {name.decode(): value.decode("latin-1") for name, value in named},
        }
        about["headers"].pop("proxy-authorization", None)
        stages = self.route.middlewares
        await context.middlewares.run(stages, payload, about, self.attempt, context.throttle)

    def placeholders(self) -> Placeholders:
        return Placeholders(self.secret, self.context.sent_secrets, self.origin.destination.host)

    async def secret(self, key: str) -> SecretResponse:
        if self.request.method.upper() == b"TRACE":
            raise ProxyError("credential_endpoint_mismatch", "a TRACE would send the secret back")
        while True:
            credentials, only = self.context.credentials, self.selection.provider
            answer = await credentials.secret(key, *self.origin, self.target, only)
            await self.context.gate.wait()
            if credentials is self.context.credentials:
                break
        if answer.provider is not None and answer.provider not in self.attempt.providers:
            self.attempt.providers += (answer.provider,)
        if all(each.provider != answer.provider for each in self._lent):
            self._lent += (answer,)
        return answer


def must_read_messages(route: Route, selection: Selection, target: Target) -> bool:
    """Say whether any WebSocket message could be refused or changed."""
    if selection.reads_messages or selection.rewrites_messages or route.middlewares:
        return True
    try:
        return selection.judges_messages and bool(selection.decide_message(target, None).violation)
    except ProxyError:
        return True


def _changes_made(route: Route, selection: Selection) -> object:
    spec = selection.signing
    signing = spec and (spec.credential_signing, spec.signing_service, spec.signing_region)
    return list(route.middlewares), signing, selection.rewrites_bodies, selection.rewrites_messages
