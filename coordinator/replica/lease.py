"""A replica's own count of its lease."""

from coordinator.model.claims import Lease

HEARTBEATS_KEPT = 1024


class LeaseTimer:
    def __init__(self) -> None:
        self.until = float("-inf")
        """On the replica's own clock, in seconds."""
        self.heartbeat = 0
        self._sent: dict[int, float] = {}
        self._granted: dict[int, Lease] = {}

    def beat(self, now: float) -> int:
        """Number a heartbeat. `now` must be read before it is sent."""
        self.heartbeat += 1
        self._sent[self.heartbeat] = now
        self._sent.pop(self.heartbeat - HEARTBEATS_KEPT, None)
        self._granted.pop(self.heartbeat - HEARTBEATS_KEPT, None)
        return self.heartbeat

    def offer(self, lease: Lease) -> None:
        if lease.heartbeat in self._sent:
            self._granted[lease.heartbeat] = lease

    def use(self, applied: int) -> int:
        """Count every lease whose directives are applied. Returns the last such heartbeat, or 0.

        A replica that missed a revocation therefore cannot renew past it.
        """
        usable = [lease for lease in self._granted.values() if lease.directive <= applied]
        for lease in usable:
            del self._granted[lease.heartbeat]
            # Counted from the send: the worker's own count starts later, so ours ends first.
            self.until = max(self.until, self._sent[lease.heartbeat] + lease.length_ms / 1000)
        return max((lease.heartbeat for lease in usable), default=0)
