"""Turn the log's events into a timeline's bars and markers."""

from typing import Any

from coordinator.errors import InvalidInput
from coordinator.ops.timeline.page import Bar, Marker
from coordinator.protocol import events as e
from coordinator.protocol.codec import printable
from coordinator.protocol.enums import Cause
from coordinator.protocol.values import SandboxKey

MAX_SHAPES = 300_000
_LOSSES = (Cause.REPLICA_EXPIRED, Cause.REPLICA_DEAD)


class TimelineBuilder:
    """Collects bars and markers. Times are Unix seconds, and what ends before `since` is
    dropped."""

    def __init__(self, since: float = 0) -> None:
        self.since = since
        self.bars: list[Bar] = []
        self.marks: list[Marker] = []
        self._open: dict[SandboxKey, Bar] = {}
        self._suspended: set[SandboxKey] = set()
        self._renewed: dict[str, float] = {}

    def add(self, at: float, event: e.Event, replica_name: str | None) -> None:
        if isinstance(event, e.LeaseRenewed):
            self._renewed[event.replica] = at
        elif isinstance(event, e.SessionReserved | e.SessionActivated):
            self._suspended.discard(event.key)
            kind = "reserved" if isinstance(event, e.SessionReserved) else "active"
            self.begin(event.key, at, kind, replica_name, event.epoch)
        elif isinstance(event, e.SessionReleased):
            self._released(at, event)
        elif isinstance(event, e.SandboxSuspended):
            self._suspended.add(event.key)
            if not self._is_held(event.key):
                self.begin(event.key, at, "suspended")
        elif isinstance(event, e.SandboxRevised):
            self._add_marker(
                event.key, at, "revision", f"policy revision {event.revision.policy_revision}"
            )
        elif isinstance(event, e.SandboxRestarted) and event.cause is Cause.MIGRATED:
            self._add_marker(
                event.key, at, "revocation", f"migrated, as generation {event.generation}"
            )
        elif isinstance(event, e.SandboxResumed):
            self._stop_waiting(event.key, at)
        elif isinstance(event, e.SandboxRestarted | e.GenerationStopped | e.SandboxDeleted):
            what = "" if isinstance(event, e.SandboxDeleted) else f"generation {event.generation}: "
            self._add_marker(event.key, at, "revocation", f"{what}{event.cause}")
            self._stop_waiting(event.key, at)

    def begin(
        self,
        key: SandboxKey,
        at: float,
        kind: Any,
        replica: str | None = None,
        epoch: int | None = None,
    ) -> None:
        self._end(key, at)
        self._open[key] = Bar(_label(key), kind, at, at, replica and printable(replica), epoch)

    def end_all(self, at: float) -> None:
        for key in list(self._open):
            self._end(key, at)
        self._suspended.clear()

    def _released(self, at: float, event: e.SessionReleased) -> None:
        """End a session's bar. If its owner was lost, draw it as frozen from the last renewal."""
        if event.cause in _LOSSES and (bar := self._open.get(event.key)):
            renewed = max(bar.since, self._renewed.get(event.replica, at))
            self.begin(event.key, renewed, "frozen", bar.replica, bar.epoch)
        if event.key in self._suspended:
            self.begin(event.key, at, "suspended")
        elif event.recover_by_ms is not None:
            self.begin(event.key, at, "frozen")
        else:
            self._end(event.key, at)

    def _is_held(self, key: SandboxKey) -> bool:
        return key in self._open and self._open[key].replica is not None

    def _stop_waiting(self, key: SandboxKey, at: float) -> None:
        self._suspended.discard(key)
        if not self._is_held(key):
            self._end(key, at)

    def _end(self, key: SandboxKey, at: float) -> None:
        if (bar := self._open.pop(key, None)) and at >= self.since:
            self.bars.append(bar._replace(since=max(bar.since, self.since), until=at))
            self._require_room()

    def _add_marker(self, key: SandboxKey, at: float, kind: Any, label: str) -> None:
        if at >= self.since:
            self.marks.append(Marker(_label(key), kind, at, label))
            self._require_room()

    def _require_room(self) -> None:
        if len(self.bars) + len(self.marks) > MAX_SHAPES:
            raise InvalidInput(
                f"the timeline has over {MAX_SHAPES:,} shapes; filter by time or name"
            )


def _label(key: SandboxKey) -> str:
    return printable("/".join(key))
