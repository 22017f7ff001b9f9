"""An in-memory cell with a manual clock, for testing supervisors, gateways and runtimes."""

from coordinator.testing.cell import MemoryCell

__all__ = ["MemoryCell"]
