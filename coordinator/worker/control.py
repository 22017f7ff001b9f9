"""The flags by which a worker tells a cell's runner to lead, step down or stop."""

import asyncio


class RunnerControl:
    def __init__(self) -> None:
        self.assigned = False
        self.claim_requested = False
        """The consumer group has assigned the cell since the last claim. A deposed worker may never
        learn that it lost its assignment, so it claims at once only on a new one."""
        self.step_down = False
        self.stopping = False
        self.changed = asyncio.Event()
        self.warm = asyncio.Event()
        """The runner sets it once it has read the cell's state, or has found that it cannot."""

    def assign(self, assigned: bool) -> None:
        self.assigned = self.claim_requested = assigned
        self.step_down = not assigned
        self.changed.set()

    def stop(self) -> None:
        self.stopping = True
        self.changed.set()
