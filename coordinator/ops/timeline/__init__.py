"""Ownership over time, as one HTML page that needs nothing else."""

from coordinator.ops.timeline.page import Band, Bar, Mark, Table, Timeline, render

__all__ = ["Band", "Bar", "Mark", "Table", "Timeline", "render"]
