"""One sandbox's runtime.

It parses nothing that the agent sends, and dials nobody. Each of the agent's connections becomes a
stream on the channel of the owner that the fence has thawed for. With no such owner the agent gets
a 503. A frozen sandbox is safe, so it waits for its next owner without a deadline, unless the
operator has set a recovery window.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from anyio import BrokenResourceError
from anyio.abc import ByteStream

from coordinator import Fence, Fenced, InvalidInput, PublicKey, SigningKey
from coordinator.files import read_limited
from coordinator.proxy.policy.hosts import Destination, as_ip
from coordinator.proxy.refusals import Refusal
from coordinator.proxy.runtime.hooks import Hooks, RunEnded
from coordinator.proxy.wire import messages as m
from coordinator.proxy.wire.channel import MAX_STREAMS, Channel
from coordinator.proxy.wire.streams import Messages, half_close, listening, log
from coordinator.proxy.wire.tls import HANDSHAKE_S, Identity
from coordinator.tasks import background

MAX_REPLICA_CONNECTIONS = 32
MAX_AGENT_CONNECTIONS = MAX_STREAMS // 2
PINGS_PER_SILENCE = 3
SVID_POLL_S = 1.0
LINGER_S = 1.0
"""Closing a socket with unread bytes resets it, which could destroy an answer on its way."""

_NO_OWNER = Refusal("no_owner", "no supervisor owns this sandbox at the moment").response()


@dataclass(frozen=True)
class Options:
    listen: Destination
    proxy: Destination
    hooks: Hooks = field(default_factory=Hooks)
    silence_s: float = 10.0
    window_s: float | None = None
    svid_file: Path | None = None


@dataclass(eq=False)
class _Link:
    channel: Channel
    epoch: int = 0
    lost: asyncio.Event = field(default_factory=asyncio.Event)


class Runtime:
    def __init__(self, fence: Fence, key: SigningKey, options: Options) -> None:
        if not ((address := as_ip(options.proxy.host)) and address.is_loopback):
            raise InvalidInput("the agent's proxy asks for no password, so it must be on loopback")
        self._fence, self._identity, self._options = fence, Identity(key), options
        self._link: _Link | None = None
        self._thawed, self._freezes = False, 0
        self._give_up_at: float | None = None
        self._changed = asyncio.Event()

    async def serve(self, ready: Callable[[], object] = lambda: None) -> None:
        """Until it is cancelled, or raises `RunEnded` after the operator's last hook."""
        options = self._options
        try:
            async with (
                listening(options.listen, self._serve_replica, MAX_REPLICA_CONNECTIONS),
                listening(options.proxy, self._serve_agent, MAX_AGENT_CONNECTIONS),
            ):
                ready()
                await self._run_hooks()
        except RunEnded:
            await options.hooks.run("end", self._fence.epoch)
            raise

    def suspend(self) -> None:
        """Before the sandbox's memory is saved. Only a new epoch thaws it, however late."""
        self._lose(self._link)
        self._fence.suspend()
        self._give_up_at = None
        self._changed.set()

    def restore(self) -> None:
        self.suspend()
        self._fence.restore()

    async def _run_hooks(self) -> None:
        """One at a time, and a freeze is never skipped for being over already."""
        hooks, running, freezes = self._options.hooks, False, 0
        while True:
            self._changed.clear()
            if running and freezes != self._freezes:
                running = False
                await hooks.run("freeze", self._fence.epoch)
            elif self._thawed and not running:
                running, freezes = True, self._freezes
                await hooks.run("thaw", self._fence.epoch)
            else:
                with suppress(TimeoutError):
                    async with asyncio.timeout_at(self._give_up_at):
                        await self._changed.wait()
                if not self._changed.is_set():
                    raise RunEnded(f"no owner came within {self._options.window_s:g} s")

    def _lose(self, link: _Link | None) -> None:
        if link is None or link is not self._link:
            return
        self._link = None
        link.lost.set()
        if self._thawed:
            log.info("frozen at epoch %d", link.epoch)
            self._fence.freeze()
            self._thawed, self._freezes = False, self._freezes + 1
            if self._options.window_s is not None:
                self._give_up_at = asyncio.get_running_loop().time() + self._options.window_s
            self._changed.set()

    async def _serve_replica(self, socket: ByteStream) -> None:
        transport, peer = await self._identity.answer(socket)
        link = _Link(Channel(transport, opens=True))
        try:
            async with background(link.channel.run(), self._watch(link)):
                await self._converse(link, Messages(link.channel.open()), peer)
        finally:
            self._lose(link)

    async def _converse(self, link: _Link, messages: Messages, peer: PublicKey) -> None:
        fence, ping_s = self._fence, self._options.silence_s / PINGS_PER_SILENCE
        try:
            async with asyncio.timeout(HANDSHAKE_S):
                await messages.send(m.Challenge(challenge=fence.challenge(), ping_s=ping_s))
                attach = m.expect(m.Attach, await messages.receive())
            try:
                receipt = fence.accept(attach.grant, attach.proof, peer=peer)
            finally:
                if fence.frozen and fence.epoch > (self._link.epoch if self._link else 0):
                    self._lose(self._link)  # even if the epoch could not be saved
            self._lose(self._link)
            self._link, link.epoch, svid = link, fence.epoch, self._svid()
            await messages.send(m.Attached(receipt=receipt, svid=svid))
            activation = m.expect(m.Activate, await messages.receive()).activation
            if link is not self._link:
                return
            fence.activate(activation)
        except (Fenced, InvalidInput) as refusal:
            log.warning("refused replica %s: %s", peer.id, refusal)
            await messages.send(m.Declined(code="no_owner", detail=str(refusal)))
            return
        log.info("thawed at epoch %d, owned by %s", link.epoch, peer.id)
        self._thawed, self._give_up_at = True, None
        self._changed.set()
        async with background(self._pass_on_svids(messages, svid)):
            while not isinstance(farewell := await messages.receive(), m.Farewell):
                pass  # from a later release
        if farewell.cause == "suspended" and link is self._link:
            self.suspend()

    async def _watch(self, link: _Link) -> None:
        """An owner pings only while it may act, so one that is paused or cut off falls silent."""
        loop, silence_s = asyncio.get_running_loop(), self._options.silence_s
        while not link.lost.is_set() and loop.time() < link.channel.heard_at + silence_s:
            with suppress(TimeoutError):
                async with asyncio.timeout_at(link.channel.heard_at + silence_s):
                    await link.lost.wait()
        raise ConnectionError("the replica is silent, or has been replaced")

    def _svid(self) -> str | None:
        with suppress(InvalidInput, UnicodeDecodeError):  # its issuer may not have written it yet
            if file := self._options.svid_file:
                return read_limited(file, m.MAX_TOKEN_CHARS, "the SVID").decode().strip()
        return None

    async def _pass_on_svids(self, messages: Messages, sent: str | None) -> None:
        while self._options.svid_file:
            await asyncio.sleep(SVID_POLL_S)
            if (svid := self._svid()) != sent:
                await messages.send(m.Svid(svid=(sent := svid)))

    async def _serve_agent(self, agent: ByteStream) -> None:
        if self._link is None or not self._thawed:
            await agent.send(_NO_OWNER)
            await half_close(agent)
            async with asyncio.timeout(LINGER_S):
                await _discard(agent)
            return
        link, uploaded = self._link, asyncio.Event()

        async def forward(source: ByteStream, sink: ByteStream) -> None:
            async for chunk in source:
                if link is not self._link:
                    raise ConnectionError("the owner has changed")
                await sink.send(chunk)
            await half_close(sink)

        async def upload() -> None:
            try:
                await forward(agent, stream)
            except BrokenResourceError:
                if not stream.closed.is_set():
                    raise
                await _discard(agent)
            uploaded.set()

        async def stop_when_lost() -> None:
            await link.lost.wait()
            raise ConnectionError("the owner has gone")

        async with link.channel.open() as stream, background(upload(), stop_when_lost()):
            await forward(stream, agent)
            await stream.closed.wait()
            async with asyncio.timeout(LINGER_S):
                await uploaded.wait()


async def _discard(stream: ByteStream) -> None:
    async for _ in stream:
        pass
