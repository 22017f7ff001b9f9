"""Find who owned one sandbox at one moment, for `audit who`."""

from typing import Any

from coordinator.engine.rules.state import State
from coordinator.engine.rules.status import sandbox_status
from coordinator.ops.audit.standings import StandingsListener
from coordinator.ops.audit.times import format_time
from coordinator.ops.timeline.standings import Standings
from coordinator.protocol.events import Event, SessionReleased
from coordinator.protocol.records import Decision
from coordinator.protocol.values import SandboxKey


class OwnerTracker(StandingsListener):
    """It also remembers the sandbox's previous owner, which the state does not keep."""

    def __init__(self, key: SandboxKey) -> None:
        super().__init__(Standings(wanted=lambda row: row.key == key))
        self._key = key
        self._previous: str | None = None

    def on_event(self, decision: Decision, event: Event | None) -> None:
        super().on_event(decision, event)
        if type(event) is SessionReleased and event.key == self._key:
            self._previous = self.state.replicas[event.replica].name

    def describe(self, state: State, seq: int, at_ms: int | None) -> dict[str, Any] | None:
        """Describe the sandbox at `at_ms`, given the state after the last batch up to then."""
        if (row := state.find(self._key)) is None:
            return None
        at_ms = state.time.wall_ms if at_ms is None else at_ms
        status, standing, note = sandbox_status(row), self.settle().at(self._key, at_ms), None
        handover = standing.why if standing else None
        if cause := state.ended_workspaces.get(self._key.workspace):
            note = f"its workspace had ended ({cause})"
        elif row.session and not status.acknowledged:
            note = f"{status.owner} had not yet acknowledged the latest revision"
        return status.model_dump(mode="json") | {
            "at": format_time(at_ms),
            "seq": seq,
            "standing": standing and standing.kind,
            "handover": handover is not None,
            "previous_owner": self._previous,
            "note": handover or note,
        }
