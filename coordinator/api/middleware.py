"""Authenticate and limit every request before it is routed, and turn errors into responses.

This is middleware rather than a dependency of each route, so that a new route needs a token unless
it is listed in `OPEN_PATHS`.
"""

import asyncio
import base64
import re
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from opentelemetry import context
from starlette.datastructures import Headers, QueryParams
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from coordinator.api.overview import PAGE_FILES
from coordinator.api.service import ApiService, Caller, Unauthenticated
from coordinator.errors import (
    CoordinatorError,
    InvalidInput,
    OutcomeUnknown,
    Refused,
    TooOld,
    Unavailable,
    WaitTimedOut,
)
from coordinator.protocol.enums import Reason
from coordinator.telemetry.instrumentation import parent

OPEN_PATHS = ("/healthz", "/readyz", "/.well-known/jwks.json")
MAX_BODY_BYTES = 1024 * 1024
BODY_TIMEOUT_S = 10.0
PAGE_FILE_WAIT_S, HEALTH_WAIT_S = 1.0, 3.0

_STATUS = {
    Reason.OUT_OF_SCOPE: 403,
    Reason.UNKNOWN_KEY: 403,
    Reason.KEY_REVOKED: 403,
    Reason.UNKNOWN_SANDBOX: 404,
    "port_not_exposed": 403,
    "cursor_gone": 410,
    Reason.OVERSIZED: 413,
    Reason.MALFORMED: 422,
    Reason.RATE_LIMITED: 429,
    "no_answer": 502,
    "no_route": 502,
}
_HEADERS = [
    (b"cache-control", b"no-store"),
    (b"x-content-type-options", b"nosniff"),
    (b"content-security-policy", b"default-src 'self'; frame-ancestors 'none'; base-uri 'none'"),
]


def problem(status: int, error: str, message: str, **more: Any) -> JSONResponse:
    headers = {"Retry-After": "1"} if status in (429, 503) else {}
    response = JSONResponse({"error": error, "message": message, **more}, status, headers)
    # Basic makes a browser ask for the token. Chromium ignores it if both share one header.
    for scheme in ("Basic", "Bearer") if status == 401 else ():
        response.headers.append("WWW-Authenticate", f'{scheme} realm="coordinator"')
    return response


def response_for(error: CoordinatorError) -> JSONResponse:
    if isinstance(error, Unauthenticated):
        return problem(401, "unauthenticated", str(error))
    if isinstance(error, Refused):
        return problem(_STATUS.get(error.reason, 409), error.reason, error.detail)
    if isinstance(error, OutcomeUnknown):
        return problem(504, "outcome_unknown", str(error), command_id=error.command_id)
    if isinstance(error, WaitTimedOut):
        return problem(504, "outcome_unknown", str(error))
    if isinstance(error, TooOld):
        return problem(503, "too_old", str(error))
    if isinstance(error, Unavailable):
        return problem(503, "unavailable", str(error))
    return problem(422, "invalid_input", str(error))


class AuthMiddleware:
    def __init__(self, app: ASGIApp, service: ApiService) -> None:
        self._app, self._service = app, service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                own = dict(message.get("headers", ()))
                added = [(name, value) for name, value in _HEADERS if name not in own]
                message["headers"] = [*message.get("headers", ()), *added]
            await send(message)

        scope["path"], headers = scope["raw_path"].decode("latin-1"), Headers(scope=scope)
        try:
            if scope["path"] not in OPEN_PATHS:
                scope["caller"] = await self._authenticate(scope, _token(headers, scope["method"]))
            unread = [{"type": "http.request", "body": await _body(receive)}]
        except CoordinatorError as error:
            return await response_for(error)(scope, receive, send_with_headers)

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        restore = context.attach(parent(headers.get("traceparent")))
        try:
            await self._app(scope, replay, send_with_headers)
        finally:
            context.detach(restore)

    async def _authenticate(self, scope: Scope, token: str) -> Caller | None:
        """The page must open during an outage, and say so soon."""
        if scope["path"] in PAGE_FILES:
            with suppress(Unavailable, TooOld):
                return await self._service.authenticate(token, timeout=PAGE_FILE_WAIT_S)
            return None
        timeout = HEALTH_WAIT_S if scope["path"] == "/v1/health" else None
        return await self._service.authenticate(token, _workspace(scope), timeout)


def _workspace(scope: Scope) -> str | None:
    """Return the workspace that a request names in its path or its query, if it names one."""
    if named := re.match(r"/v1/workspaces/([^/]+)", scope["path"]):
        return unquote(named[1])
    return QueryParams(scope["query_string"]).get("workspace")


def _token(headers: Headers, method: str) -> str:
    scheme, _, credentials = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        return credentials.strip()
    # A browser resends Basic credentials by itself, so another site could use them for a POST.
    if scheme.lower() == "basic" and method == "GET":
        try:
            return base64.b64decode(credentials).decode().partition(":")[2]
        except ValueError:
            raise Unauthenticated("the credentials are not base64") from None
    raise Unauthenticated("send `Authorization: Bearer TOKEN`; `coordinator token` makes one")


async def _body(receive: Receive) -> bytes:
    body, more = bytearray(), True
    try:
        async with asyncio.timeout(BODY_TIMEOUT_S):
            while more:
                message = await receive()
                if message["type"] != "http.request":
                    raise InvalidInput("the request was cut short")
                body += message.get("body", b"")
                more = message.get("more_body", False)
                if len(body) > MAX_BODY_BYTES:
                    raise Refused(Reason.OVERSIZED, f"a body is at most {MAX_BODY_BYTES} bytes")
    except TimeoutError:
        raise InvalidInput(f"the body did not arrive within {BODY_TIMEOUT_S:g} s") from None
    return bytes(body)
