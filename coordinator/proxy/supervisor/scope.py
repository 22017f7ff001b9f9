"""One request with the endpoints that decide it, and what it may use of its sandbox."""

from typing import Any, NamedTuple

from coordinator.proxy.errors import ProxyError
from coordinator.proxy.http.messages import Request
from coordinator.proxy.policy.routes import Route, Selection
from coordinator.proxy.policy.targets import Target
from coordinator.proxy.supervisor.context import SandboxContext
from coordinator.proxy.supervisor.decision_log import Attempt
from coordinator.proxy.supervisor.middleware import Payload
from coordinator.proxy.supervisor.placeholders import Placeholders
from coordinator.proxy.supervisor.upstreams import Origin
from coordinator.proxy.wire.messages import SecretResponse


class RequestScope(NamedTuple):
    context: SandboxContext
    request: Request
    origin: Origin
    target: Target
    route: Route
    selection: Selection
    attempt: Attempt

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
        credentials, only = self.context.credentials, self.selection.provider
        answer = await credentials.secret(key, *self.origin, self.target, only)
        if answer.provider is not None and answer.provider not in self.attempt.providers:
            self.attempt.providers += (answer.provider,)
        return answer
