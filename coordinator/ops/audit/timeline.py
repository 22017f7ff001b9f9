"""Build a timeline from the events that match a filter."""

from coordinator.engine.rules.state import State
from coordinator.ops.audit.entries import Filter
from coordinator.ops.audit.times import format_time
from coordinator.ops.timeline import Timeline
from coordinator.ops.timeline.builder import TimelineBuilder
from coordinator.protocol.events import Event, LeaseRenewed, SandboxEvent
from coordinator.protocol.records import Batch, Claim, Decision, Genesis


class TimelineListener:
    """A `ScanListener` that collects a timeline's bars and markers."""

    def __init__(self, wanted: Filter) -> None:
        self._wanted, self._state = wanted, State("")
        self._builder, self._now = TimelineBuilder(since=float("inf")), 0.0

    def on_record(self, offset: int, body: Genesis | Claim | Batch, state: State) -> None:
        self._state, since = state, self._wanted.since
        if isinstance(body, Genesis):
            self._builder.end_all(self._now)
        elif isinstance(body, Batch):
            self._now = body.time.wall_ms / 1000
            if since is None or since.compare(body.seq, body.time.wall_ms) <= 0:
                start = self._now if since is None or since.ms is None else since.ms / 1000
                self._builder.since = min(self._builder.since, start)

    def on_event(self, decision: Decision, event: Event | None) -> None:
        if isinstance(event, LeaseRenewed) or (
            isinstance(event, SandboxEvent) and self._shows(event)
        ):
            owner = self._state.replicas.get(getattr(event, "replica", ""))
            self._builder.add(self._now, event, owner and f"{owner.name} ({owner.id[:6]})")

    def timeline(self, until_ms: int | None) -> Timeline:
        builder, since = self._builder, self._wanted.since
        if since is not None and since.ms is not None:
            builder.since = min(builder.since, since.ms / 1000)  # the log may have been quiet since
        end = self._now if until_ms is None else until_ms / 1000
        builder.end_all(max(end, builder.since) if builder.since != float("inf") else end)
        count = len({shape.sandbox for shapes in (builder.bars, builder.marks) for shape in shapes})
        summary = f"{count:,} sandboxes, from the log as of {format_time(round(end * 1000))}."
        title = f"Ownership in cell {self._state.cell}"
        return Timeline(title, summary, builder.bars, builder.marks, unix_time=True)

    def _shows(self, event: SandboxEvent) -> bool:
        wanted, admission = self._wanted, self._state.sandboxes[event.key].admission
        return (
            wanted.workspace in (None, event.workspace)
            and wanted.sandbox in (None, event.sandbox)
            and wanted.pool in (None, admission and admission.pool)
        )
