"""Feed `Standings` from a scan of the log."""

from coordinator.engine.rules.state import State
from coordinator.ops.timeline.standings import Standings
from coordinator.protocol.events import Event, ReplicaEvent, SandboxEvent
from coordinator.protocol.records import Batch, Claim, Decision, Genesis
from coordinator.protocol.values import SandboxKey


class StandingsListener:
    """A `ScanListener`. It learns that a batch is complete only from the next, or from `settle`."""

    def __init__(self, standings: Standings) -> None:
        self._standings, self.state = standings, State("")
        self._keys: dict[SandboxKey, None] = {}
        self._replicas: dict[str, None] = {}

    def on_record(self, offset: int, body: Genesis | Claim | Batch, state: State) -> None:
        self.settle()
        if state is not self.state:
            self.state = state
            self._standings.reset(state)

    def on_event(self, decision: Decision, event: Event | None) -> None:
        if isinstance(event, SandboxEvent):
            self._keys[event.key] = None
        elif isinstance(event, ReplicaEvent):
            self._replicas[event.replica] = None

    def settle(self) -> Standings:
        self._standings.update(self.state, self._keys, self._replicas)
        self._keys, self._replicas = {}, {}
        return self._standings
