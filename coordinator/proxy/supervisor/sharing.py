"""Sharing one process between tenants: what each may use, and whose turn it is."""

import asyncio
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice

from aiolimiter import AsyncLimiter

from coordinator.proxy.refusals import Refusal
from coordinator.proxy.supervisor.settings import CONNECTION_BYTES, SandboxLimits

TURNS_PER_ROUND = 4


class Turns:
    """Every piece of tenants' work waits for a turn, and the event loop goes round after a few.

    The SDK's heartbeats and directives share that loop and need no turn, so however much is
    waiting, only those few pieces are ever ahead of them. Workspaces that wait take turns evenly.
    """

    def __init__(self) -> None:
        self._left: int | None = None
        self._waiting: dict[str, deque[asyncio.Future[None]]] = {}

    async def take(self, workspace: str) -> None:
        loop = asyncio.get_running_loop()
        if self._left is None:
            self._left = TURNS_PER_ROUND
            loop.call_soon(self._next_round)
        if self._left and workspace not in self._waiting:
            self._left -= 1
            return
        turn = loop.create_future()
        self._waiting.setdefault(workspace, deque()).append(turn)
        await turn

    def _next_round(self) -> None:
        chosen = list(islice(self._waiting, TURNS_PER_ROUND))
        for workspace in chosen:
            queue = self._waiting.pop(workspace)
            if not (turn := queue.popleft()).done():
                turn.set_result(None)
            if queue:
                self._waiting[workspace] = queue
        self._left = TURNS_PER_ROUND - len(chosen) if chosen else None
        if chosen:
            asyncio.get_running_loop().call_soon(self._next_round)


class Budget:
    """One sandbox's or one workspace's. Each rate allows a burst of a second's worth."""

    def __init__(self, whose: str, limits: SandboxLimits) -> None:
        self.whose, self.limits, self.connections = whose, limits, 0
        self.requests = AsyncLimiter(limits.requests_per_second, 1)
        self.bytes = AsyncLimiter(limits.bytes_per_second, 1)
        self.credentials = AsyncLimiter(limits.credential_requests_per_second, 1)
        self.log = AsyncLimiter(limits.log_bytes_per_second, 1)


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

    async def spend(self, rate: str, amount: float = 1) -> None:
        """`rate` names one of `Budget`'s."""
        for budget in self._budgets:
            limiter: AsyncLimiter = getattr(budget, rate)
            await limiter.acquire(min(amount, limiter.max_rate))
        await self.turn()
