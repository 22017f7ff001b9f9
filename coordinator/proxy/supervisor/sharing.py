"""Sharing one process between tenants: what each may use."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

from aiolimiter import AsyncLimiter

from coordinator.proxy.refusals import Refusal
from coordinator.proxy.supervisor.settings import CONNECTION_BYTES, SandboxLimits
from coordinator.proxy.supervisor.turns import Turns

DECIDING_SHARE = 0.2
"""Of a core, for all of one workspace's decisions."""
DECIDING_BURST_S = 0.005


class Budget:
    """One sandbox's or one workspace's. Each rate allows a burst of a second's worth."""

    def __init__(self, whose: str, limits: SandboxLimits) -> None:
        self.whose, self.limits, self.connections = whose, limits, 0
        self.requests = AsyncLimiter(limits.requests_per_second, 1)
        self.bytes = AsyncLimiter(limits.bytes_per_second, 1)
        self.credentials = AsyncLimiter(limits.credential_requests_per_second, 1)
        self.log = AsyncLimiter(limits.log_bytes_per_second, 1)
        self.door = asyncio.Lock()
        self.deciding = asyncio.Lock()
        self.decided_until = 0.0
        """The time by which its share of a core will have paid for its past decisions."""


class Share:
    """A sandbox's way to both of its budgets. A rate makes it wait, and a count refuses it."""

    def __init__(self, turns: Turns, workspace: str, *budgets: Budget) -> None:
        self._turns, self._workspace, self._budgets = turns, workspace, budgets

    @contextmanager
    def connection(self) -> Iterator[None]:
        for budget in self._budgets:
            whose, limits = budget.whose, budget.limits
            if budget.connections >= limits.connections:
                why = f"the {whose} has its {limits.connections} connections open"
                raise Refusal("limit_reached", why)
            if (budget.connections + 1) * CONNECTION_BYTES > limits.buffer_bytes:
                why = f"the {whose}'s connections have its {limits.buffer_bytes} bytes of buffers"
                raise Refusal("limit_reached", why)
        for budget in self._budgets:
            budget.connections += 1
        try:
            yield
        finally:
            for budget in self._budgets:
                budget.connections -= 1

    async def turn(self) -> None:
        await self._turns.take(self._workspace)

    async def first_turn(self) -> None:
        """A workspace's new connections start one at a time, each behind the work under way.

        Were a burst let in together, all would crawl, and every handshake would time out.
        """
        async with self._budgets[-1].door:
            await self.turn()

    @asynccontextmanager
    async def deciding(self) -> AsyncIterator[None]:
        """Run one decision, once the workspace has paid for the time that its last ones took.

        They run one at a time, so many connections cannot each start a costly one before paying.
        """
        budget = self._budgets[-1]
        async with budget.deciding:
            wait_s = budget.decided_until - time.monotonic() - DECIDING_BURST_S / DECIDING_SHARE
            if wait_s > 0:
                await asyncio.sleep(wait_s)
                await self.turn()
            since, began_s = max(budget.decided_until, time.monotonic()), time.thread_time()
            try:
                yield
            finally:
                budget.decided_until = since + (time.thread_time() - began_s) / DECIDING_SHARE

    async def spend(self, rate: str, amount: float = 1) -> None:
        """`rate` names one of `Budget`'s."""
        for budget in self._budgets:
            limiter: AsyncLimiter = getattr(budget, rate)
            await limiter.acquire(min(amount, limiter.max_rate))
        await self.turn()
