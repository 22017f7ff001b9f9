"""The Unix time that a leader writes in the log.

Logged time never falls, because outcomes are forgotten by it. One reading from the future would
therefore expire every command until real time caught up, long after the clock was corrected. So no
single clock decides it. It is the median of three: the worker's wall clock, the broker's append
time, and the time so far, carried forward on the worker's monotonic clock.
"""

TOLERANCE_MS = 1000
"""The worker's own reading is used while it is this close, as append times arrive a little late."""


class WallClockFilter:
    """Keeps each clock as its offset from the monotonic clock, which `now_ms` is read from."""

    def __init__(self, *, logged_ms: int, logged_at_ms: int) -> None:
        """Start from `logged_ms`, the last batch's time, which was read at `logged_at_ms`."""
        self._offset_ms = self._broker_offset_ms = logged_ms - logged_at_ms
        self.worker_error_ms = 0
        """How far the worker's wall clock was ahead of the median at the last reading."""

    def note_append(self, now_ms: int, broker_wall_ms: int) -> None:
        """Take the append time of a record that has just arrived as the broker's clock.

        An old record makes that clock look slow, which can delay a step forward but not cause one.
        """
        self._broker_offset_ms = broker_wall_ms - now_ms

    def read(self, now_ms: int, worker_wall_ms: int) -> int:
        offsets = sorted([worker_wall_ms - now_ms, self._broker_offset_ms, self._offset_ms])
        self._offset_ms = offsets[1]
        median_ms = now_ms + self._offset_ms
        self.worker_error_ms = worker_wall_ms - median_ms
        return worker_wall_ms if abs(self.worker_error_ms) <= TOLERANCE_MS else median_ms
