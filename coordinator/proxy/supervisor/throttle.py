"""Apply the limits of a sandbox and of its workspace."""

import asyncio
import math
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Literal, ParamSpec, TypeVar, get_args

from coordinator.proxy.errors import ProxyError
from coordinator.proxy.supervisor.scheduler import FairScheduler
from coordinator.proxy.supervisor.settings import SandboxLimits

P = ParamSpec("P")
T = TypeVar("T")

DECIDING_SHARE = 0.2
"""The share of a core that all of one workspace's policy decisions may use."""
DECIDING_BURST_S = 0.005
LOOKUPS_PER_WORKSPACE = 4
"""A workspace's share of the resolver's threads."""
WAIT_FOR_ROOM_S = 3.0

Rate = Literal["requests", "bytes", "credentials", "log"]
Counted = Literal["requests", "denials", "bytes_sent", "bytes_received", "queue_delay"]


class Budget:
    """The usage of one sandbox. Each rate allows a burst of one second's worth."""

    kind = "sandbox"

    def __init__(self, limits: SandboxLimits) -> None:
        self.limits = limits
        self.connections = self.buffered = self.waiting = 0
        self._per_second: dict[Rate, int] = {
            "requests": limits.requests_per_second,
            "bytes": limits.bytes_per_second,
            "credentials": limits.credential_requests_per_second,
            "log": limits.log_bytes_per_second,
        }
        self._paid_until = dict.fromkeys(self._per_second, -math.inf)

    def spend(self, rate: Rate, amount: float, now: float) -> float:
        """Return how long to wait until the rate has paid for `amount`."""
        if (until := self._paid_until[rate]) < now - 1:
            until = now - 1
        self._paid_until[rate] = until = until + amount / self._per_second[rate]
        return until - now

    def lacks(self, connections: int, size: int) -> str | None:
        kind, limits = self.kind, self.limits
        if self.connections + connections > limits.connections:
            return f"the {kind} has its {limits.connections} connections open"
        if self.buffered + size > limits.buffer_bytes:
            return f"the {kind}'s connections have its {limits.buffer_bytes} bytes of buffers"
        return None


class WorkspaceBudget(Budget):
    kind = "workspace"

    def __init__(self, name: str, limits: SandboxLimits) -> None:
        super().__init__(limits)
        self.name, self.sessions = name, 0
        self.counts: dict[Counted, float] = dict.fromkeys(get_args(Counted), 0)
        self.start_lock = asyncio.Lock()
        self.resolver_slots = asyncio.Semaphore(LOOKUPS_PER_WORKSPACE)
        self.deciding = asyncio.Lock()
        self.decided_until = 0.0
        """The time by which its share of a core will have paid for its past decisions."""
        self.wanting_room: dict[asyncio.Event, Callable[[], bool]] = {}
        """In order of arrival, with the call that takes the room if there is enough."""


class Room:
    """Connections and buffers that count against the limits, until the block ends."""

    def __init__(self, sandbox: Budget, workspace: WorkspaceBudget) -> None:
        self._budgets, self._workspace = (sandbox, workspace), workspace
        self._connections = self._size = 0

    def __enter__(self) -> "Room":
        return self

    def __exit__(self, *_: object) -> None:
        if self._connections or self._size:
            self._add(-self._connections, -self._size)
            for taken, take in list(self._workspace.wanting_room.items()):
                if not taken.is_set() and take():
                    taken.set()

    def take_if_plenty(self, size: int) -> bool:
        """Take buffers that only add speed, if half of each budget would still be free."""
        plenty = all(2 * (b.buffered + size) <= b.limits.buffer_bytes for b in self._budgets)
        return plenty and self.try_take(size)

    def try_take(self, size: int, connections: int = 0) -> bool:
        if fits := not any(budget.lacks(connections, size) for budget in self._budgets):
            self._add(connections, size)
        return fits

    async def take(self, size: int, connections: int = 0) -> None:
        """Wait briefly for room, or raise `ProxyError`. As many may wait as may be open."""
        if self.try_take(size, connections):
            return
        why = next(filter(None, (budget.lacks(connections, size) for budget in self._budgets)))
        taken, wanting, began = asyncio.Event(), self._workspace.wanting_room, time.monotonic()
        if all(budget.waiting < budget.limits.connections for budget in self._budgets):
            wanting[taken] = lambda: self.try_take(size, connections)
            for budget in self._budgets:
                budget.waiting += 1
            try:
                with suppress(TimeoutError):
                    async with asyncio.timeout(WAIT_FOR_ROOM_S):
                        await taken.wait()
            finally:
                del wanting[taken]
                for budget in self._budgets:
                    budget.waiting -= 1
                self._workspace.counts["queue_delay"] += time.monotonic() - began
        if not taken.is_set():
            raise ProxyError("limit_reached", why)

    def _add(self, connections: int, size: int) -> None:
        self._connections, self._size = self._connections + connections, self._size + size
        for budget in self._budgets:
            budget.connections += connections
            budget.buffered += size


class Throttle:
    """Charge a sandbox's work to its own budget, and then to its workspace's."""

    def __init__(
        self, scheduler: FairScheduler, sandbox: Budget, workspace: WorkspaceBudget
    ) -> None:
        self._scheduler, self._budgets = scheduler, (sandbox, workspace)
        self.workspace, self.counts = workspace, workspace.counts

    def room(self) -> Room:
        return Room(*self._budgets)

    async def wait_turn(self) -> None:
        if not self._scheduler.try_take(self.workspace.name):
            began = time.monotonic()
            await self._scheduler.wait(self.workspace.name)
            self.counts["queue_delay"] += time.monotonic() - began

    async def wait_to_start(self) -> None:
        """Start a workspace's new connections one at a time, each behind the work under way.

        If a burst started together, all of it would be slow, and every handshake would time out.
        """
        async with self.workspace.start_lock:
            await self.wait_turn()

    async def decide(self, work: Callable[P, T], *arguments: P.args, **options: P.kwargs) -> T:
        """Run one decision, once the workspace has paid for the time that its last ones took.

        They wait in one line, so many connections cannot each start a costly one before paying.
        """
        budget = self.workspace
        if budget.deciding.locked() or self._deciding_debt_s() > 0:
            async with budget.deciding:
                await self._wait(self._deciding_debt_s())
        since, began_s = max(budget.decided_until, time.monotonic()), time.thread_time()
        try:
            return work(*arguments, **options)
        finally:
            budget.decided_until = since + (time.thread_time() - began_s) / DECIDING_SHARE

    async def spend(self, rate: Rate, amount: float = 1) -> None:
        """Wait until each budget's rate allows `amount`."""
        now = time.monotonic()
        for budget in self._budgets:
            if (wait_s := budget.spend(rate, amount, now)) > 0:
                await self._wait(wait_s)
                now = time.monotonic()

    def _deciding_debt_s(self) -> float:
        return self.workspace.decided_until - time.monotonic() - DECIDING_BURST_S / DECIDING_SHARE

    async def _wait(self, seconds: float) -> None:
        if seconds > 0:
            await asyncio.sleep(seconds)
            self.counts["queue_delay"] += seconds
            await self.wait_turn()
