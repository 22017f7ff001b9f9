"""Expire replicas only while the leader is keeping up with their heartbeats."""

from coordinator.protocol.timing import Timing


class Connectivity:
    """Tracks whether the leader is connected: it has recently read the reports lane to its end.

    After a gap it waits as long as the gap lasted, at least two heartbeats and at most one lease,
    because replicas that went through the same outage need time to reconnect. All times are on the
    worker's own clock.
    """

    def __init__(self, timing: Timing, disconnected_since_ms: int) -> None:
        self._longest_gap_ms = 2 * timing.heartbeat_ms
        self._longest_wait_ms = timing.lease_ms
        self._through_ms = disconnected_since_ms
        self._from_ms: int | None = None

    def caught_up(self, through_ms: int, now_ms: int) -> None:
        """Note that every report that Kafka held at `through_ms` has now been decided."""
        gap_ms = now_ms - self._through_ms
        if self._from_ms is None or gap_ms > self._longest_gap_ms:
            wait_ms = min(max(gap_ms, self._longest_gap_ms), self._longest_wait_ms)
            self._from_ms = max(self._from_ms or 0, now_ms + wait_ms)
        self._through_ms = through_ms

    def connected(self, now_ms: int) -> bool:
        settled = self._from_ms is not None and self._through_ms >= self._from_ms
        return settled and now_ms - self._through_ms <= self._longest_gap_ms
