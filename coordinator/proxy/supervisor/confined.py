"""Serve a runtime that runs the agent itself: its connections, its lookups and its start."""

import asyncio

import msgspec

from coordinator.proxy.errors import ProxyError
from coordinator.proxy.policy.hosts import Destination, canonical_host
from coordinator.proxy.policy.rules import Policy
from coordinator.proxy.supervisor.connection import AgentConnection
from coordinator.proxy.supervisor.context import SandboxContext
from coordinator.proxy.supervisor.decision_log import DNS_PORT, Attempt
from coordinator.proxy.supervisor.revisions import NO_POLICY
from coordinator.proxy.wire import messages as m
from coordinator.proxy.wire.streams import MessageStream, Stream

FIRST_MESSAGE_S = 10.0
MAX_INCOMPLETE = 32
"""How many streams may be in the middle of their first message, each with a buffer."""
FIXED = (
    "filesystem_policy, landlock and process are fixed once the agent has started; "
    "put them back, or restart the sandbox"
)


class ConfinedRuntime:
    def __init__(self, context: SandboxContext, confinement: m.Confinement | None) -> None:
        self._context, self._confinement = context, confinement
        self._reading = asyncio.Semaphore(MAX_INCOMPLETE)

    def objection(self, policy: Policy) -> str | None:
        return None if self._confinement in (None, policy.confinement) else FIXED

    async def serve(self, stream: Stream) -> None:
        messages = MessageStream(stream)
        async with asyncio.timeout(FIRST_MESSAGE_S), self._reading:
            first = await messages.receive()
        if isinstance(first, m.Opened):
            opened = m.Opened(program=await self._as_pinned(first.program), pid=first.pid)
            await AgentConnection(self._context, stream, opened, messages.unread).serve()
            return
        try:
            if isinstance(first, m.Starting):
                await messages.send(await self._start())
            else:
                await messages.send(await self._look_up(m.expect(m.Lookup, first)))
        except ProxyError as error:
            await messages.send(m.Declined(code=error.code, detail=error.detail))
        stream.write_eof()

    async def _as_pinned(self, program: m.Program) -> m.Program:
        """Hold each path that the policy lists against the log, which outlasts the runtime.

        A pattern needs no such pin, since wherever it allows a changed file it allows a new one.
        """
        context = self._context
        listed = context.policy.binaries.exact if context.policy else ()
        hashes = dict(zip(program.names, map(bytes.fromhex, program.hashes), strict=False))
        for name in (each for each in program.names if each in listed):
            if name not in hashes or not await context.session.pin_program(name, hashes[name]):
                doubt = f"{name} has changed since its first use, or there is no room to pin it"
                return m.Program(program.path, program.sha256, doubt=doubt)
        return program

    async def _start(self) -> m.Environment:
        context = self._context
        environment = await context.credentials.environment()
        await context.gate.wait()
        if context.policy is None:
            raise ProxyError("policy_denied", NO_POLICY)
        self._confinement = context.policy.confinement
        return msgspec.structs.replace(environment, confinement=self._confinement)

    async def _look_up(self, lookup: m.Lookup) -> m.Connected:
        context, policy = self._context, self._context.policy
        try:
            host = canonical_host(lookup.host)
        except ValueError as error:
            raise ProxyError("malformed_request", str(error)) from None
        if policy is not None:
            may_allow = await context.throttle.decide(policy.may_allow, host, lookup.is_guess)
            if may_allow:
                return m.Connected()
        refusal = ProxyError(
            "policy_denied", f"no endpoint has the host {host}, so it has no address"
        )
        if not lookup.is_guess:
            await context.deny(Attempt(context.session, Destination(host, DNS_PORT)), refusal)
        raise refusal
