"""Get ready for a sandbox that is about to move to this replica."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass

from coordinator.clock import Clock
from coordinator.protocol.directives import Prepare
from coordinator.protocol.keys import PublicKey, SigningKey
from coordinator.sdk.replica.handlers import log
from coordinator.sdk.replica.policies import PolicyCache, Terms
from coordinator.sdk.replica.session_table import SessionTable

HEARTBEATS_ALLOWED = 2 / 3
"""After this long the replica reports that it is ready, however far it has got."""


@dataclass(frozen=True)
class Upcoming:
    """A sandbox that will probably move here. It gives no authority, and may never come."""

    workspace: str
    sandbox: str
    generation: str
    terms: Terms
    runtime_address: str | None
    runtime_key: PublicKey | None
    key: SigningKey


Preparer = Callable[[Upcoming], Awaitable[object]]


class Preparations:
    def __init__(
        self, clock: Clock, policies: PolicyCache, apply_changes: Callable[[], None]
    ) -> None:
        self._clock, self._policies, self._apply_changes = clock, policies, apply_changes
        self.preparer: Preparer | None = None
        self._waiting = asyncio.Queue[tuple[SessionTable, Prepare]]()

    def add(self, table: SessionTable, directive: Prepare) -> None:
        self._waiting.put_nowait((table, directive))

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            while True:
                group.create_task(self._prepare_and_report(*await self._waiting.get()))

    async def _prepare_and_report(self, table: SessionTable, directive: Prepare) -> None:
        try:
            with suppress(TimeoutError):
                async with self._clock.timeout(HEARTBEATS_ALLOWED * table.heartbeat_s):
                    await self._prepare(table, directive)
        except Exception:
            log.exception("preparing for sandbox %r failed; it moves anyway", directive.sandbox)
        table.prepared(directive)
        self._apply_changes()

    async def _prepare(self, table: SessionTable, about: Prepare) -> None:
        def ask_the_cell() -> None:
            table.ask_for_policy(about)
            self._apply_changes()

        while not (terms := await self._policies.terms(about.revision, about.labels, ask_the_cell)):
            pass
        if self.preparer is not None:
            runtime = (
                about.runtime_address,
                PublicKey(about.runtime_key) if about.runtime_key else None,
            )
            await self.preparer(Upcoming(*about.key, about.generation, terms, *runtime, table.key))
