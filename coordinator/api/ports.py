"""The route that passes an HTTP request to a port inside a sandbox, and streams its response."""

import asyncio
from contextlib import suppress
from functools import partial
from typing import Annotated

from fastapi import APIRouter, Path, Request, Response
from starlette.types import Receive, Scope, Send

from coordinator.api.middleware import response_for
from coordinator.api.sandboxes import Target
from coordinator.api.sandboxes import router as sandboxes
from coordinator.api.service import Authenticated, Caller
from coordinator.errors import CoordinatorError, Refused
from coordinator.protocol.commands import Resume
from coordinator.protocol.enums import Reason, Role
from coordinator.protocol.values import AboutSandbox
from coordinator.proxy.http import messages as http
from coordinator.proxy.http.http1 import Http1
from coordinator.proxy.inbound_client import InboundConnection
from coordinator.proxy.wire.messages import Connect
from coordinator.tasks import background

METHODS = ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"]
MAX_PER_AUTHORITY = 1024
MAX_INTERIM_HEADS = 16
SILENCE_S = 600.0
TOKEN_CHECKED_S = 2.0
_NOT_FOR_THE_SANDBOX = b"authorization", b"host", b"content-length", b"expect"
_NOT_FOR_THE_CALLER = (
    *(b"set-cookie", b"www-authenticate", b"strict-transport-security", b"alt-svc"),
    *(b"clear-site-data", b"content-security-policy", b"x-content-type-options", b"date"),
)
"""Every tenant's sandboxes answer from this one origin, so none may speak for it."""

router = APIRouter(prefix=f"{sandboxes.prefix}/{{sandbox}}/ports")


@router.api_route("/{port}/{path:path}", methods=METHODS, include_in_schema=False)
async def into_a_port(
    caller: Authenticated,
    target: Target,
    port: Annotated[int, Path(ge=1, le=65_535)],
    path: str,
    request: Request,
) -> Response:
    is_bearer = request.headers["authorization"].lower().startswith("bearer ")
    if caller.role is not Role.AUTHORITY or not is_bearer:
        raise Refused(Reason.OUT_OF_SCOPE, "this needs the authority's own bearer token")
    body, query = await request.body(), request.scope["query_string"]
    given = http.Head(list(request.headers.raw))
    given.drop_connection_options()
    headers = [(b"Host", b"localhost:%d" % port), (b"Connection", b"close")]
    headers += http.without(given.end_to_end(), *_NOT_FOR_THE_SANDBOX)
    if body or request.method in ("POST", "PUT", "PATCH"):
        headers.append((b"Content-Length", b"%d" % len(body)))
    own_path = f"/{path}".encode("latin-1") + (b"?" + query if query else b"")
    head = http.Request(request.method.encode(), own_path, headers, bool(body))
    return _Forwarded(caller, target, port, head, body)


class _CallerLeft(Exception):
    pass


class _Forwarded(Response):
    def __init__(
        self, caller: Caller, target: AboutSandbox, port: int, head: http.Request, body: bytes
    ) -> None:
        super().__init__()
        self._caller, self._target, self._port = caller, target, port
        self._head, self._body, self._has_begun = head, body, False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def stop_if_the_caller_leaves() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            raise _CallerLeft

        in_flight, holder = self._caller.service.owners.in_flight, self._caller.holder
        in_flight[holder] += 1
        try:
            if in_flight[holder] > MAX_PER_AUTHORITY:
                why = f"an authority may have {MAX_PER_AUTHORITY} such requests open"
                raise Refused(Reason.RATE_LIMITED, why)
            with suppress(_CallerLeft):
                async with background(stop_if_the_caller_leaves(), self._keep_checking()):
                    await self._forward(send)
        except CoordinatorError as error:
            if not self._has_begun:  # or else the server cuts the unfinished response
                await response_for(error)(scope, receive, send)
        finally:
            in_flight[holder] -= 1

    async def _check_token(self) -> None:
        caller = self._caller
        (await caller.service.authenticate(caller.token, caller.workspace)).require(
            caller.workspace
        )

    async def _keep_checking(self) -> None:
        while True:
            await asyncio.sleep(TOKEN_CHECKED_S)
            await self._check_token()

    async def _forward(self, send: Send) -> None:
        caller, target = self._caller, self._target
        resume = Resume(**dict(target), reason=f"a request for port {self._port}")
        wake = partial(caller.cell.commands.call, resume, None, on_behalf_of=caller.key)
        owners, wanted = caller.service.owners, Connect(**dict(target), epoch=0, port=self._port)
        find_owner = partial(owners.find_owner, caller.cell.follower, target.key, wake)
        await (stream := InboundConnection(owners.key, wanted, find_owner)).open()
        try:
            with stream:
                await self._check_token()  # it may have been revoked while the sandbox woke
                (sandbox := Http1(stream)).start(self._head)
                async with asyncio.timeout(SILENCE_S):
                    await sandbox.send(self._body, [])
                    answer = await _final_head(sandbox)
                await self._pass_on(sandbox, answer, send)
        except OSError:
            why = "the sandbox did not answer; it may have got the request"
            raise Refused("no_answer", why) from None

    async def _pass_on(self, sandbox: Http1, answer: http.Response, send: Send) -> None:
        headers = [(b"content-security-policy", b"sandbox; frame-ancestors 'none'")]
        kept = http.without(answer.end_to_end(), *_NOT_FOR_THE_CALLER)
        headers += [(name.lower(), value) for name, value in kept]
        self._has_begun = True
        await send({"type": "http.response.start", "status": answer.status, "headers": headers})
        while True:
            data, more = sandbox.take(), sandbox.trailers is None
            await send({"type": "http.response.body", "body": data, "more_body": more})
            if not more:
                return
            async with asyncio.timeout(SILENCE_S):
                await sandbox.wait()


async def _final_head(sandbox: Http1) -> http.Response:
    for _ in range(MAX_INTERIM_HEADS):
        if 200 <= (head := await sandbox.response()).status < 600:
            return head
    raise http.Malformed("it has no final status")
