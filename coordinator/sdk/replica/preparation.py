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
REST_RATIO = 4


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
        self._last_due_at = 0.0
        self._waiting = asyncio.Queue[tuple[SessionTable, Prepare, float]]()
        """Each with the time by which it must be reported."""

    def add(self, table: SessionTable, directive: Prepare) -> None:
        due_at = self._clock.now() + HEARTBEATS_ALLOWED * table.heartbeat_s
        self._waiting.put_nowait((table, directive, due_at))
        self._last_due_at = due_at

    async def run(self) -> None:
        """Start one at a time, and rest in between for as long as the queue's deadline allows.

        The rest leaves this process free for the sandboxes that are between owners.
        """
        clock = self._clock
        async with asyncio.TaskGroup() as group:
            while True:
                table, directive, due_at = await self._waiting.get()
                began, done = clock.now(), asyncio.Event()
                group.create_task(self._prepare_and_report(table, directive, due_at, done))
                share_s = (self._last_due_at - began) / (self._waiting.qsize() + 1) / 2
                if share_s > 0 and await clock.wait(done, share_s):
                    took_s = clock.now() - began
                    await clock.sleep(min(REST_RATIO * took_s, share_s - took_s))

    async def _prepare_and_report(
        self, table: SessionTable, directive: Prepare, due_at: float, done: asyncio.Event
    ) -> None:
        try:
            with suppress(TimeoutError):
                async with self._clock.timeout(max(due_at - self._clock.now(), 0)):
                    await self._prepare(table, directive)
        except Exception:
            log.exception("preparing for sandbox %r failed; it moves anyway", directive.sandbox)
        table.prepared(directive)
        self._apply_changes()
        done.set()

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
