"""The worker's wall clock, with brief errors left out."""

TOLERANCE_MS = 1000


class Wall:
    """Logged wall time never falls, so one reading from the future would expire every command
    until real time caught up. A step forward is believed only once it has lasted."""

    def __init__(self, now_ms: int, wall_ms: int, patience_ms: int) -> None:
        self._offset_ms, self._patience_ms = wall_ms - now_ms, patience_ms
        self._agreed_ms = now_ms

    def read(self, now_ms: int, wall_ms: int) -> int:
        ahead = wall_ms - now_ms - self._offset_ms > TOLERANCE_MS
        if not ahead or now_ms - self._agreed_ms > self._patience_ms:
            self._offset_ms, self._agreed_ms = wall_ms - now_ms, now_ms
        return now_ms + self._offset_ms
