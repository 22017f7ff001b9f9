"""Turn the log into audit entries: what happened, who asked, and the sandbox's state after."""

import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, get_args

from coordinator.engine.rules.state import State
from coordinator.ops.audit.revision_diffs import RevisionDiffs
from coordinator.ops.audit.times import LogPoint, format_time
from coordinator.protocol import events as e
from coordinator.protocol.codec import as_json, encode
from coordinator.protocol.enums import Role
from coordinator.protocol.keys import key_id
from coordinator.protocol.records import Batch, Claim, Decision, Genesis, RequestInfo
from coordinator.protocol.values import SandboxKey, digest_of, first_count

REFUSED, SET_ASIDE, CLAIMED, RECOVERED = "refused", "set_aside", "term_claimed", "log_recovered"
ROUTINE = frozenset(["lease_renewed", "directives_applied", "deletions_compacted"])
ROUTINE |= {"activity_reported"}
KINDS = (
    # A scan reports each of `LeasesRenewed` as the renewal that it stands for.
    *(event.kind for event in get_args(e.Event) if event is not e.LeasesRenewed),
    *(REFUSED, SET_ASIDE, CLAIMED, RECOVERED),
)
SHORTEST_PREFIX = 6
_OWN_COLUMNS = {"kind", "workspace", "sandbox", "replica", "epoch", "generation", "cause", "pool"}
_NEVER_SHOWN = {"document", "pins", "certificate", "nonce"}
"""Policies and pins are private to their tenant, so an entry shows only a policy's digest."""


class AuditEntry(NamedTuple):
    id: str
    """The same in every export of this log."""
    time_ms: int
    seq: int
    offset: int
    kind: str
    workspace: str | None = None
    sandbox: str | None = None
    generation: str | None = None
    epoch: int | None = None
    phase: str | None = None
    policy_revision: int | None = None
    pool: str | None = None
    replica: str | None = None
    replica_name: str | None = None
    reason: str | None = None
    command: str | None = None
    command_id: str | None = None
    role: str | None = None
    holder: str | None = None
    key: str | None = None
    via: str | None = None
    detail: dict[str, Any] | None = None
    actor: str | None = None
    actor_reason: str | None = None

    def document(self) -> dict[str, Any]:
        return {"id": self.id, "time": format_time(self.time_ms), **self._asdict()}


@dataclass(frozen=True)
class Filter:
    workspace: str | None = None
    sandbox: str | None = None
    pool: str | None = None
    replica: str | None = None
    """A replica's id, a prefix of its id, or its name."""
    kinds: frozenset[str] = frozenset(KINDS) - ROUTINE
    since: LogPoint | None = None
    one_tenant: bool = False
    """Leave out whatever could tell one tenant about another."""
    with_diffs: bool = False
    """Add to the entries of one sandbox what each of its revisions changed."""

    def matches_replica(self, replica: str | None, name: str | None) -> bool:
        wanted = self.replica
        if wanted is None or wanted == name:
            return True
        return len(wanted) >= SHORTEST_PREFIX and (replica or "").startswith(wanted)


