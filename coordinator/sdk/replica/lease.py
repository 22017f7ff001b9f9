"""Work out, on the replica's own clock, when its lease ends."""

from coordinator.protocol.claims import Lease

HEARTBEATS_KEPT = 1024


class LeaseTimer:
    """Holds the leases that the cell has granted. Times are in seconds."""

    def __init__(self) -> None:
        self.until = float("-inf")
        self.grace_until = float("-inf")
        """Sessions that are already running may go on until then. It is never before `until`."""
        self.heartbeat = 0
        self._grace_s = 0.0
        self._newest = 0
        self._sent: dict[int, float] = {}
        self._granted: dict[int, Lease] = {}

    def send_heartbeat(self, now: float) -> int:
        """Return the next heartbeat's number. `now` must be read before the heartbeat is sent."""
        self.heartbeat += 1
        self._sent[self.heartbeat] = now
        self._sent.pop(self.heartbeat - HEARTBEATS_KEPT, None)
        return self.heartbeat

    def offer(self, lease: Lease) -> None:
        if lease.heartbeat in self._sent:
            self._granted[lease.heartbeat] = lease
            if len(self._granted) > HEARTBEATS_KEPT:
                del self._granted[min(self._granted)]

    def use(self, applied: int, gap: bool) -> int:
        """Extend `until` by each lease whose directives are applied; return its heartbeat, or 0.

        A replica that missed a revocation therefore cannot renew past it. `gap` says that a later
        directive has arrived without the next one.
        """
        usable = [lease for lease in self._granted.values() if lease.directive <= applied]
        for lease in usable:
            del self._granted[lease.heartbeat]
            # Counted from the send: the worker's own count starts later, so ours ends first.
            sent = self._sent.get(lease.heartbeat, float("-inf"))
            self.until = max(self.until, sent + lease.length_ms / 1000)
            if lease.heartbeat > self._newest:
                self._newest, self._grace_s = lease.heartbeat, lease.grace_ms / 1000
        # Grace covers an outage. A replica that knows that it has missed a directive gets none.
        self.grace_until = self.until + (0 if self._granted or gap else self._grace_s)
        return max((lease.heartbeat for lease in usable), default=0)
