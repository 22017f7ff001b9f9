"""Batch messages under load, with no delay for a sender that is idle."""

from coordinator.clock import Clock

LONGEST_LINGER_S = 0.01


class AdaptiveLinger:
    """After each send, waits in proportion to the time that the send took.

    A send costs the servers far more than a message does. A lone caller's next message comes
    several round trips later, when the wait is over. Under load, many callers' messages collect
    during it, and more of them the slower the servers answer.
    """

    def __init__(self, clock: Clock, ratio: float = 1, longest_s: float = LONGEST_LINGER_S) -> None:
        self._clock, self._ratio, self._longest_s = clock, ratio, longest_s
        self._began = self._until = clock.now()

    def __enter__(self) -> None:
        self._began = self._clock.now()

    def __exit__(self, *_: object) -> None:
        now = self._clock.now()
        self._until = now + min(self._ratio * (now - self._began), self._longest_s)

    @property
    def left_s(self) -> float:
        """The time left to wait. Timers have a resolution of 1 ms, so less counts as none."""
        left_s = self._until - self._clock.now()
        return left_s if left_s >= 0.001 else 0

    async def wait(self) -> None:
        if left_s := self.left_s:
            await self._clock.sleep(left_s)
