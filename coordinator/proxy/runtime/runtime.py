"""Run a sandbox's fence, and give its traffic to the supervisor that owns it.

The runtime dials nothing outside the sandbox. Each of the agent's connections becomes a stream on
the channel of the owner that activated the fence. A frozen sandbox is safe, so it waits for its
next owner without a deadline, unless the operator has set a recovery window.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from coordinator import Fence, Fenced, InvalidInput, PublicKey, SigningKey
from coordinator.proxy.policy.hosts import as_ip
from coordinator.proxy.runtime.agent import Agent
from coordinator.proxy.runtime.hooks import RunEnded
from coordinator.proxy.runtime.inbound import InboundConnections
from coordinator.proxy.runtime.owner import ReplicaChannel
from coordinator.proxy.runtime.svids import read_token
from coordinator.proxy.wire import messages as m
from coordinator.proxy.wire.channel import PROTOCOL, Channel, ChannelStream
from coordinator.proxy.wire.identity import TlsIdentity
from coordinator.proxy.wire.sockets import listening
from coordinator.proxy.wire.streams import MessageStream, Stream, log
from coordinator.proxy.wire.tls import HANDSHAKE_S
from coordinator.tasks import background

MAX_REPLICA_CONNECTIONS = 128
MAX_UNPROVEN_CONNECTIONS = 64
PINGS_PER_SILENCE = 3
SVID_POLL_S = 1.0
HANDOVER_S = 0.25
"""How long a new owner waits for the last bytes from one that is still connected."""
_ENDS_THE_RUN = frozenset(
    ["revoked", "deleted", "restarted", "migrated", "workspace_deleted", "authority_revoked"]
)


class Runtime:
    def __init__(self, fence: Fence, key: SigningKey, agent: Agent) -> None:
        options = agent.options
        if not ((address := as_ip(options.proxy.host)) and address.is_loopback):
            raise InvalidInput("the agent's proxy asks for no password, so it must be on loopback")
        if own := {options.listen.port, options.proxy.port}.intersection(options.exposed):
            raise InvalidInput(f"port {min(own)} is the runtime's own, and cannot be exposed")
        self._agent, self._inbound = agent, InboundConnections(agent.connect)
        self._fence, self._identity, self._options = fence, TlsIdentity(key), options
        self._owner: ReplicaChannel | None = None
        self._thawed, self._freezes = False, 0
        self._give_up_at: float | None = None
        self._changed = asyncio.Event()
        self._unproven: dict[Stream, None] = {}

    async def serve(self, ready: Callable[[], object] = lambda: None) -> int:
        """Serve until the agent exits, and return its status, or raise `RunEnded`.

        Either runs the `end` hook, which a cancellation does not.
        """
        options = self._options
        await options.svid.start()
        try:
            async with (
                listening(options.listen, self._serve_replica, MAX_REPLICA_CONNECTIONS),
                background(self._run_hooks(), options.svid.run()),
            ):
                status = await self._agent.run(ready)
        except RunEnded:
            await options.hooks.run("end", self._fence.epoch)
            raise
        finally:
            await self._inbound.close()
        await options.hooks.run("end", self._fence.epoch)
        return status

    def suspend(self) -> None:
        """Freeze before the sandbox's memory is saved. Only a new epoch thaws it, however late."""
        self._drop_owner(self._owner)
        self._fence.suspend()
        self._give_up_at = None
        self._changed.set()

    def restore(self) -> None:
        self.suspend()
        self._fence.restore()

    async def _run_hooks(self) -> None:
        """Run the hooks one at a time. A freeze runs its hook even if it is already over."""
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

    def _drop_owner(self, replica: ReplicaChannel | None) -> None:
        """Disconnect and freeze, if `replica` is the current owner."""
        if replica is None or replica is not self._owner:
            return
        self._owner = None
        replica.lost.set()
        self._agent.use(None)
        if self._thawed:
            log.info("frozen at epoch %d", replica.epoch)
            self._fence.freeze()
            self._thawed, self._freezes = False, self._freezes + 1
            if self._options.window_s is not None:
                self._give_up_at = asyncio.get_running_loop().time() + self._options.window_s
            self._changed.set()

    async def _serve_replica(self, socket: Stream) -> None:
        """Strangers who connect and wait must not keep an owner out, so the oldest is dropped."""
        if len(self._unproven) >= MAX_UNPROVEN_CONNECTIONS:
            del self._unproven[oldest := next(iter(self._unproven))]
            oldest.close()
        self._unproven[socket] = None
        try:
            await self._serve_channel(socket)
        finally:
            self._unproven.pop(socket, None)

    async def _serve_channel(self, socket: Stream) -> None:
        transport, peer = await self._identity.answer(socket)
        if transport.protocol != PROTOCOL:
            why = "it is of another release, and does not speak"
            log.warning("refused replica %s: %s %s", peer.id, why, PROTOCOL)
            return
        replica = ReplicaChannel(Channel(transport, is_supervisor=False), socket)
        try:
            async with background(self._read(replica), self._watch_silence(replica)):
                await self._run_protocol(replica, MessageStream(replica.channel.open()), peer)
        finally:
            replica.channel.flush()
            self._drop_owner(replica)

    async def _read(self, replica: ReplicaChannel) -> None:
        async def on_stream(stream: ChannelStream) -> None:
            if replica is not self._owner:
                raise ConnectionError("it opened a stream, and is not the owner")
            self._inbound.start(replica, stream)

        try:
            await replica.channel.run(on_stream)
        finally:
            self._drop_owner(replica)  # before any connection learns that its stream has failed

    async def _run_protocol(
        self, replica: ReplicaChannel, messages: MessageStream, peer: PublicKey
    ) -> None:
        fence, ping_s = self._fence, self._options.silence_s / PINGS_PER_SILENCE
        try:
            async with asyncio.timeout(HANDSHAKE_S):
                await messages.send(m.Challenge(challenge=fence.challenge(), ping_s=ping_s))
                first = await messages.receive()
            if isinstance(first, m.Terminate):
                self._terminate(fence.terminate(first.termination))
                return
            if isinstance(first, m.Enrol):
                await messages.send(self._pod_token(peer))
                async with asyncio.timeout(HANDSHAKE_S):
                    await messages.receive()  # the controller hangs up once it has read that
                return
            attach = m.expect(m.Attach, first)
            with suppress(TimeoutError):
                async with asyncio.timeout(HANDOVER_S):
                    if self._owner is not None and self._thawed:
                        await self._owner.lost.wait()
            try:
                receipt = fence.accept(attach.grant, attach.proof, peer=peer)
            finally:
                if fence.frozen and fence.epoch > (self._owner.epoch if self._owner else 0):
                    self._drop_owner(self._owner)  # even if the epoch could not be saved
            self._drop_owner(self._owner)
            self._unproven.pop(replica.socket, None)
            self._owner, replica.epoch, svid = replica, fence.epoch, self._options.svid.current()
            attached = m.Attached(
                receipt=receipt,
                svid=svid,
                confines=self._agent.confines,
                confinement=self._agent.confinement,
                wants_roots=self._agent.wants_roots,
            )
            await messages.send(attached)
            activation = m.expect(m.ActivateFence, await self._next(replica, messages)).activation
            if replica is not self._owner:
                return
            fence.activate(activation)
        except (Fenced, InvalidInput) as error:
            log.warning("refused replica %s: %s", peer.id, error)
            await messages.send(m.Declined(code="no_owner", detail=str(error)))
            return
        log.info("thawed at epoch %d, owned by %s", replica.epoch, peer.id)
        self._thawed, self._give_up_at = True, None
        self._changed.set()
        replica.activated.set()
        self._agent.use(replica)
        if refusals := self._agent.connections.take_refusals():
            await messages.send(refusals)
        async with background(self._send_svids(messages, svid)):
            while not isinstance(message := await self._next(replica, messages), m.Detach):
                pass
            replica.has_detached = True
            if replica is self._owner:
                self._detach(replica, message.cause)

    async def _next(self, replica: ReplicaChannel, messages: MessageStream) -> m.ProxyMessage:
        while isinstance(message := await messages.receive(), m.Binaries | m.Environment):
            if replica is self._owner:
                self._agent.receive(message)
        return message

    def _detach(self, replica: ReplicaChannel, cause: str | None) -> None:
        self._drop_owner(replica)
        if cause == "suspended":
            self.suspend()
        elif cause in _ENDS_THE_RUN:
            self._agent.lose_authority(cause)

    def _terminate(self, cause: str) -> None:
        self._drop_owner(self._owner)
        self._agent.lose_authority(cause)

    async def _watch_silence(self, replica: ReplicaChannel) -> None:
        """Raise if the replica is replaced or silent. It pings only while it holds a lease."""
        loop, silence_s = asyncio.get_running_loop(), self._options.silence_s
        while not replica.lost.is_set() and loop.time() < replica.channel.last_read_at + silence_s:
            with suppress(TimeoutError):
                async with asyncio.timeout_at(replica.channel.last_read_at + silence_s):
                    await replica.lost.wait()
        raise ConnectionError("the replica is silent, or has been replaced")

    def _pod_token(self, peer: PublicKey) -> m.PodToken:
        options = self._options
        if peer not in options.controllers or options.token_file is None:
            raise Fenced("this runtime was not started with that key as its --controller")
        if not (token := read_token(options.token_file)):
            raise InvalidInput(f"the runtime cannot read its token, {options.token_file}")
        return m.PodToken(token=token)

    async def _send_svids(self, messages: MessageStream, sent: str | None) -> None:
        while self._options.svid.may_change:
            await asyncio.sleep(SVID_POLL_S)
            if (svid := self._options.svid.current()) != sent:
                await messages.send(m.Svid(svid=(sent := svid)))
