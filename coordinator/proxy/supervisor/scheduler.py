"""Share the one event loop fairly between workspaces."""

import asyncio
import time
from collections import deque
from collections.abc import Callable

TURNS_PER_ROUND = 8
TURNS_WHEN_ALONE = 64
"""For a heavy workspace with no light one about. Longer rounds share their writes."""
LIGHT_REMEMBERED_S = 2.0
HEAVY_SHARE = 1 / 5
"""A workspace that uses more of a core than this is heavy, and waits behind light ones."""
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
        if (before := self._running) == workspace:
            return
        now_s = self._cpu_s()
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
    While there are light ones, a round has at most one turn of a heavy one.
    """

    def __init__(self, cpu: CpuAccounting | None = None) -> None:
        self._cpu = cpu or CpuAccounting()
        self._taken: int | None = None
        """The turns of this round, if one has begun."""
        self._waiting: dict[str, deque[asyncio.Future[None]]] = {}
        self._light: dict[str, float] = {}
        """When each light workspace last took a turn. The latest is last."""

    def try_take(self, workspace: str) -> bool:
        """Take a turn if that needs no wait."""
        taken, most = self._begin_round(), TURNS_PER_ROUND
        if workspace not in self._cpu.heavy:
            self._light.pop(workspace, None)
            self._light[workspace] = time.monotonic()
        else:
            most = 0 if self._light else TURNS_WHEN_ALONE
        if taken >= most or workspace in self._waiting:
            return False
        self._taken = taken + 1
        self._cpu.charge(workspace)
        return True

    async def wait(self, workspace: str) -> None:
        """Wait for a turn, after `try_take` has failed."""
        turn = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(workspace, deque()).append(turn)
        await turn
        self._cpu.charge(workspace)

    def _begin_round(self) -> int:
        if self._taken is None:
            self._taken = 0
            asyncio.get_running_loop().call_soon(self._end_round)
        return self._taken

    def _end_round(self) -> None:
        self._cpu.charge(None)
        self._cpu.update(now := time.monotonic())
        self._taken, light = None, self._light
        for workspace in self._cpu.heavy:
            light.pop(workspace, None)
        while light and light[oldest := next(iter(light))] < now - LIGHT_REMEMBERED_S:
            del light[oldest]
        if self._waiting:
            self._begin_round()
            most = TURNS_PER_ROUND if light else TURNS_WHEN_ALONE
            self._taken = self._give_turns(most, 1 if light else most)

    def _give_turns(self, most: int, heavy_left: int) -> int:
        """Wake the waiting workspaces in turn, and return how many turns that gave."""
        heavy, waiting, given = self._cpu.heavy, self._waiting, 0
        while given < most:
            workspace = next((name for name in waiting if heavy_left or name not in heavy), None)
            if workspace is None:
                break
            queue = waiting.pop(workspace)
            if not (turn := queue.popleft()).done():
                turn.set_result(None)
            if queue:
                waiting[workspace] = queue
            given, heavy_left = given + 1, heavy_left - (workspace in heavy)
        return given
