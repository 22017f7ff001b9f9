"""Whether a leader can tell a dead replica from its own deafness."""

from coordinator.protocol.timing import Timing


class Connectivity:
    """Hearing rests on evidence: the reports lane was recently read to its end.

    After a lapse the leader waits as long as it was deaf, at least two heartbeats and at most one
    lease, because replicas that went through the same outage need time to reconnect. All times are
    on the worker's own clock.
    """

    def __init__(self, timing: Timing, deaf_since_ms: int) -> None:
        self._patience_ms = 2 * timing.heartbeat_ms
        self._longest_wait_ms = timing.lease_ms
        self._through_ms = deaf_since_ms
        self._from_ms: int | None = None

    def caught_up(self, through_ms: int, now_ms: int) -> None:
        """Every report that Kafka held at `through_ms` has now been decided."""
        deaf_ms = now_ms - self._through_ms
        if self._from_ms is None or deaf_ms > self._patience_ms:
            wait_ms = min(max(deaf_ms, self._patience_ms), self._longest_wait_ms)
            self._from_ms = max(self._from_ms or 0, now_ms + wait_ms)
        self._through_ms = through_ms

    def hears(self, now_ms: int) -> bool:
        settled = self._from_ms is not None and self._through_ms >= self._from_ms
        return settled and now_ms - self._through_ms <= self._patience_ms
