"""A real fence for every generation, which notes each write that it lets through."""

from collections.abc import Callable
from typing import Any

from coordinator.chaos.checker.history import Box, Write
from coordinator.clock import Clock
from coordinator.errors import Fenced
from coordinator.protocol.keys import SigningKey
from coordinator.sdk.fence import Fence
from coordinator.transport.connection import Connection


class Runtimes:
    def __init__(
        self,
        connection: Connection,
        key: SigningKey,
        clock: Clock,
        writes: list[Write],
        now: Callable[[], float],
    ) -> None:
        """`clock` is the runtimes' own, and `now` is the history's."""
        self._connection, self._key, self._clock = connection, key, clock
        self._writes, self._now = writes, now
        self.fences: dict[tuple[Box, str], Fence] = {}
        self.stale_writes = 0

    def answer(self, workspace: str, sandbox: str, generation: str, verb: str, *given: Any) -> Any:
        box = Box(workspace, sandbox)
        fence = self.fences.get((box, generation)) or self.boot(box, generation)
        if verb != "write":
            verbs: dict[str, Callable[..., object]] = {
                "challenge": fence.challenge,
                "accept": fence.accept,
                "activate": fence.activate,
            }
            return verbs[verb](*given)
        epoch, replica = given
        try:
            fence.check(epoch)
        except Fenced:
            self.stale_writes += epoch < fence.epoch
            raise
        return self._writes.append(Write(box, generation, epoch, replica, self._now()))

    def boot(self, box: Box, generation: str) -> Fence:
        """Start a runtime, or start it again with all memory of epochs lost."""
        connection = self._connection

        class Seeded(Fence):
            _entropy = staticmethod(connection.entropy)

        fence = self.fences[box, generation] = Seeded(
            self._key,
            root=connection.root,
            cell=connection.cell,
            workspace=box.workspace,
            sandbox=box.id,
            generation=generation,
            clock=self._clock,
        )
        return fence
