"""Take one request from its head to the end of its response.

The policy decides first. Middlewares then see the request as the agent wrote it, and credentials go
in last. What cannot be passed on is refused.
"""

from coordinator.proxy.errors import ProxyError
from coordinator.proxy.http.http1 import Http1
from coordinator.proxy.http.http2 import Http2Stream
from coordinator.proxy.http.messages import Exchange, Request, Response
from coordinator.proxy.masking.responses import ResponseMasker
from coordinator.proxy.policy.calls import Content, unreadable
from coordinator.proxy.policy.routes import Allowed
from coordinator.proxy.supervisor import outgoing, requests, websocket_messages
from coordinator.proxy.supervisor.context import SandboxContext
from coordinator.proxy.supervisor.decision_log import Attempt
from coordinator.proxy.supervisor.forwarding import SWITCHING_PROTOCOLS, Forwarding
from coordinator.proxy.supervisor.relays import Relay, Side
from coordinator.proxy.supervisor.scope import RequestScope
from coordinator.proxy.supervisor.settings import CONNECTION_BYTES
from coordinator.proxy.supervisor.throttle import Room
from coordinator.proxy.supervisor.uploads import Upload
from coordinator.proxy.supervisor.upstreams import Dialled, Origin
from coordinator.proxy.wire.messages import Opened


async def refuse(
    context: SandboxContext, agent: Exchange, attempt: Attempt, error: ProxyError
) -> None:
    """Log the error, and send it to the agent unless a response has already begun."""
    agent.ignore_the_rest()
    await context.deny(attempt, error)
    if agent.has_begun:
        raise ConnectionError(error.detail)
    body = b"" if attempt.method == "HEAD" else error.body().encode()
    headers = [(b"Content-Type", b"application/json"), (b"Content-Length", b"%d" % len(body))]
    agent.start(Response(error.status, headers, error.status.phrase.encode()))
    await agent.send(body, [])


class ProxiedRequest:
    def __init__(self, context: SandboxContext, agent: Exchange, spare: Dialled | None) -> None:
        """It uses or closes `spare`."""
        self._context, self._agent, self._spare = context, agent, spare

    async def serve(self, request: Request, tunnel: Origin | None, opened: Opened | None) -> None:
        context = self._context
        attempt = Attempt(context.session, tunnel and tunnel.destination, opened)
        try:
            with context.throttle.room() as room:
                if isinstance(self._agent, Http2Stream):
                    await room.take(CONNECTION_BYTES)
                origin, target = requests.parse(request, tunnel)
                (attempt.destination, attempt.tls), attempt.path = origin, target.path
                attempt.method = request.method.decode()
                where = origin, target, await context.route(origin.destination, attempt.program)
                scope = RequestScope(context, self._agent, request, where, attempt)
                with context.open_work.rechecked(scope.recheck, attempt):
                    await scope.select()
                    await self._serve(scope, room)
        except ProxyError as error:
            await refuse(context, self._agent, attempt, error)
        finally:
            context.log.ended(attempt)
            if self._spare is not None:
                self._spare.stream.close()

    async def _serve(self, scope: RequestScope, room: Room) -> None:
        context, agent, request, attempt = self._context, self._agent, scope.request, scope.attempt
        destination, tls = scope.origin
        upgrades, upload = requests.check_head(request, scope.route), Upload(agent, request, room)
        decision = await _decide(scope, upload, upgrades)
        if scope.route.middlewares:
            await scope.run_middlewares(upload, "request")
            if upload.was_replaced:
                decision = await _decide(scope, upload, upgrades)
        inspect = await websocket_messages.inspector(scope, room) if upgrades else None
        masker = ResponseMasker(context.sent_secrets, destination.host, request.method)
        sent = await outgoing.build(scope, upload, masker, upgrades, inspect is not None)
        await context.allow(attempt, decision)
        route, in_http2 = scope.route, isinstance(agent, Http2Stream)
        upstream = await context.upstreams.open(route, tls, in_http2, self._spare)
        self._spare = answer = None
        try:
            forwarding = Forwarding(upload, upstream, masker, attempt, (context.throttle, room))
            if (head := await forwarding.run(sent)).status != SWITCHING_PROTOCOLS:
                answer = head
            elif isinstance(agent, Http1) and isinstance(upstream, Http1):
                masker.switch_to_websocket(inspect is not None)
                sides = Side(agent.stream, agent.unread), Side(upstream.stream, upstream.unread)
                await Relay(*sides, attempt, context.throttle).run(masker.websocket, inspect)
        finally:
            context.upstreams.release(route, tls, upstream, answer)


async def _decide(scope: RequestScope, upload: Upload, upgrades: bool) -> Allowed:
    selection, body = scope.selection, b""
    if selection.body_limit:
        if (whole := await upload.whole(selection.body_limit)) is None:
            raise unreadable(f"its body is over {selection.body_limit} bytes")
        body = whole
    content, method = Content(scope.request.named, body, upgrades), scope.attempt.method or ""
    decision = await scope.decide(lambda: scope.selection.decide(method, scope.target, content))
    scope.content = content
    return decision
