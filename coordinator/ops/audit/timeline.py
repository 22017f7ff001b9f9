"""Build a timeline of the sandboxes and the period that a filter names."""

from coordinator.engine.rules import rows
from coordinator.engine.rules.state import State
from coordinator.errors import InvalidInput
from coordinator.ops.audit.entries import Filter
from coordinator.ops.audit.standings import StandingsListener
from coordinator.ops.audit.times import format_time
from coordinator.ops.timeline import Bar, Marker, Timeline
from coordinator.ops.timeline.shapes import bar_of, marker_of
from coordinator.ops.timeline.standings import Period, Standings
from coordinator.protocol.events import Event, SandboxEvent
from coordinator.protocol.records import Batch, Claim, Decision, Genesis

MAX_SHAPES = 300_000


class TimelineListener(StandingsListener):
    def __init__(self, wanted: Filter) -> None:
        super().__init__(Standings(self._add_bar, self._shows))
        self._wanted, self._now_ms = wanted, 0
        self._from_ms = wanted.since.ms if wanted.since else 0
        """None until the batch that `since` names has been read."""
        self._bars: list[Bar] = []
        self._marks: list[Marker] = []

    def on_record(self, offset: int, body: Genesis | Claim | Batch, state: State) -> None:
        super().on_record(offset, body, state)
        if isinstance(body, Batch):
            self._now_ms, since = body.time.wall_ms, self._wanted.since
            if self._from_ms is None and since and since.compare(body.seq, self._now_ms) <= 0:
                self._from_ms = self._now_ms

    def on_event(self, decision: Decision, event: Event | None) -> None:
        super().on_event(decision, event)
        if isinstance(event, SandboxEvent) and (marker := marker_of(event, self._now_ms)):
            is_in_period = self._from_ms is not None and self._now_ms >= self._from_ms
            if is_in_period and self._shows(self.state.sandboxes[event.key]):
                self._marks.append(marker)
                self._require_room()

    def timeline(self, until_ms: int | None) -> Timeline:
        standings = self.settle()
        end_ms = max(self._now_ms if until_ms is None else until_ms, self._from_ms or 0)
        for period in standings.open_periods(standings.keys(), end_ms):
            self._add_bar(period)
        count = len({shape.sandbox for shapes in (self._bars, self._marks) for shape in shapes})
        summary = f"{count:,} sandboxes, from the log as of {format_time(end_ms)}."
        title = f"Ownership in cell {self.state.cell}"
        return Timeline(title, summary, self._bars, self._marks, unix_time=True)

    def _shows(self, row: rows.Sandbox) -> bool:
        wanted = self._wanted
        return (
            wanted.workspace in (None, row.key.workspace)
            and wanted.sandbox in (None, row.key.id)
            and wanted.pool in (None, row.admission and row.admission.pool)
        )

    def _add_bar(self, period: Period) -> None:
        if self._from_ms is not None and period.until_ms >= self._from_ms:
            self._bars.append(bar_of(period, self._from_ms))
            self._require_room()

    def _require_room(self) -> None:
        if len(self._bars) + len(self._marks) > MAX_SHAPES:
            raise InvalidInput(f"a timeline holds {MAX_SHAPES:,} shapes; filter by time or name")
