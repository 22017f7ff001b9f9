"""One session's channel to its runtime, and the connections that come over it."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

from coordinator import Fenced, Session, Terms
from coordinator.proxy.refusals import Refusal
from coordinator.proxy.supervisor.connection import Connection
from coordinator.proxy.supervisor.context import Context
from coordinator.proxy.supervisor.sharing import Share
from coordinator.proxy.wire import messages as m
from coordinator.proxy.wire.channel import Channel, Stream
from coordinator.proxy.wire.streams import GONE, Messages, Tasks
from coordinator.tasks import background

MakeContext = Callable[[Terms, Callable[[], str | None]], Awaitable[Context]]

FAREWELL_S = 0.5
REVISION_S = 5.0
"""How long a new connection waits for a revision to be loaded."""


class Attachment:
    def __init__(self, session: Session, channel: Channel, share: Share, make: MakeContext) -> None:
        self._session, self._channel, self._share, self._make = session, channel, share, make
        self._control: asyncio.Future[Stream] = asyncio.get_running_loop().create_future()
        self._context: Context | None = None
        self._loaded = asyncio.Event()
        self._connections = Tasks()
        self._svid: str | None = None

    async def run(self) -> None:
        """Until the session ends, or the channel does with one of `GONE`."""
        # The channel outlives the session by a moment, to say why that ended.
        running = asyncio.create_task(self._channel.run(self._on_stream, self._share.turn))
        try:
            async with background(_outcome_of(running)):
                await self._attach(Messages(await asyncio.shield(self._control)))
        finally:
            self._context = None
            self._connections.cancel()
            try:
                with suppress(*GONE):
                    async with asyncio.timeout(FAREWELL_S):
                        if self._control.done():
                            await Messages(self._control.result()).send(
                                m.Farewell(cause=self._session.cause)
                            )
                            await asyncio.shield(running)
            finally:
                running.cancel()
                await asyncio.gather(running, self._connections.finish(), return_exceptions=True)

    async def _attach(self, messages: Messages) -> None:
        session, hello = self._session, m.expect(m.Challenge, await messages.receive())
        context = await self._make(session.terms, lambda: self._svid)
        await messages.send(
            m.Attach(grant=session.grant or "", proof=session.prove(hello.challenge))
        )
        attached = m.expect(m.Attached, await messages.receive())
        self._svid = attached.svid
        activation = await session.activate(attached.receipt)
        self._use(context)
        await messages.send(m.Activate(activation=activation or ""))
        async with background(self._ping(hello.ping_s), self._listen(messages)):
            async for terms in session.revisions():
                self._context = None
                self._connections.cancel()
                context = await self._make(terms, lambda: self._svid)
                session.acknowledge(terms)
                self._use(context)

    def _use(self, context: Context) -> None:
        self._context = context
        self._loaded.set()
        self._loaded.clear()

    async def _ping(self, every_s: float) -> None:
        while True:
            await asyncio.sleep(every_s)
            with suppress(Fenced):
                self._session.check()
                self._channel.ping()
            if self._context is not None:
                self._context.vault.forget_expired()

    async def _listen(self, messages: Messages) -> None:
        while True:
            if isinstance(message := await messages.receive(), m.Svid):
                self._svid = message.svid
            await self._share.turn()

    async def _on_stream(self, stream: Stream) -> None:
        if not self._control.done():
            self._control.set_result(stream)
            return
        await self._share.spend("requests")  # the channel waits, so no flood of streams piles up
        stream.on_reset = self._connections.start(self._serve, stream).cancel

    async def _serve(self, stream: Stream) -> None:
        with suppress(Fenced):
            if context := await self._usable_context():
                await Connection(context, stream).serve()
            else:
                await stream.send(Refusal("no_owner", "the supervisor may not act now").response())
                await stream.send_eof()

    async def _usable_context(self) -> Context | None:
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
