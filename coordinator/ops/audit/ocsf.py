"""Convert an audit entry to an OCSF 1.8.0 Entity Management event."""

from typing import Any

from coordinator.ops.audit.entries import RECOVERED, REFUSED, SET_ASIDE, AuditEntry
from coordinator.ops.audit.sentences import sentence

VERSION = "1.8.0"
CLASS_UID = 3004
OTHER = 99
_ACTIVITIES = {
    (1, "Create"): ["sandbox_admitted", "key_added", "policy_stored"],
    (4, "Delete"): ["sandbox_deleted"],
    (5, "Move"): ["sandbox_restarted"],
    (6, "Enroll"): ["session_reserved", "replica_joined"],
    (7, "Unenroll"): ["session_released", "replica_ended"],
    (8, "Enable"): ["replica_uncordoned"],
    (9, "Disable"): [
        *("generation_stopped", "key_revoked", "authority_revoked"),
        *("workspace_ended", "replica_cordoned"),
    ],
    (10, "Activate"): ["session_activated"],
    (11, "Deactivate"): ["release_ordered", "drain_started"],
    (12, "Suspend"): ["sandbox_suspended"],
    (13, "Resume"): ["sandbox_resumed"],
    (OTHER, "Refuse"): [REFUSED, SET_ASIDE],
}
_ACTIVITY_OF = {kind: activity for activity, kinds in _ACTIVITIES.items() for kind in kinds}
_SEVERITIES = {REFUSED: (2, "Low"), SET_ASIDE: (2, "Low"), RECOVERED: (4, "High")}
_SEVERITIES["input_gap_found"] = 3, "Medium"
_OWN_FIELDS = (
    *("seq", "offset", "generation", "epoch", "phase", "policy_revision", "pool"),
    *("replica", "replica_name", "command", "via", "detail", "actor", "actor_reason"),
)


def event(entry: AuditEntry, cell: str) -> dict[str, Any]:
    activity_id, activity = _ACTIVITY_OF.get(entry.kind, (3, "Update"))
    severity_id, severity = _SEVERITIES.get(entry.kind, (1, "Informational"))
    failed = activity_id == OTHER
    metadata = {
        "version": VERSION,
        "uid": entry.id,
        "product": {"name": "sandbox-coordinator"},
        "log_name": cell,
        "event_code": entry.kind,
        "tenant_uid": entry.workspace,
        "correlation_uid": entry.command_id,
    }
    user = {"name": entry.holder, "credential_uid": entry.key, "type": entry.role, "type_id": OTHER}
    return _present(
        {
            "class_uid": CLASS_UID,
            "class_name": "Entity Management",
            "category_uid": 3,
            "category_name": "Identity & Access Management",
            "activity_id": activity_id,
            "activity_name": activity,
            "type_uid": CLASS_UID * 100 + activity_id,
            "time": entry.time_ms,
            "severity_id": severity_id,
            "severity": severity,
            "status_id": 2 if failed else 1,
            "status": "Failure" if failed else "Success",
            "status_code": entry.reason,
            "message": sentence(entry),
            "metadata": _present(metadata),
            "entity": {**_entity(entry, cell), "type_id": OTHER},
            "actor": {"user": _present({"uid": entry.key, **user})} if entry.key else None,
            "unmapped": _present({name: getattr(entry, name) for name in _OWN_FIELDS}),
        }
    )


def _entity(entry: AuditEntry, cell: str) -> dict[str, Any]:
    detail = entry.detail or {}
    for kind, name in (
        ("sandbox", entry.sandbox),
        ("replica", entry.replica),
        ("workspace", entry.workspace),
        ("pool", entry.pool),
        ("authority", detail.get("authority")),
        ("key", detail.get("id") or detail.get("key")),
        ("policy", detail.get("digest")),
    ):
        if name is not None:
            return {"type": kind, "uid": name}
    return {"type": "cell", "uid": cell}


def _present(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}
