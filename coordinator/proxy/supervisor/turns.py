"""Whose work the one event loop does next."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from itertools import islice

TURNS_PER_ROUND = 4
HEAVY_SHARE = 1 / 3
"""Of a core. A heavy workspace gives way to light ones, so this is the least that it is left."""
RIGHT_OF_WAY_S = 0.005
"""After a light workspace's turn, since the next piece of its request is likely to follow."""
WEIGH_EVERY_S = 0.025


class Scales:
    """Which workspaces have lately used more than `HEAVY_SHARE` of the loop's thread."""

    def __init__(self, cpu_s: Callable[[], float] = time.thread_time) -> None:
        self.heavy: set[str] = set()
        self._cpu_s, self._since = cpu_s, 0.0
        self._running: str | None = None
        self._used_s: dict[str, float] = {}
        self._shares: dict[str, float] = {}
        self._weighed_at = time.monotonic()

    def charge(self, workspace: str | None) -> None:
        """From now until the next call."""
        now_s, before = self._cpu_s(), self._running
        if before is not None:
            self._used_s[before] = self._used_s.get(before, 0) + now_s - self._since
        self._running, self._since = workspace, now_s

    def weigh(self, now: float) -> None:
        if (elapsed_s := now - self._weighed_at) < WEIGH_EVERY_S:
            return
        kept = 0.75 ** (elapsed_s / WEIGH_EVERY_S)
        shares = {name: kept * share for name, share in self._shares.items() if share > 0.01}
        for name, used_s in self._used_s.items():
            shares[name] = shares.get(name, 0) + (1 - kept) * used_s / elapsed_s
        self._shares, self._used_s, self._weighed_at = shares, {}, now
        self.heavy = {name for name, share in shares.items() if share > HEAVY_SHARE}


class Turns:
    """Every piece of tenants' work waits for a turn, and the event loop goes round after a few.

    The SDK's heartbeats and directives share that loop and need no turn, so however much is
    waiting, only those few pieces are ever ahead of them. Workspaces that wait take turns evenly.
    """

    def __init__(self, scales: Scales | None = None) -> None:
        self._scales = scales or Scales()
        self._left: int | None = None
        self._waiting: dict[str, deque[asyncio.Future[None]]] = {}
        self._clear_at = 0.0
        self._later: asyncio.TimerHandle | None = None

    async def take(self, workspace: str) -> None:
        self._begin_round()
        if light := workspace not in self._scales.heavy:
            self._clear_at = time.monotonic() + RIGHT_OF_WAY_S
        if light and self._left and workspace not in self._waiting:
            self._left -= 1
        else:
            turn = asyncio.get_running_loop().create_future()
            self._waiting.setdefault(workspace, deque()).append(turn)
            await turn
        self._scales.charge(workspace)

    def _begin_round(self, left: int = TURNS_PER_ROUND) -> None:
        if self._left is None:
            self._left = left
            asyncio.get_running_loop().call_soon(self._end_round)

    def _end_round(self) -> None:
        self._scales.charge(None)
        self._scales.weigh(now := time.monotonic())
        held = self._scales.heavy if now < self._clear_at else ()
        chosen = list(islice((name for name in self._waiting if name not in held), TURNS_PER_ROUND))
        for workspace in chosen:
            queue = self._waiting.pop(workspace)
            if not (turn := queue.popleft()).done():
                turn.set_result(None)
            if queue:
                self._waiting[workspace] = queue
        self._left = None
        if self._later is not None:
            self._later.cancel()
        if chosen:
            self._begin_round(TURNS_PER_ROUND - len(chosen))
        elif self._waiting:
            loop = asyncio.get_running_loop()
            self._later = loop.call_later(self._clear_at - now, self._begin_round)
