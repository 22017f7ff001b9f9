"""Let an authority, or the API on its behalf, connect into one of its sandboxes.

The caller proves its key in the TLS handshake, and the credential service says from the log whose
key that is. Until the caller is told `Connected` it has sent nothing, so it can safely try again.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from functools import partial
from weakref import WeakValueDictionary

from cachetools import LRUCache

from coordinator import Fenced, PublicKey, SigningKey
from coordinator.proxy.errors import ProxyError
from coordinator.proxy.policy.hosts import Destination
from coordinator.proxy.policy.routes import Allowed
from coordinator.proxy.supervisor.attachment import Attachment
from coordinator.proxy.supervisor.context import SandboxContext
from coordinator.proxy.supervisor.decision_log import Attempt
from coordinator.proxy.supervisor.guarded import GuardedStream
from coordinator.proxy.supervisor.relays import Relay, Side
from coordinator.proxy.supervisor.settings import CONNECTION_BYTES
from coordinator.proxy.wire import messages as m
from coordinator.proxy.wire.identity import identity_of
from coordinator.proxy.wire.streams import MessageStream, Stream
from coordinator.proxy.wire.tls import HANDSHAKE_S
from coordinator.tasks import background

MAX_CONNECTIONS = 4096
WINDOW = 128 * 1024
TRUSTED_S = 5.0
"""How long the service's word about a caller is used."""
CALLERS_KEPT = 4096
STRANGERS_EVERY_S = 0.05
"""After it has refused a key, the replica waits this long before it asks about another new one."""
RULES = {"port": "inbound", "forward": "forward", "ssh": "ssh"}
"""The rule's name in the decision log, for each service."""

Authorize = Callable[[], Awaitable[None]]


class Inbound:
    def __init__(self, attachments: Mapping[tuple[str, str], Attachment]) -> None:
        self._attachments = attachments
        self.key: SigningKey | None = None
        """The replica's key, once it has had a session."""
        self._trusted_until = LRUCache[tuple[str, str], float](CALLERS_KEPT)
        self._known = LRUCache[str, bool](CALLERS_KEPT)
        self._one_stranger = WeakValueDictionary[str, asyncio.Lock]()

    async def serve(self, socket: Stream) -> None:
        if self.key is None:
            return
        caller, peer = await identity_of(self.key).answer(socket)
        messages = MessageStream(caller)
        async with asyncio.timeout(HANDSHAKE_S):
            wanted = m.expect(m.Connect, await messages.receive())
        attachment = self._attachments.get((wanted.workspace, wanted.sandbox))
        if attachment is None or attachment.context.session.epoch != wanted.epoch:
            await messages.send(m.Declined(code="no_owner", detail="it is not this replica's"))
        else:  # it runs among the session's connections, which end with the session
            work = partial(self._serve_for, attachment, peer, wanted)
            await asyncio.wait([attachment.connections.start(work, caller)])

    async def _serve_for(
        self, attachment: Attachment, peer: PublicKey, wanted: m.Connect, caller: Stream
    ) -> None:
        context = attachment.context
        try:
            with suppress(Fenced):
                async with asyncio.timeout(HANDSHAKE_S):
                    await context.gate.wait()
                    await self._authorize(context, peer)
                    await context.wait_to_start()
                with context.session.busy(), context.throttle.room() as room:
                    await room.take(CONNECTION_BYTES, connections=1)
                    await context.throttle.spend("requests")
                    authorize = partial(self._authorize, context, peer)
                    await _relay(attachment, wanted, caller, peer, authorize)
        except ProxyError as error:
            await MessageStream(caller).send(m.Declined(code=error.code, detail=error.detail))

    async def _authorize(self, context: SandboxContext, peer: PublicKey) -> None:
        """Anyone can make a key, so a workspace checks those that are new one at a time."""
        workspace = context.session.workspace
        if peer.id in self._known:
            return await self._ask_unless_trusted(context, peer)
        async with self._one_stranger.setdefault(workspace, asyncio.Lock()):
            try:
                return await self._ask_unless_trusted(context, peer)
            except ProxyError:
                await asyncio.sleep(STRANGERS_EVERY_S)
                raise

    async def _ask_unless_trusted(self, context: SandboxContext, peer: PublicKey) -> None:
        subject, now = (peer.id, context.session.workspace), time.monotonic()
        if now >= self._trusted_until.get(subject, 0):
            await context.credentials.require_caller(peer)
            self._trusted_until[subject], self._known[peer.id] = now + TRUSTED_S, True


async def _watch(context: SandboxContext, authorize: Authorize, *sides: GuardedStream) -> None:
    """Raise once the caller's key is no longer trusted, or the connection has long been silent."""
    while time.monotonic() < max(each.used_at for each in sides) + context.settings.idle_seconds:
        await asyncio.sleep(TRUSTED_S)
        try:
            await authorize()
        except ProxyError as error:
            raise ConnectionError(error.detail) from None
    raise TimeoutError


async def _relay(
    attachment: Attachment, wanted: m.Connect, caller: Stream, peer: PublicKey, authorize: Authorize
) -> None:
    context = attachment.context
    attempt = Attempt(context.session, Destination("localhost", wanted.port))
    attempt.caller, attempt.command = peer.id, next(iter(wanted.command), None)
    rule = "exec" if wanted.command else RULES[wanted.service]
    if wanted.service != "port" and not context.settings.allow_exec:
        refusal = ProxyError("policy_denied", "the supervisor has `allow_exec: false`", rule)
        await context.deny(attempt, refusal)
        raise refusal
    await context.gate.wait()
    stream = attachment.channel.open()
    stream.widen(WINDOW)
    with (
        GuardedStream(stream, context.gate, context.throttle, "bytes_received") as sandbox,
        GuardedStream(caller, context.gate, context.throttle, "bytes_sent") as outside,
    ):
        async with asyncio.timeout(HANDSHAKE_S):
            await (messages := MessageStream(sandbox)).send(wanted)
            answer = await messages.receive()
        if isinstance(answer, m.Declined):
            await context.deny(attempt, ProxyError(answer.code, answer.detail, rule))
            return await MessageStream(outside).send(answer)
        await context.allow(attempt, Allowed(rule))
        try:
            await MessageStream(outside).send(m.expect(m.Connected, answer))
            sides = Side(sandbox, messages.unread), Side(outside, b"")
            async with background(_watch(context, authorize, sandbox, outside)):
                return await Relay(*sides, attempt, context.throttle).run()
        finally:
            context.log.ended(attempt)
