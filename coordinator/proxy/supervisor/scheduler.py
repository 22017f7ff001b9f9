"""Share the one event loop fairly between workspaces."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from itertools import islice

TURNS_PER_ROUND = 4
HEAVY_SHARE = 1 / 3
"""A workspace that uses more of a core than this is heavy, and waits behind light ones."""
LIGHT_PRIORITY_S = 0.005
"""How long heavy work waits after a light turn, whose request is likely to need another."""
UPDATE_EVERY_S = 0.025


class CpuAccounting:
    """Track which workspaces have lately used more than `HEAVY_SHARE` of the loop's thread."""

    def __init__(self, cpu_s: Callable[[], float] = time.thread_time) -> None:
        self.heavy: set[str] = set()
        self._cpu_s, self._since = cpu_s, 0.0
        self._running: str | None = None
        self._used_s: dict[str, float] = {}
        self._shares: dict[str, float] = {}
        self._updated_at = time.monotonic()

    def charge(self, workspace: str | None) -> None:
        """Charge the CPU time from now until the next call to `workspace`."""
        now_s, before = self._cpu_s(), self._running
        if before is not None:
            self._used_s[before] = self._used_s.get(before, 0) + now_s - self._since
        self._running, self._since = workspace, now_s

    def update(self, now: float) -> None:
        """Add the recent usage to each workspace's moving average, and recompute `heavy`."""
        if (elapsed_s := now - self._updated_at) < UPDATE_EVERY_S:
            return
        decay = 0.75 ** (elapsed_s / UPDATE_EVERY_S)
        shares = {name: decay * share for name, share in self._shares.items() if share > 0.01}
        for name, used_s in self._used_s.items():
            shares[name] = shares.get(name, 0) + (1 - decay) * used_s / elapsed_s
        self._shares, self._used_s, self._updated_at = shares, {}, now
        self.heavy = {name for name, share in shares.items() if share > HEAVY_SHARE}


class FairScheduler:
    """Run tenants' work in turns, and yield to the event loop after every few turns.

    The SDK's heartbeats and directives share that loop and need no turn, so however much is
    waiting, only those few turns are ever ahead of them. Waiting workspaces are served round-robin.
    """

    def __init__(self, cpu: CpuAccounting | None = None) -> None:
        self._cpu = cpu or CpuAccounting()
        self._left: int | None = None
        self._waiting: dict[str, deque[asyncio.Future[None]]] = {}
        self._priority_until = 0.0
        self._timer: asyncio.TimerHandle | None = None

    async def take(self, workspace: str) -> None:
        self._begin_round()
        if light := workspace not in self._cpu.heavy:
            self._priority_until = time.monotonic() + LIGHT_PRIORITY_S
        if light and self._left and workspace not in self._waiting:
            self._left -= 1
        else:
            turn = asyncio.get_running_loop().create_future()
            self._waiting.setdefault(workspace, deque()).append(turn)
            await turn
        self._cpu.charge(workspace)

    def _begin_round(self, left: int = TURNS_PER_ROUND) -> None:
        if self._left is None:
            self._left = left
            asyncio.get_running_loop().call_soon(self._end_round)

    def _end_round(self) -> None:
        self._cpu.charge(None)
        self._cpu.update(now := time.monotonic())
        held = self._cpu.heavy if now < self._priority_until else ()
        chosen = list(islice((name for name in self._waiting if name not in held), TURNS_PER_ROUND))
        for workspace in chosen:
            queue = self._waiting.pop(workspace)
            if not (turn := queue.popleft()).done():
                turn.set_result(None)
            if queue:
                self._waiting[workspace] = queue
        self._left = None
        if self._timer is not None:
            self._timer.cancel()
        if chosen:
            self._begin_round(TURNS_PER_ROUND - len(chosen))
        elif self._waiting:
            loop = asyncio.get_running_loop()
            self._timer = loop.call_later(self._priority_until - now, self._begin_round)
