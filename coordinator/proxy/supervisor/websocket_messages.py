"""Decide, filter and fill in the messages that an agent sends on a WebSocket."""

from functools import partial

from coordinator.proxy.policy.routes import Allowed
from coordinator.proxy.supervisor.relays import MAX_MESSAGE_BYTES, Inspect
from coordinator.proxy.supervisor.scope import RequestScope, must_read_messages
from coordinator.proxy.supervisor.throttle import Room


class _Message:
    def __init__(self, body: bytes) -> None:
        self.body = body

    async def whole(self, limit: int) -> bytes | None:
        return self.body if len(self.body) <= limit else None

    def replace(self, body: bytes) -> None:
        self.body = body


async def inspector(scope: RequestScope, room: Room) -> Inspect | None:
    """Return None if every message is allowed and nothing changes any, so that none is read."""
    if not await scope.decide(
        lambda: must_read_messages(scope.route, scope.selection, scope.target)
    ):
        scope.passes_messages = True
        return None
    await room.take(MAX_MESSAGE_BYTES)
    return partial(_inspect, scope)


async def _inspect(scope: RequestScope, given: bytes, is_text: bool) -> bytes:
    """Start again if a revision comes while the message waits for a middleware or a secret."""
    while True:
        route, body = scope.route, await _filtered(scope, given, is_text)
        await scope.context.gate.wait()
        if route is scope.route:
            return body


async def _filtered(scope: RequestScope, body: bytes, is_text: bool) -> bytes:
    await _decide(scope, body, is_text)
    if scope.route.middlewares:
        await scope.run_middlewares(message := _Message(body), "websocket_message")
        if message.body != body:
            await _decide(scope, body := message.body, is_text)
    if is_text and scope.selection.rewrites_messages:
        text = body.decode(errors="replace")
        in_json = text.lstrip()[:1] in ("{", "[")
        return (await scope.placeholders().in_body(text, "json" if in_json else "text")).encode()
    return body


async def _decide(scope: RequestScope, body: bytes, is_text: bool) -> None:
    def decide() -> Allowed | None:
        if not scope.selection.judges_messages:
            return None
        text = body.decode(errors="replace") if is_text else None
        return scope.selection.decide_message(scope.target, text)

    if (decision := await scope.decide(decide)) and decision.violation is not None:
        scope.attempt.decision = decision  # so that its last record reports it
