"""The runtime that a user's own supervisor attaches to in a test, with one line of JSON each way.

The program reports each act with the time at which it was about to check its session. Those acts
make the spans that the checker judges. An act is never refused, as an upstream would not refuse it.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial

import msgspec

from coordinator import Fenced, InvalidInput, PublicKey
from coordinator.chaos.checker.history import SandboxRef, Span
from coordinator.chaos.runtimes import RecordingRuntimes
from coordinator.dev.local.processes import HOST
from coordinator.protocol import tokens
from coordinator.protocol.claims import Grant

MAX_MISTAKES = 10


class Hello(msgspec.Struct, tag_field="call", tag="hello"):
    grant: str
    runtime_key: str


class Accept(msgspec.Struct, tag_field="call", tag="accept"):
    grant: str
    proof: str


class Activate(msgspec.Struct, tag_field="call", tag="activate"):
    activation: str


class Act(msgspec.Struct, tag_field="call", tag="act"):
    at_ns: int
    policy_revision: int
    auth_epoch: int


_CALLS = msgspec.json.Decoder(Hello | Accept | Activate | Act)


class LineRuntime:
    def __init__(self, runtimes: RecordingRuntimes, now: Callable[[], float], gap_s: float) -> None:
        """A span ends once its session has not acted for `gap_s`."""
        self._runtimes, self._now, self._gap_s = runtimes, now, gap_s
        self._spans: list[Span] = []
        self._open: dict[tuple[object, ...], Span] = {}
        self.mistakes: dict[str, None] = {}
        self.on_thaw: Callable[[str], object] = lambda _: None

    def spans(self) -> list[Span]:
        for key, span in list(self._open.items()):
            if self._now() > span.until + self._gap_s:
                self._open.pop(key).closed_at = span.until
        return self._spans

    @asynccontextmanager
    async def listening(self, name: str) -> AsyncIterator[str]:
        """Yield the address for the program of this name."""
        server = await asyncio.start_server(partial(self._serve, name), HOST, 0, backlog=4096)
        try:
            yield f"{HOST}:{server.sockets[0].getsockname()[1]}"
        finally:
            server.close()

    async def _serve(
        self, name: str, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        grant: Grant | None = None
        try:
            with suppress(ConnectionError, asyncio.CancelledError):
                while (line := await reader.readline()).endswith(b"\n"):
                    if isinstance(call := _CALLS.decode(line), Hello):
                        grant = tokens.unverified(Grant, call.grant)[1]
                    if grant is None:
                        raise InvalidInput("its first call is not hello")
                    try:
                        answer = self._answer(name, grant, call)
                    except Fenced as refusal:
                        answer = {"refused": str(refusal)}
                    writer.write(msgspec.json.encode(answer) + b"\n")
        except ValueError as error:
            if len(self.mistakes) < MAX_MISTAKES:
                self.mistakes[f"{name} broke the test runtime's protocol: {error}"] = None
        finally:
            writer.close()

    def _answer(
        self, name: str, grant: Grant, call: Hello | Accept | Activate | Act
    ) -> dict[str, str]:
        fence = partial(self._runtimes.answer, grant.workspace, grant.sandbox, grant.generation)
        match call:
            case Hello():
                fence("dial", PublicKey.parse(call.runtime_key).id, grant.epoch)
                return {"challenge": fence("challenge")}
            case Accept():
                return {"receipt": fence("accept", call.grant, call.proof)}
            case Activate():
                fence("activate", call.activation)
                self.on_thaw(grant.sandbox)
            case Act():
                self._record(name, grant, call)
                with suppress(Fenced):
                    fence("write", grant.epoch, grant.replica)
        return {}

    def _record(self, name: str, grant: Grant, act: Act) -> None:
        """`at_ns` is before the check and the arrival is after it, so a pause shortens a span."""
        if (at := act.at_ns / 1e9) > (now := self._now()) or at <= 0:
            raise InvalidInput("at_ns is not a reading of CLOCK_BOOTTIME")
        span, terms = self._open.get(key := grant.session()), (act.policy_revision, act.auth_epoch)
        if (
            span
            and (span.policy_revision, span.auth_epoch) == terms
            and at <= span.until + self._gap_s
        ):
            span.until = max(span.until, at)
            return
        if span is not None:
            span.closed_at = span.until
        run = SandboxRef(grant.workspace, grant.sandbox), grant.generation, grant.epoch
        self._open[key] = Span(*run, grant.replica, name, *terms, now, at)
        self._spans.append(self._open[key])
