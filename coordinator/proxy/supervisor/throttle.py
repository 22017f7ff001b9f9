"""Apply the limits of a sandbox and of its workspace."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Literal

from aiolimiter import AsyncLimiter

from coordinator.proxy.errors import ProxyError
from coordinator.proxy.supervisor.scheduler import FairScheduler
from coordinator.proxy.supervisor.settings import CONNECTION_BYTES, SandboxLimits

DECIDING_SHARE = 0.2
"""The share of a core that all of one workspace's policy decisions may use."""
DECIDING_BURST_S = 0.005
LOOKUPS_PER_WORKSPACE = 4
"""A workspace's share of the resolver's threads."""


Rate = Literal["requests", "bytes", "credentials", "log"]


class Budget:
    """The usage of one sandbox or one workspace. Each rate allows a burst of one second's worth."""

    def __init__(self, kind: str, limits: SandboxLimits) -> None:
        self.kind, self.limits, self.connections = kind, limits, 0
        self.requests = AsyncLimiter(limits.requests_per_second, 1)
        self.bytes = AsyncLimiter(limits.bytes_per_second, 1)
        self.credentials = AsyncLimiter(limits.credential_requests_per_second, 1)
        self.log = AsyncLimiter(limits.log_bytes_per_second, 1)
        self.start_lock = asyncio.Lock()
        self.resolver_slots = asyncio.Semaphore(LOOKUPS_PER_WORKSPACE)
        self.deciding = asyncio.Lock()
        self.decided_until = 0.0
        """The time by which its share of a core will have paid for its past decisions."""


class Throttle:
    """Charge a sandbox's work to its own budget and its workspace's, which is given last.

    Work over a rate waits, and a connection over a limit is refused.
    """

    def __init__(self, scheduler: FairScheduler, workspace: str, *budgets: Budget) -> None:
        self._scheduler, self._workspace, self._budgets = scheduler, workspace, budgets
        self.resolver_slots = budgets[-1].resolver_slots

    @contextmanager
    def connection(self) -> Iterator[None]:
        for budget in self._budgets:
            kind, limits = budget.kind, budget.limits
            if budget.connections >= limits.connections:
                why = f"the {kind} has its {limits.connections} connections open"
                raise ProxyError("limit_reached", why)
            if (budget.connections + 1) * CONNECTION_BYTES > limits.buffer_bytes:
                why = f"the {kind}'s connections have its {limits.buffer_bytes} bytes of buffers"
                raise ProxyError("limit_reached", why)
        for budget in self._budgets:
            budget.connections += 1
        try:
            yield
        finally:
            for budget in self._budgets:
                budget.connections -= 1

    async def wait_turn(self) -> None:
        await self._scheduler.take(self._workspace)

    async def wait_to_start(self) -> None:
        """Start a workspace's new connections one at a time, each behind the work under way.

        If a burst started together, all of it would be slow, and every handshake would time out.
        """
        async with self._budgets[-1].start_lock:
            await self.wait_turn()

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
                await self.wait_turn()
            since, began_s = max(budget.decided_until, time.monotonic()), time.thread_time()
            try:
                yield
            finally:
                budget.decided_until = since + (time.thread_time() - began_s) / DECIDING_SHARE

    async def spend(self, rate: Rate, amount: float = 1) -> None:
        """Wait until every budget's limiter named `rate` allows `amount`, and then for a turn."""
        for budget in self._budgets:
            limiter: AsyncLimiter = getattr(budget, rate)
            await limiter.acquire(min(amount, limiter.max_rate))
        await self.wait_turn()
