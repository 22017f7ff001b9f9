"""Draw sandbox ownership over time, as one self-contained HTML page."""

from coordinator.ops.timeline.page import Band, Bar, Marker, Table, Timeline, render

__all__ = ["Band", "Bar", "Marker", "Table", "Timeline", "render"]
