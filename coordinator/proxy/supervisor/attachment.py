"""Attach one session to its runtime, and serve the connections that come over its channel."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

from coordinator import Fenced, Terms
from coordinator.proxy.errors import ProxyError
from coordinator.proxy.policy.rules import Policy
from coordinator.proxy.supervisor.confined import ConfinedRuntime
from coordinator.proxy.supervisor.connection import AgentConnection
from coordinator.proxy.supervisor.context import SandboxContext
from coordinator.proxy.supervisor.decision_log import Attempt
from coordinator.proxy.supervisor.service_probe import ServiceProbe
from coordinator.proxy.wire import messages as m
from coordinator.proxy.wire.channel import Channel, ChannelStream
from coordinator.proxy.wire.streams import ConnectionTasks, MessageStream
from coordinator.tasks import background

LoadPolicy = Callable[[Terms], Awaitable[Policy | None]]

DETACH_S = 0.5
ROOTS_EVERY_S, ROOTS_RETRY_S = 600.0, 1.0
LONGEST_PING_S = 4.0
PING_TICK_S = 0.25
PINGS_UNANSWERED = 3
"""After this many, the runtime counts as lost."""


class Rejected(Exception):
    """The sandbox's policy is invalid, or has a rule that cannot be enforced."""


class Attachment:
    def __init__(
        self, context: SandboxContext, channel: Channel, load: LoadPolicy, service: ServiceProbe
    ) -> None:
        self.context, self.channel, self._load, self._service = context, channel, load, service
        self._session, self._throttle = context.session, context.throttle
        self._control: asyncio.Future[ChannelStream] = asyncio.get_running_loop().create_future()
        self.connections = ConnectionTasks()
        self._unaccepted: set[ChannelStream] = set()
        self._confined: ConfinedRuntime | None = None

    async def run(self) -> None:
        """Run until the session ends, or the channel fails with an `OSError`."""
        # The channel stays open briefly after the session, to tell the runtime why it ended.
        running = asyncio.create_task(self.channel.run(self._on_stream, self._throttle.wait_turn))
        try:
            async with background(_outcome_of(running)):
                await self._attach(MessageStream(await asyncio.shield(self._control)))
        finally:
            for stream in self._unaccepted:
                stream.was_reset()  # with no word to the runtime, which keeps it for the next owner
            self.connections.cancel()
            self.context.close()
            try:
                with suppress(OSError):
                    async with asyncio.timeout(DETACH_S):
                        if self._control.done():
                            detach = m.Detach(cause=self._session.cause)
                            await MessageStream(self._control.result()).send(detach)
                            await asyncio.shield(running)
            finally:
                running.cancel()
                await asyncio.gather(running, self.connections.finish(), return_exceptions=True)

    async def _attach(self, messages: MessageStream) -> None:
        session, context = self._session, self.context
        hello = m.expect(m.Challenge, await messages.receive())
        proof = session.prove(hello.challenge)
        await messages.send(m.Attach(grant=session.grant or "", proof=proof))
        attached = m.expect(m.Attached, await messages.receive())
        context.svid = attached.svid
        if attached.confines:
            self._confined = ConfinedRuntime(context, attached.confinement)
        await self._adopt(context.policy, messages)
        activation = await session.activate(attached.receipt, message=self._problem())
        await messages.send(m.ActivateFence(activation=activation or ""))
        context.gate.reopen()
        duties = [self._ping(hello.ping_s), self._listen(messages), self._tell_moves()]
        duties += [self._send_roots(messages)] if attached.wants_roots else []
        async with background(*duties):
            async for terms in session.revisions():
                await self._adopt(policy := await self._load(terms), messages)
                await context.revise(terms, policy)
                session.explain(self._problem())

    async def _adopt(self, policy: Policy | None, messages: MessageStream) -> None:
        """Raise `Rejected` unless all of the policy can be enforced with this runtime."""
        if policy is None:
            return
        for problem in policy.problems(self._confined is not None).values():
            raise Rejected(f"the policy cannot be enforced: {problem}")
        if self._confined is not None:
            if objection := self._confined.objection(policy):
                raise Rejected(objection)
            await messages.send(m.Binaries(paths=policy.binaries.exact))

    def _problem(self) -> str | None:
        problem = self._service.problem
        return problem if problem and self.context.needs_credential_service else None

    async def _ping(self, every_s: float) -> None:
        loop, every_s = asyncio.get_running_loop(), min(every_s, LONGEST_PING_S)
        while True:
            # Sessions wake together, which costs a third of what waking for each would.
            await asyncio.sleep(every_s - (loop.time() + every_s) % min(PING_TICK_S, every_s / 2))
            if self.channel.pings_unanswered >= PINGS_UNANSWERED:
                raise ConnectionError(f"it has not answered {PINGS_UNANSWERED} pings")
            if self.context.gate.is_open():
                self.channel.ping()
            self.context.forget_expired()
            self._session.explain(self._problem())

    async def _send_roots(self, messages: MessageStream) -> None:
        while True:
            try:
                await messages.send(await self.context.credentials.environment())
            except (ProxyError, Fenced):  # the session's message names a failing service
                await asyncio.sleep(ROOTS_RETRY_S)
            else:
                await asyncio.sleep(ROOTS_EVERY_S)

    async def _tell_moves(self) -> None:
        async for _ in self._session.moves():
            for watcher in self.context.move_watchers:
                watcher.set()

    async def _listen(self, messages: MessageStream) -> None:
        context = self.context
        while True:
            match await messages.receive():
                case m.Svid(svid=svid):
                    context.svid = svid
                case m.Refusals() as refusals:
                    context.log.refused_by_runtime(self._session, refusals)
                    await context.pay_for_a_record(Attempt(self._session, None))
            await self._throttle.wait_turn()

    async def _on_stream(self, stream: ChannelStream) -> None:
        if not self._control.done():
            self._control.set_result(stream)
            return
        # The channel reads nothing during this wait, so streams cannot pile up.
        await self._throttle.spend("requests")
        self._unaccepted.add(stream)
        task = self.connections.start(self._serve, stream)
        task.add_done_callback(lambda _: self._unaccepted.discard(stream))
        stream.on_reset = task.cancel

    async def _serve(self, stream: ChannelStream) -> None:
        await self.context.wait_to_start()
        self._unaccepted.discard(stream)
        stream.accept()
        with suppress(Fenced):
            if self._confined is None:
                await AgentConnection(self.context, stream).serve()
            else:
                await self._confined.serve(stream)


async def _outcome_of(task: asyncio.Task[None]) -> None:
    await asyncio.shield(task)
