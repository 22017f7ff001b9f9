"""Run a policy's `network_middlewares` on a request's body, or on a WebSocket message."""

import asyncio
import re
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any, Literal, Protocol
from weakref import WeakValueDictionary

import aiohttp
import msgspec

from coordinator.proxy.errors import ProxyError
from coordinator.proxy.policy.schema import REDACTOR, Middleware
from coordinator.proxy.supervisor.decision_log import Attempt
from coordinator.proxy.supervisor.placeholders import PREFIX
from coordinator.proxy.supervisor.settings import MiddlewareService
from coordinator.proxy.supervisor.throttle import Throttle
from coordinator.proxy.wire.streams import log
from coordinator.proxy.wire.tls import verifying_context

REDACTED_BYTES = 1024 * 1024
CALLS_PER_WORKSPACE = 32
MAX_REASON_CHARS = 256
REDACTED = "[REDACTED]"

_TOKEN = re.compile(
    r"(?<![A-Za-z0-9])(?:(?:sk-|gh[pousr]_|github_pat_|xox[abprs]-)[A-Za-z0-9_-]{16,}+"
    r"|A[KS]IA[A-Z0-9]{16}(?![A-Za-z0-9]))"
)
_ASSIGNED = re.compile(
    r"""((?:password|secret|api[-_]?key|access[-_]?token)\\?["']?[ \t]*+[:=][ \t]*+\\?["'])"""
    rf"""(?!{PREFIX})[^"'\\\r\n]++""",
    re.IGNORECASE,
)


class Payload(Protocol):
    async def whole(self, limit: int) -> bytes | None: ...
    def replace(self, body: bytes) -> None: ...


class _Answer(msgspec.Struct):
    decision: Literal["allow", "deny"]
    reason: str = ""
    body: bytes | None = None


class _Failed(Exception):
    """A middleware could not do its work. The text is shown to the agent."""


def redact(body: bytes) -> bytes:
    try:
        text = body.decode()
    except UnicodeDecodeError:
        raise _Failed("the body is not UTF-8") from None
    return _ASSIGNED.sub(rf"\1{REDACTED}", _TOKEN.sub(REDACTED, text)).encode()


class Middlewares:
    _client: aiohttp.ClientSession

    def __init__(self, services: Mapping[str, MiddlewareService]) -> None:
        self._services = services
        self._slots = WeakValueDictionary[str, asyncio.Semaphore]()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        connector = aiohttp.TCPConnector(limit=0)
        jar = aiohttp.DummyCookieJar()
        async with aiohttp.ClientSession(connector=connector, cookie_jar=jar) as self._client:
            self._tls = {name: verifying_context(s.roots) for name, s in self._services.items()}
            yield

    async def run(
        self,
        stages: Sequence[tuple[str, Middleware]],
        payload: Payload,
        about: dict[str, Any],
        attempt: Attempt,
        throttle: Throttle,
    ) -> None:
        """Change the payload, or raise `ProxyError`. `about` describes it to a service."""
        for name, spec in stages:
            rule = f"network_middlewares.{name}"
            try:
                changed = await self._run_stage(name, spec, payload, about, throttle)
            except _Failed as why:
                if spec.on_error == "fail_closed":
                    raise ProxyError("middleware_failed", f"{name} failed: {why}", rule) from None
                note = f"{name}: failed"
            else:
                note = f"{name}: changed" if changed else ""
            if note and note not in attempt.middlewares:
                attempt.middlewares += (note,)

    async def _run_stage(
        self,
        name: str,
        spec: Middleware,
        payload: Payload,
        about: dict[str, Any],
        throttle: Throttle,
    ) -> bool:
        service = None if spec.middleware == REDACTOR else self._services[spec.middleware]
        limit = REDACTED_BYTES if service is None else service.max_body_bytes
        if (body := await payload.whole(limit)) is None:
            raise _Failed(f"the body is over {limit} bytes")
        if body and about["headers"].get("content-encoding", "identity").lower() != "identity":
            raise _Failed("the body is compressed")
        if service is None:
            payload.replace(new := await throttle.decide(redact, body))
            return new != body
        slots = self._slots.setdefault(about["workspace"], asyncio.Semaphore(CALLS_PER_WORKSPACE))
        question = {"version": 1, **about, "name": name, "config": spec.config, "body": body}
        try:
            async with asyncio.timeout(service.timeout_seconds), slots:
                answer = await self._ask(spec.middleware, question)
        except (OSError, aiohttp.ClientError, msgspec.DecodeError) as error:
            log.warning("middleware %s failed: %s", spec.middleware, type(error).__name__)
            raise _Failed("its service gave no valid answer in time") from None
        if answer.decision == "deny":
            why = f"{name} denied it: {answer.reason[:MAX_REASON_CHARS]}".removesuffix(": ")
            raise ProxyError("middleware_denied", why, f"network_middlewares.{name}")
        if answer.body is not None and len(answer.body) > limit:
            raise _Failed(f"its new body is over {limit} bytes")
        payload.replace(body if answer.body is None else answer.body)
        return answer.body not in (None, body)

    async def _ask(self, registered: str, question: dict[str, Any]) -> _Answer:
        service = self._services[registered]
        async with self._client.post(
            service.url,
            data=msgspec.json.encode(question),
            headers={"Content-Type": "application/json"},
            ssl=self._tls[registered],
            allow_redirects=False,
            raise_for_status=True,
        ) as response:
            answer = bytearray()
            async for chunk in response.content.iter_any():
                answer += chunk
                if len(answer) > 2 * service.max_body_bytes + 64 * 1024:
                    raise ConnectionError("the answer is too long")
        return msgspec.json.decode(answer, type=_Answer)
