"""Batching that costs an idle sender nothing."""

from coordinator.clock import Clock

LONGEST_REST_S = 0.01


class AdaptiveLinger:
    """After each send, a rest in proportion to the time that it took.

    A send costs the servers far more than a message does. One caller's next message comes several
    round trips later, when the rest is over. Many callers' messages gather during it, and the more
    so the slower the servers answer.
    """

    def __init__(self, clock: Clock, ratio: float = 1, longest_s: float = LONGEST_REST_S) -> None:
        self._clock, self._ratio, self._longest_s = clock, ratio, longest_s
        self._began = self._rested = clock.now()

    def __enter__(self) -> None:
        self._began = self._clock.now()

    def __exit__(self, *_: object) -> None:
        now = self._clock.now()
        self._rested = now + min(self._ratio * (now - self._began), self._longest_s)

    @property
    def left_s(self) -> float:
        """Timers tick by the millisecond, so less counts as none."""
        left_s = self._rested - self._clock.now()
        return left_s if left_s >= 0.001 else 0

    async def rest(self) -> None:
        if left_s := self.left_s:
            await self._clock.sleep(left_s)
