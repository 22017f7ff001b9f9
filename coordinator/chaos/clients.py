"""The authorities and the operator of a run. Every call that they make goes into the history."""

from collections.abc import AsyncIterator, Awaitable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Any

from coordinator.chaos.checker.history import Call, History, SandboxRef, Status
from coordinator.chaos.tenants import WORKSPACES, Tenants, templates
from coordinator.clock import Clock
from coordinator.errors import OutcomeUnknown, Refused, Unavailable, WaitTimedOut
from coordinator.protocol.keys import SigningKey
from coordinator.protocol.replies import SandboxStatus
from coordinator.sdk.authority import DEFAULT_TIMEOUT_S, Authority
from coordinator.sdk.operator import Operator
from coordinator.transport.connection import Connection


def to_status(status: SandboxStatus) -> Status:
    shown = status.phase.value, status.epoch, status.owner_id, status.policy_revision
    return Status(status.generation, *shown)


class Clients:
    def __init__(
        self,
        connection: Connection,
        tenants: Tenants,
        operator: SigningKey,
        history: History,
        clock: Clock,
    ) -> None:
        """`clock` timestamps the history. The SDKs use the connection's own clock."""
        self.connection, self.tenants = connection, tenants
        self.history, self.clock = history, clock
        self.operator = Operator(connection, operator, DEFAULT_TIMEOUT_S)
        self._operator_id = operator.public.id
        self.authorities = {
            key: Authority([connection], key, WORKSPACES[0], DEFAULT_TIMEOUT_S)
            for key in (*tenants.authorities.values(), tenants.spare)
        }

    @asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        async with AsyncExitStack() as exits:
            await exits.enter_async_context(self.operator._channel.open())
            for authority in self.authorities.values():
                await exits.enter_async_context(authority._cells.open())
            yield

    async def ask(self, key: SigningKey, kind: str, sandbox: SandboxRef, **fields: Any) -> Call:
        generation = fields.get("generation")
        call = Call(kind, key.public.id, self.clock.now(), sandbox=sandbox, target=generation)
        call.command_id, call.auth_epoch = fields.get("command_id"), fields.get("auth_epoch")
        method = getattr(self.authorities[key], kind)
        await self._record(call, method(sandbox.id, workspace=sandbox.workspace, **fields))
        if kind == "revoke" and generation is None:
            # The answer to a repeat may show a later generation, which it has spared.
            stopped = call.status if call.status and call.status.phase == "stopped" else None
            call.target = stopped.generation if stopped else "an earlier generation"
        return call

    async def operate(self, kind: str, *target: str, **options: Any) -> Call:
        call = Call(kind, self._operator_id, self.clock.now(), target=next(iter(target), None))
        return await self._record(call, getattr(self.operator, kind)(*target, **options))

    async def change_workspace(self, key: SigningKey, kind: str, workspace: str) -> Call:
        call = Call(kind, key.public.id, self.clock.now(), target=workspace)
        return await self._record(call, getattr(self.authorities[key], kind)(workspace))

    async def allow_templates(self) -> None:
        with suppress(Refused, Unavailable):
            await self.operator._channel.call(templates())

    async def _record(self, call: Call, answer: Awaitable[object]) -> Call:
        self.history.calls.append(call)  # as unknown, in case it is cancelled
        try:
            result = await answer
        except Refused as refusal:
            call.outcome, call.reason = "refused", refusal.reason
        except Unavailable as error:
            call.outcome = "unknown" if isinstance(error, OutcomeUnknown) else "unsent"
        except WaitTimedOut:
            call.outcome = "unknown"
        else:
            call.outcome = "ok"
            call.status = to_status(result) if isinstance(result, SandboxStatus) else None
        finally:
            call.ended = self.clock.now()
        return call
