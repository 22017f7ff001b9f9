"""Run a real fence for every generation, and record each write that it lets through."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from coordinator.chaos.checker.history import FencedWrite, SandboxRef
from coordinator.clock import Clock
from coordinator.dev.local.rpc import FENCE_CALLS
from coordinator.errors import Fenced
from coordinator.protocol.keys import PublicKey, SigningKey
from coordinator.sdk.fence import Fence
from coordinator.transport.connection import Connection

RuntimeRef = tuple[SandboxRef, str]
"""A sandbox and a generation."""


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
        self._connection, self._clock = connection, clock
        self._keys = {key.public.id: key}
        self._writes, self._now = writes, now
        self.fences: dict[RuntimeRef, Fence] = {}
        self._booted = defaultdict[RuntimeRef, tuple[str, int]](lambda: (key.public.id, 0))
        """Each runtime's key, and the highest epoch that has dialled it."""
        self.stale_writes = 0

    def answer(self, workspace: str, name: str, generation: str, verb: str, *given: Any) -> Any:
        run = sandbox, _ = SandboxRef(workspace, name), generation
        if verb == "dial":
            return self._dial(run, *given)
        fence = self.fences.get(run) or self.boot(*run)
        if verb in (*FENCE_CALLS, "terminate"):
            return getattr(fence, verb)(*given)
        epoch, replica = given
        try:
            fence.check(epoch)
        except Fenced:
            self.stale_writes += epoch < fence.epoch
            raise
        return self._writes.append(FencedWrite(sandbox, generation, epoch, replica, self._now()))

    def new_key(self) -> PublicKey:
        key = SigningKey.from_seed(self._connection.entropy(32))
        self._keys[key.public.id] = key
        return key.public

    def _dial(self, run: RuntimeRef, key_id: str, epoch: int) -> None:
        """Replace the runtime if a later session names another key than the one that it has."""
        known_key, since_epoch = self._booted[run]
        if key_id != known_key and epoch < since_epoch:
            raise Fenced("no runtime holds that key any more")
        self._booted[run] = key_id, max(epoch, since_epoch)
        if key_id != known_key:
            self.boot(*run)

    def boot(self, sandbox: SandboxRef, generation: str) -> Fence:
        """Start a runtime, or start it again with all memory of epochs lost."""
        connection = self._connection

        class Seeded(Fence):
            _entropy = staticmethod(connection.entropy)

        fence = self.fences[sandbox, generation] = Seeded(
            self._keys[self._booted[sandbox, generation][0]],
            root=connection.root,
            cell=connection.cell,
            workspace=sandbox.workspace,
            sandbox=sandbox.id,
            generation=generation,
            clock=self._clock,
        )
        return fence
