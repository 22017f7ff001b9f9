"""Run a real fence for every generation, and record each write that it lets through."""

from collections.abc import Callable
from typing import Any

from coordinator.chaos.checker.history import FencedWrite, SandboxRef
from coordinator.clock import Clock
from coordinator.dev.local.rpc import FENCE_CALLS
from coordinator.errors import Fenced
from coordinator.protocol.keys import SigningKey
from coordinator.sdk.fence import Fence
from coordinator.transport.connection import Connection


class RecordingRuntimes:
    def __init__(
        self,
        connection: Connection,
        key: SigningKey,
        clock: Clock,
        writes: list[FencedWrite],
        now: Callable[[], float],
    ) -> None:
        """`clock` is the runtimes' own, and `now` timestamps the history."""
        self._connection, self._key, self._clock = connection, key, clock
        self._writes, self._now = writes, now
        self.fences: dict[tuple[SandboxRef, str], Fence] = {}
        self.stale_writes = 0

    def answer(self, workspace: str, name: str, generation: str, verb: str, *given: Any) -> Any:
        sandbox = SandboxRef(workspace, name)
        fence = self.fences.get((sandbox, generation)) or self.boot(sandbox, generation)
        if verb in FENCE_CALLS:
            return getattr(fence, verb)(*given)
        epoch, replica = given
        try:
            fence.check(epoch)
        except Fenced:
            self.stale_writes += epoch < fence.epoch
            raise
        return self._writes.append(FencedWrite(sandbox, generation, epoch, replica, self._now()))

    def boot(self, sandbox: SandboxRef, generation: str) -> Fence:
        """Start a runtime, or start it again with all memory of epochs lost."""
        connection = self._connection

        class Seeded(Fence):
            _entropy = staticmethod(connection.entropy)

        fence = self.fences[sandbox, generation] = Seeded(
            self._key,
            root=connection.root,
            cell=connection.cell,
            workspace=sandbox.workspace,
            sandbox=sandbox.id,
            generation=generation,
            clock=self._clock,
        )
        return fence
