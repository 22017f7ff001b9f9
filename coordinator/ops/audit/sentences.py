"""Describe an audit entry in one sentence."""

import json
from collections import defaultdict
from collections.abc import Iterator

from coordinator.ops.audit.entries import AuditEntry
from coordinator.protocol.codec import printable

_SENTENCES = {
    "sandbox_admitted": "admitted as generation {generation} in pool {pool}, "
    "at policy revision {policy_revision}",
    "sandbox_suspended": "suspended",
    "sandbox_resumed": "resumed",
    "sandbox_blocked": "waiting for an owner",
    "sandbox_revised": "revised, to policy revision {policy_revision} and auth epoch {auth_epoch}",
    "sandbox_restarted": "started again as generation {generation} in pool {pool}",
    "termination_sent": "replica {messenger:.8} was told to end the runtime of generation "
    "{generation}",
    "generation_stopped": "generation {generation} stopped for good",
    "sandbox_deleted": "deleted",
    "session_reserved": "offered to {owner} at epoch {epoch}",
    "session_activated": "active on {owner} at epoch {epoch}",
    "session_explained": "{owner} reported on epoch {epoch}",
    "revision_acknowledged": "{owner} acknowledged a revision",
    "idle_limit_set": "its limit on idle time was set to {seconds} s",
    "activity_reported": "{owner} reported that it is {use}",
    "program_pinned": "{owner} pinned the hash of a program at its first use",
    "suspend_advised": "its authority was {advice}",
    "move_planned": "replica {successor:.8} was told to prepare for it",
    "release_requested": "{owner} was asked to release epoch {epoch} when it has no work",
    "release_cancelled": "{owner} keeps epoch {epoch}",
    "release_ordered": "{owner} was told to release epoch {epoch}",
    "session_released": "{owner} no longer holds epoch {epoch}",
    "replica_joined": "{owner} joined pool {pool} with room for {capacity}",
    "lease_renewed": "{owner} renewed its lease",
    "directives_applied": "{owner} applied its directives up to number {number}",
    "replica_fell_silent": "{owner} fell silent",
    "replica_cordoned": "{owner} was cordoned",
    "replica_uncordoned": "{owner} was uncordoned",
    "drain_started": "{owner} began to drain",
    "replica_ended": "{owner} ended",
    "key_added": "key {id} was added for {role} {holder}",
    "key_revoked": "key {key} was revoked",
    "pool_declared": "pool {pool} was declared",
    "pool_rebalanced": "pool {pool} was rebalanced",
    "authority_declared": "authority {authority} was declared",
    "authority_revoked": "authority {authority} was revoked",
    "workspace_declared": "workspace {workspace} was declared",
    "workspace_ended": "workspace {workspace} ended",
    "canary_set": "{percent}% of workspace {workspace} was bound to a canary pool",
    "level_raised": "the format level was raised to {level}",
    "deletions_compacted": "deleted sandboxes of workspace {workspace} lost their statuses",
    "policy_stored": "policy {digest} was stored",
    "input_gap_found": "messages on the {lane} lane may have been lost",
    "refused": "refused to {command}",
    "set_aside": "messages with no known sender were set aside",
    "term_claimed": "worker {worker} took the cell, in term {term}",
    "log_recovered": "the log was recovered as incarnation {incarnation}; all generations stopped",
}


def sentence(entry: AuditEntry) -> str:
    detail = entry.detail or {}
    revision = detail.get("revision")
    values = {**entry._asdict(), **detail, **(revision if isinstance(revision, dict) else {})}
    values["owner"] = f"{entry.replica_name or 'replica'} ({(entry.replica or '')[:8]})"
    values["use"] = "idle" if "idle_since_ms" in detail else "in use"
    values["advice"] = f"{'' if 'seconds' in detail else 'no longer '}advised to suspend it"
    text = _SENTENCES[entry.kind].format_map(defaultdict(str, values))
    if entry.reason and entry.reason not in text:
        text += f": {entry.reason}"
    if "message" in detail:
        text += f" ({detail['message']})"
    elif entry.kind == "session_explained":
        text += " (nothing is wrong any more)"
    text += "".join(f", {words}" for words in _new_values(entry))
    if entry.key is not None:
        relayed = " over the HTTP API" if entry.via else ""
        text += f", asked by {entry.role or 'a revoked key'} {entry.holder or ''}".rstrip()
        text += f" with key {entry.key}{relayed}"
    elif entry.command is not None:
        text += ", asked by another tenant"
    for name, said in (("actor", entry.actor), ("reason", entry.actor_reason)):
        text += f"; {name} {json.dumps(said, ensure_ascii=False)}" if said else ""
    return printable(text)


def _new_values(entry: AuditEntry) -> Iterator[str]:
    detail = entry.detail or {}
    if address := detail.get("runtime_address"):
        yield f"with its runtime at {address}"
    if entry.kind == "sandbox_resumed" and "runtime_key" in detail:
        yield "with a new runtime key"
    if "by_parent" in detail:
        yield "as its parent process reported"
    if "labels" in detail:
        pairs = ",".join(f"{key}={value}" for key, value in sorted(detail["labels"].items()))
        yield f"with labels {pairs}" if pairs else "with no labels"
