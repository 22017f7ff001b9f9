"""Attach one session to its runtime, and serve the connections that come over its channel."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

from coordinator import Fenced, Session, Terms
from coordinator.proxy.errors import ProxyError
from coordinator.proxy.supervisor.connection import AgentConnection
from coordinator.proxy.supervisor.context import SandboxContext
from coordinator.proxy.supervisor.service_probe import ServiceProbe
from coordinator.proxy.supervisor.throttle import Throttle
from coordinator.proxy.wire import messages as m
from coordinator.proxy.wire.channel import Channel, ChannelStream
from coordinator.proxy.wire.streams import ConnectionTasks, MessageStream
from coordinator.tasks import background

MakeContext = Callable[[Terms, Callable[[], str | None]], Awaitable[SandboxContext]]

DETACH_S = 0.5
REVISION_S = 5.0
"""How long a new connection waits for a revision to be loaded."""
LONGEST_PING_S = 4.0
PING_TICK_S = 0.25
PINGS_UNANSWERED = 3
"""After this many, the runtime counts as lost."""


class Attachment:
    def __init__(
        self,
        session: Session,
        channel: Channel,
        throttle: Throttle,
        make_context: MakeContext,
        service: ServiceProbe,
    ) -> None:
        self._session, self._channel, self._service = session, channel, service
        self._throttle, self._make_context = throttle, make_context
        self._control: asyncio.Future[ChannelStream] = asyncio.get_running_loop().create_future()
        self._context: SandboxContext | None = None
        self._loaded = asyncio.Event()
        self._connections = ConnectionTasks()
        self._svid: str | None = None

    async def run(self) -> None:
        """Run until the session ends, or the channel fails with an `OSError`."""
        # The channel stays open briefly after the session, to tell the runtime why it ended.
        running = asyncio.create_task(self._channel.run(self._on_stream, self._throttle.wait_turn))
        try:
            async with background(_outcome_of(running)):
                await self._attach(MessageStream(await asyncio.shield(self._control)))
        finally:
            self._drop_context()
            try:
                with suppress(OSError):
                    async with asyncio.timeout(DETACH_S):
                        if self._control.done():
                            detach = m.Detach(cause=self._session.cause)
                            await MessageStream(self._control.result()).send(detach)
                            await asyncio.shield(running)
            finally:
                running.cancel()
                await asyncio.gather(running, self._connections.finish(), return_exceptions=True)

    async def _attach(self, messages: MessageStream) -> None:
        session, hello = self._session, m.expect(m.Challenge, await messages.receive())
        context = await self._make_context(session.terms, lambda: self._svid)
        proof = session.prove(hello.challenge)
        await messages.send(m.Attach(grant=session.grant or "", proof=proof))
        attached = m.expect(m.Attached, await messages.receive())
        self._svid = attached.svid
        activation = await session.activate(attached.receipt, message=self._problem(context))
        self._use(context)
        await messages.send(m.ActivateFence(activation=activation or ""))
        async with background(self._ping(hello.ping_s), self._receive_svids(messages)):
            async for terms in session.revisions():
                self._drop_context()
                context = await self._make_context(terms, lambda: self._svid)
                session.explain(self._problem(context))
                session.acknowledge(terms)
                self._use(context)

    def _use(self, context: SandboxContext) -> None:
        self._context = context
        self._loaded.set()
        self._loaded.clear()

    def _drop_context(self) -> None:
        context, self._context = self._context, None
        self._connections.cancel()
        if context is not None:
            context.close()

    def _problem(self, context: SandboxContext) -> str | None:
        problem = self._service.problem
        return problem if problem and context.needs_credential_service else None

    async def _ping(self, every_s: float) -> None:
        loop, every_s = asyncio.get_running_loop(), min(every_s, LONGEST_PING_S)
        while True:
            # Sessions wake together, which costs a third of what waking for each would.
            await asyncio.sleep(every_s - (loop.time() + every_s) % min(PING_TICK_S, every_s / 2))
            if self._channel.pings_unanswered >= PINGS_UNANSWERED:
                raise ConnectionError(f"it has not answered {PINGS_UNANSWERED} pings")
            with suppress(Fenced):
                self._session.check()
                self._channel.ping()
            if self._context is not None:
                self._context.forget_expired()
                self._session.explain(self._problem(self._context))

    async def _receive_svids(self, messages: MessageStream) -> None:
        while True:
            if isinstance(message := await messages.receive(), m.Svid):
                self._svid = message.svid
            await self._throttle.wait_turn()

    async def _on_stream(self, stream: ChannelStream) -> None:
        if not self._control.done():
            self._control.set_result(stream)
            return
        # The channel reads nothing during this wait, so streams cannot pile up.
        await self._throttle.spend("requests")
        stream.on_reset = self._connections.start(self._serve, stream).cancel

    async def _serve(self, stream: ChannelStream) -> None:
        with suppress(Fenced):
            if context := await self._usable_context():
                await AgentConnection(context, stream).serve()
            else:
                error = ProxyError("no_owner", "the supervisor may not act now")
                await stream.send(error.response())
                stream.write_eof()

    async def _usable_context(self) -> SandboxContext | None:
        with suppress(TimeoutError):
            async with asyncio.timeout(REVISION_S):
                while True:
                    with suppress(Fenced):
                        if self._context is not None:
                            self._context.check()
                            return self._context
                    await self._loaded.wait()
        return None


async def _outcome_of(task: asyncio.Task[None]) -> None:
    await asyncio.shield(task)
