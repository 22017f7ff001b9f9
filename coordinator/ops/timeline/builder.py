"""Turn the log's events into a timeline's bars and markers."""

from typing import assert_never

from coordinator.errors import InvalidInput
from coordinator.ops.timeline.page import Bar, BarKind, Marker, MarkerKind
from coordinator.protocol import events as e
from coordinator.protocol.codec import printable
from coordinator.protocol.enums import Cause
from coordinator.protocol.values import SandboxKey

MAX_SHAPES = 300_000
_LOSSES = (Cause.REPLICA_EXPIRED, Cause.REPLICA_DEAD)


class TimelineBuilder:
    """Collects shapes. Times are Unix seconds, and what ends before `since` is dropped."""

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
        if not isinstance(event, e.SandboxEvent):
            return
        key = event.key
        match event:
            case e.SessionReserved() | e.SessionActivated():
                self._suspended.discard(key)
                kind: BarKind = "reserved" if isinstance(event, e.SessionReserved) else "active"
                self.begin(key, at, kind, replica_name, event.epoch)
            case e.SessionReleased():
                self._released(at, event)
            case e.SandboxSuspended():
                self._suspended.add(key)
                if not self._is_held(key):
                    self.begin(key, at, "suspended")
            case e.SandboxRevised():
                self._mark(key, at, "revision", f"policy revision {event.revision.policy_revision}")
            case e.SandboxRestarted() if event.cause is Cause.MIGRATED:
                self._mark(key, at, "revocation", f"migrated, as generation {event.generation}")
            case e.SandboxResumed():
                self._stop_waiting(key, at)
            case e.SandboxRestarted() | e.GenerationStopped():
                self._mark(key, at, "revocation", f"generation {event.generation}: {event.cause}")
                self._stop_waiting(key, at)
            case e.SandboxDeleted():
                self._mark(key, at, "revocation", str(event.cause))
                self._stop_waiting(key, at)
            case e.SandboxAdmitted() | e.SandboxBlocked() | e.IdleLimitSet():
                pass  # nothing is drawn until it has an owner
            case e.TerminationSent():
                pass  # the event that stops the generation is drawn
            case (
                (e.RevisionAcknowledged() | e.SessionExplained() | e.ReleaseOrdered())
                | (e.MovePlanned() | e.ReleaseRequested() | e.ReleaseCancelled())
                | (e.ActivityReported() | e.SuspendAdvised() | e.ProgramPinned())
            ):
                pass  # the owner's bar continues
            case _:
                assert_never(event)

    def begin(
        self,
        key: SandboxKey,
        at: float,
        kind: BarKind,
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

    def _mark(self, key: SandboxKey, at: float, kind: MarkerKind, label: str) -> None:
        if at >= self.since:
            self.marks.append(Marker(_label(key), kind, at, label))
            self._require_room()

    def _require_room(self) -> None:
        if len(self.bars) + len(self.marks) > MAX_SHAPES:
            raise InvalidInput(f"a timeline holds {MAX_SHAPES:,} shapes; filter by time or name")


def _label(key: SandboxKey) -> str:
    return printable("/".join(key))
