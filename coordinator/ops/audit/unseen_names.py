"""Detect a misspelt name in a filter, which would otherwise look like an empty result."""

from coordinator.engine.rules.state import State
from coordinator.errors import Refused
from coordinator.ops.audit.entries import SHORTEST_PREFIX, Filter
from coordinator.protocol.codec import printable
from coordinator.protocol.enums import Reason
from coordinator.protocol.events import Event, PoolDeclared, ReplicaJoined, WorkspaceDeclared
from coordinator.protocol.records import Batch, Claim, Decision, Genesis
from coordinator.protocol.values import SandboxKey

_FIELDS = ("workspace", "sandbox", "pool", "replica")


class UnseenNames:
    """A `ScanListener` that tracks which of a filter's names have not appeared yet."""

    def __init__(self, wanted: Filter) -> None:
        self._wanted = wanted
        self.fields = {field for field in _FIELDS if getattr(wanted, field) is not None}

    def look_in(self, state: State) -> None:
        """Mark the names in `state` as seen. The state omits old replicas and refused commands."""
        wanted = self._wanted
        if wanted.workspace in state.workspaces:
            self.fields.discard("workspace")
        if wanted.pool in state.pools:
            self.fields.discard("pool")
        if any(wanted.matches_replica(row.id, row.name) for row in state.replicas.values()):
            self.fields.discard("replica")
        workspaces = state.workspaces if wanted.workspace is None else [wanted.workspace]
        if any(state.find(SandboxKey(name, wanted.sandbox or "")) for name in workspaces):
            self.fields.discard("sandbox")

    def on_record(self, offset: int, body: Genesis | Claim | Batch, state: State) -> None:
        if isinstance(body, Genesis):
            self.look_in(state)

    def on_event(self, decision: Decision, event: Event | None) -> None:
        about, wanted = event or decision.asked, self._wanted
        if self._is_the_sandbox(getattr(about, "workspace", None), getattr(about, "sandbox", None)):
            self.fields.discard("sandbox")
        name = event.name if isinstance(event, ReplicaJoined) else None
        if wanted.matches_replica(getattr(about, "replica", None), name):
            self.fields.discard("replica")
        if isinstance(event, WorkspaceDeclared) and event.workspace == wanted.workspace:
            self.fields.discard("workspace")
        if isinstance(event, PoolDeclared) and event.pool == wanted.pool:
            self.fields.discard("pool")

    def refusal(self) -> Refused | None:
        """Describe the first name that is still unseen."""
        field = next((field for field in _FIELDS if field in self.fields), None)
        if field is None:
            return None
        reason = Reason.UNKNOWN_NAME
        detail = f"the log names no {field} {getattr(self._wanted, field)!r}"
        if field == "sandbox":
            reason, workspace = Reason.UNKNOWN_SANDBOX, self._wanted.workspace
            detail += f" in workspace {workspace}" if workspace else ""
        elif field == "replica":
            reason = Reason.UNKNOWN_REPLICA
            detail += f"; give a name, or at least the first {SHORTEST_PREFIX} digits of an id"
        return Refused(reason, printable(detail))

    def _is_the_sandbox(self, workspace: str | None, sandbox: str | None) -> bool:
        return sandbox == self._wanted.sandbox and self._wanted.workspace in (None, workspace)
