"""Let an authority, or the API on its behalf, connect to a port inside one of its sandboxes.

The caller proves its key in the TLS handshake, and the credential service says from the log whose
key that is. Until the caller is told `Connected` it has sent nothing, so it can safely try again.
"""

import asyncio
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import partial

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

MAX_CONNECTIONS = 4096
WINDOW = 128 * 1024
TRUSTED_S = 5.0
"""How long the service's word about a caller is used."""
CALLERS_KEPT = 4096
STRANGERS_EVERY_S = 0.05
"""After it has refused a key, the replica waits this long before it asks about another new one."""
RULE = "inbound"


class Inbound:
    def __init__(self, attachments: Mapping[tuple[str, str], Attachment]) -> None:
        self._attachments = attachments
        self.key: SigningKey | None = None
        """The replica's key, once it has had a session."""
        self._trusted_until = LRUCache[tuple[str, str], float](CALLERS_KEPT)
        self._one_stranger = asyncio.Lock()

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
                    await self._authorize(context, peer)
                    await context.wait_to_start()
                with context.session.busy(), context.throttle.room() as room:
                    await room.take(CONNECTION_BYTES, connections=1)
                    await context.throttle.spend("requests")
                    await _relay(attachment, wanted, caller)
        except ProxyError as error:
            await MessageStream(caller).send(m.Declined(code=error.code, detail=error.detail))

    async def _authorize(self, context: SandboxContext, peer: PublicKey) -> None:
        """Anyone can make a key, so those that were never trusted are checked one at a time."""
        subject = peer.id, context.session.workspace

        async def ask_unless_known() -> None:
            if (now := time.monotonic()) >= self._trusted_until.get(subject, 0):
                await context.credentials.require_caller(peer)
                self._trusted_until[subject] = now + TRUSTED_S

        if subject in self._trusted_until:
            return await ask_unless_known()
        async with self._one_stranger:
            try:
                return await ask_unless_known()
            except ProxyError:
                await asyncio.sleep(STRANGERS_EVERY_S)
                raise


async def _relay(attachment: Attachment, wanted: m.Connect, caller: Stream) -> None:
    context = attachment.context
    attempt = Attempt(context.session, Destination("localhost", wanted.port))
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
            await context.deny(attempt, ProxyError(answer.code, answer.detail, RULE))
            return await MessageStream(outside).send(answer)
        await context.allow(attempt, Allowed(RULE))
        try:
            await MessageStream(outside).send(m.Connected())
            sides = Side(sandbox, messages.unread), Side(outside, b"")
            return await Relay(*sides, attempt, context.throttle).run()
        finally:
            context.log.ended(attempt)