class EntryListener:
    """A `ScanListener` that calls `emit` with each entry that matches a filter."""

    def __init__(self, wanted: Filter, emit: Callable[[AuditEntry], object]) -> None:
        self._wanted, self._emit = wanted, emit
        self.muted = False
        key = SandboxKey(wanted.workspace or "", wanted.sandbox or "")
        self._diffs = RevisionDiffs(key) if wanted.with_diffs else None
        self._state = State("")
        self._at = 0, 0, 0
        self._seed, self._event_index, self._skipping = b"", 0, False
        self._untimed: list[tuple[int, Genesis | Claim]] = []

    def on_record(self, offset: int, body: Genesis | Claim | Batch, state: State) -> None:
        """Begin a record. A genesis or claim takes the last batch's time, or else the next's."""
        self._state = state
        if isinstance(body, Batch):
            self._at = body.time.wall_ms, body.seq, offset
        else:
            self._untimed.append((offset, body))
            if isinstance(body, Genesis) and body.salvage is not None:
                self._at = body.salvage.sealed_ms, first_count(body.incarnation), offset
        (time_ms, seq, _), since = self._at, self._wanted.since
        self._skipping = self.muted or bool(since and since.compare(seq, time_ms) > 0)
        while time_ms and self._untimed:
            at, earlier = self._untimed.pop(0)
            self._at, self._seed, self._event_index = (time_ms, seq, at), encode(earlier), 0
            self._emit_untimed(earlier)
        if isinstance(body, Batch):
            self._at, self._seed, self._event_index = (time_ms, seq, offset), body.previous, 0
            if body.set_aside:
                counts = {str(why): count for why, count in body.set_aside.items()}
                self._emit_cell_entry(SET_ASIDE, detail=counts)

    def on_event(self, decision: Decision, event: e.Event | None) -> None:
        self._event_index += 1
        about, wanted = event or decision.asked, self._wanted
        kind = REFUSED if event is None else event.kind
        if self._skipping or kind not in wanted.kinds:
            return
        workspace, sandbox = getattr(about, "workspace", None), getattr(about, "sandbox", None)
        whole_workspace = isinstance(event, e.WorkspaceEnded)
        if wanted.workspace not in (None, workspace):
            return
        if wanted.sandbox not in (None, sandbox) and not whole_workspace:
            return
        fields = self._subject_fields(about, workspace, sandbox)
        fields |= self._sender_fields(decision.asked, workspace)
        if event is not None:
            cause = getattr(event, "cause", None) or getattr(event, "standing", None)
            fields |= {"reason": cause and str(cause), "detail": _detail(event)}
            if self._diffs and (lines := self._diffs.after(self._state, event)) is not None:
                fields["detail"]["diff"] = lines
        elif decision.refusal is not None:
            fields |= {"reason": decision.refusal.reason}
            # A refusal that is not about a sandbox may name other tenants.
            if not wanted.one_tenant or sandbox is not None:
                fields |= {"detail": {"message": decision.refusal.detail}}
        if wanted.one_tenant and event is None and self._is_from_another_pool(fields):
            fields |= dict.fromkeys(["replica", "replica_name", "holder", "key"])
        named = wanted.matches_replica(fields["replica"], fields["replica_name"])
        if named and wanted.pool in (None, fields["pool"]):
            self._emit(self._entry(kind, workspace=workspace, sandbox=sandbox, **fields))

    def _is_from_another_pool(self, fields: dict[str, Any]) -> bool:
        """Return whether a refused report came from a replica that does not serve this sandbox."""
        replica = self._state.replicas.get(fields["replica"] or "")
        serves = replica is not None and replica.pool == fields["pool"] and "phase" in fields
        return fields.get("role") == "replica" and not serves

    def _emit_untimed(self, body: Genesis | Claim) -> None:
        if isinstance(body, Claim):
            self._emit_cell_entry(CLAIMED, detail={"term": body.term, "worker": body.worker})
        elif body.salvage is not None and not self._skipping and RECOVERED in self._wanted.kinds:
            # A recovery stops every generation, so it matches any workspace or sandbox.
            cause = {} if self._wanted.one_tenant else {"cause": body.salvage.cause}
            detail = {"incarnation": body.incarnation, **cause}
            self._emit(self._entry(RECOVERED, role=Role.ROOT.value, detail=detail))
        for event in body.events if isinstance(body, Genesis) else ():
            self.on_event(Decision(), event)

    def _emit_cell_entry(self, kind: str, **fields: Any) -> None:
        """Emit an entry about the cell as a whole, unless the filter names something in it."""
        wanted = self._wanted
        narrowed = wanted.workspace or wanted.sandbox or wanted.pool or wanted.replica
        if kind in wanted.kinds and not (narrowed or self._skipping):
            self._emit(self._entry(kind, **fields))

    def _entry(self, kind: str, **fields: Any) -> AuditEntry:
        digest = digest_of(self._state.cell.encode() + self._seed + self._event_index.to_bytes(4))
        return AuditEntry(str(uuid.UUID(bytes=digest[:16], version=5)), *self._at, kind, **fields)

    def _subject_fields(
        self, about: object, workspace: str | None, sandbox: str | None
    ) -> dict[str, Any]:
        fields: dict[str, Any] = {"pool": getattr(about, "pool", None)}
        replica = getattr(about, "replica", None)
        if row := self._state.sandboxes.get(SandboxKey(workspace or "", sandbox or "")):
            replica = replica or (row.session.replica if row.session else None)
            fields["pool"] = row.admission.pool if row.admission else None
            fields["generation"] = getattr(about, "generation", row.generation)
            fields["phase"] = row.phase.value
            fields["policy_revision"] = row.revision.policy_revision
        fields["epoch"] = getattr(about, "epoch", None) or (row.epoch if row else None)
        known = self._state.replicas.get(replica or "")
        fields["pool"] = fields["pool"] or (known.pool if known and not workspace else None)
        return fields | {"replica": replica, "replica_name": known.name if known else None}

    def _sender_fields(self, asked: RequestInfo | None, workspace: str | None) -> dict[str, Any]:
        if asked is None:
            return {}
        state, key = self._state, self._state.keys.get(asked.key)
        role, holder = (key.role.value, key.holder) if key else (None, None)
        if asked.key == asked.replica and asked.epoch is not None:
            role, holder = "replica", getattr(state.replicas.get(asked.key), "name", None)
        declared = state.workspaces.get(workspace or "")
        own = declared is not None and declared.terms.authority == holder
        if role == Role.AUTHORITY and not own and self._wanted.one_tenant:
            return {"command": asked.kind, "role": role}  # omit the other tenant's identity
        who = {"role": role, "holder": holder, "key": asked.key, "via": asked.via}
        who |= {"actor": asked.actor, "actor_reason": asked.reason}
        return {"command": asked.kind, "command_id": asked.command_id, **who}


def _detail(event: e.Event) -> dict[str, Any]:
    detail = {k: v for k, v in as_json(event).items() if k not in _OWN_COLUMNS | _NEVER_SHOWN}
    if isinstance(event, e.PolicyStored):
        detail["digest"] = digest_of(event.document).hex()
    elif isinstance(event, e.KeyAdded):
        detail["id"] = key_id(event.key)
    elif isinstance(event, e.SandboxAdmitted | e.SandboxRevised) and event.revision.policy_digest:
        detail["revision"]["policy_digest"] = event.revision.policy_digest.hex()
    return detail
