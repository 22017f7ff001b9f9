"""Each workspace's command rate. It is not logged, so a new leader starts with full buckets."""


class RateLimits:
    """Token buckets that hold one second's worth of commands."""

    def __init__(self) -> None:
        self._buckets: dict[str, tuple[int, int]] = {}

    def allow(self, workspace: str, per_second: int, now_ms: int) -> bool:
        full = per_second * 1000  # in thousandths of a command
        level, then_ms = self._buckets.get(workspace, (full, now_ms))
        level = min(full, level + (now_ms - then_ms) * per_second)
        allowed = level >= 1000
        self._buckets[workspace] = (level - 1000 * allowed, now_ms)
        return allowed
