"""Find who owned one sandbox at one moment, for `audit who`."""

from typing import Any

from coordinator.engine.rules.state import State
from coordinator.engine.rules.status import sandbox_status
from coordinator.ops.audit.times import format_time
from coordinator.protocol.enums import Cause, Phase
from coordinator.protocol.events import Event, SessionReleased
from coordinator.protocol.records import Batch, Claim, Decision, Genesis
from coordinator.protocol.values import SandboxKey


class OwnerTracker:
    """A `ScanListener` that remembers a sandbox's previous owner, which the state does not keep."""

    def __init__(self, key: SandboxKey) -> None:
        self._key, self._state = key, State("")
        self._previous: str | None = None
        self._taken_away = False

    def on_record(self, offset: int, body: Genesis | Claim | Batch, state: State) -> None:
        self._state = state

    def on_event(self, decision: Decision, event: Event | None) -> None:
        if type(event) is SessionReleased and event.key == self._key:
            self._previous = self._state.replicas[event.replica].name
            self._taken_away = event.cause is not Cause.SUSPENDED

    def describe(self, state: State, seq: int, at_ms: int | None) -> dict[str, Any] | None:
        """Describe the sandbox at `at_ms`, given the state after the last batch up to then."""
        row = state.find(self._key)
        if row is None:
            return None
        at_ms = state.time.wall_ms if at_ms is None else at_ms
        status, handover, note = sandbox_status(row), None, None
        owner = state.replicas[row.session.replica] if row.session else None
        if row.phase is Phase.RESERVED:
            handover = f"{status.owner} had been offered it, and could not act yet"
        elif row.phase is Phase.RELEASING:
            handover = f"{status.owner} had been told to stop ({row.cause}), but may have acted"
        elif row.phase is Phase.PENDING and self._taken_away:
            handover = f"{self._previous} had let go, and no successor was chosen yet"
        elif owner is not None:
            if owner.deadline_ms <= state.time.cell_ms + at_ms - state.time.wall_ms:
                handover = f"{owner.name}'s lease had run out, and nobody had taken over"
            elif owner.silent or owner.ended:
                handover = f"{owner.name} had stopped renewing, and its lease was running out"
            elif not status.acknowledged:
                note = f"{owner.name} had not yet acknowledged the latest revision"
        if cause := state.ended_workspaces.get(self._key.workspace):
            note = f"its workspace had ended ({cause})"
        return status.model_dump(mode="json") | {
            "at": format_time(at_ms),
            "seq": seq,
            "handover": handover is not None,
            "previous_owner": self._previous,
            "note": handover or note,
        }
