"""Replay the accepted log into a model of the cell, and find violations in the log itself."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from hashlib import sha256
from typing import NamedTuple

from coordinator.chaos.checker.chain import AcceptedBatch, Fields, key_id
from coordinator.chaos.checker.history import BAD_POLICY, COMPACTED, SandboxRef, Status

RETIRED_KEYS_REFUSED = 8
_GOALS = {"sandbox_suspended": "suspended", "sandbox_resumed": "pending"}
_SINCE_LEVEL_2 = {
    *("leases_renewed", "deletions_compacted", "session_explained", "spent", "actor", "reason"),
    *("runtime_address", "labels", "message", "rejected", "address"),
    *("move_planned", "release_requested", "release_cancelled", "busy_by_ms", "by_parent"),
    *("activity_reported", "suspend_advised", "idle_limit_set"),
    *("program_pinned", "termination_sent"),
}
"""The kinds of event, and the fields of events and requests, that level 1 cannot hold."""


class Violation(NamedTuple):
    guarantee: int
    text: str


@dataclass
class SandboxModel:
    """What the log says about one sandbox."""

    goal: str = "stopped"
    pool: str | None = None
    generation: str | None = None
    epoch: int = 0
    owner: str | None = None
    session_phase: str | None = None
    policy_revision: int = 0
    auth_epoch: int = 0
    deleted_at: float = float("inf")
    compacted: bool = False
    has_bad_policy: bool = False
    runtime_key: bytes | None = None
    retired_keys: list[bytes] = field(default_factory=list)
    retired: dict[str, float] = field(default_factory=dict)
    statuses: dict[Status, float] = field(default_factory=dict)
    """Every status that it has had, and when the log first held it."""
    activations: dict[tuple[int, str, str | None], float] = field(default_factory=dict)
    """When the log first held each activation, by epoch, replica and generation."""

    @property
    def status(self) -> Status:
        phase = self.session_phase or self.goal
        return Status(self.generation, phase, self.epoch, self.owner, self.policy_revision)


class LogModel:
    def __init__(self) -> None:
        self.sandboxes: defaultdict[SandboxRef, SandboxModel] = defaultdict(SandboxModel)
        self.keys: dict[str, tuple[str, str]] = {}
        self.workspaces: dict[str, Fields] = {}
        self.replicas: dict[str, Fields] = {}
        self.cordoned: dict[str, bool] = {}
        self.ended: dict[tuple[str, str], float] = {}
        """When each key, replica and workspace ended."""
        self.answers: defaultdict[tuple[str, str], list[tuple[float, bool]]] = defaultdict(list)
        """By sender and command id: when it was decided, and whether it was accepted."""
        self.applied: dict[str, str] = {}
        """The kind of each command that was accepted, by its id."""
        self.grace_s, self.level = 0.0, 1
        self.violations: list[Violation] = []
        self.counts: Counter[str] = Counter()
        self._canaries: dict[str, str | None] = {}
        self._templates: dict[str, Fields] = {}
        self._batch = AcceptedBatch(0, 0.0, [])

    def add(self, batch: AcceptedBatch) -> None:
        self._batch = batch
        for decision in batch.decisions:
            if asked := decision.get("asked"):
                self._require_readable(asked)
                self._apply_request(asked, decision)
            for event in decision["events"]:
                cause = event.get("cause") or event.get("standing")
                self.counts[f"{event['kind']}: {cause}" if cause else event["kind"]] += 1
                if "sandbox" in event:
                    self._apply_sandbox_event(event["kind"], event)
                else:
                    self._apply_cell_event(event["kind"], event)
                self._require_readable(event)
            self._require_terminated_to_have_stopped(decision["events"])
        stated = f"its frame states level {batch.level}, and the log is at {self.level}"
        self._require(batch.level == self.level, 7, stated)

    def may_command(self, key: str, workspace: str) -> bool:
        authority = self.workspaces.get(workspace, {}).get("authority")
        return self.keys.get(key) == ("authority", authority)

    def _require(self, holds: object, guarantee: int, otherwise: str) -> None:
        if not holds:
            self.violations.append(Violation(guarantee, f"batch {self._batch.seq}: {otherwise}"))

    def _require_terminated_to_have_stopped(self, events: list[Fields]) -> None:
        for event in (each for each in events if each["kind"] == "termination_sent"):
            state = self.sandboxes[sandbox := SandboxRef(event["workspace"], event["sandbox"])]
            has_stopped = state.goal == "deleted" or event["generation"] in state.retired
            self._require(has_stopped, 8, f"the runtime of {sandbox} was ended while it could run")

    def _require_readable(self, fields: Fields) -> None:
        if self._batch.level < 2 and (newer := _SINCE_LEVEL_2 & {fields["kind"], *fields}):
            self._require(False, 7, f"a reader of level 1 cannot read {min(newer)}")

    def _apply_request(self, asked: Fields, decision: Fields) -> None:
        key, kind, refusal = asked["key"], asked["kind"], decision.get("refusal")
        self.counts[f"refused: {refusal['reason']}" if refusal else f"asked: {kind}"] += 1
        if "command_id" in asked and kind != "repeat" and key in self.keys:
            answers = self.answers[self.keys[key][1], asked["command_id"]]
            answers.append((self._batch.landed, not refusal))
            if not refusal:
                self.applied[asked["command_id"]] = kind
            twice = not refusal and sum(accepted for _, accepted in answers) > 1
            self._require(not twice, 3, f"command {asked['command_id']} was applied twice")
        if refusal:
            self._require(not decision["events"], 3, f"a refused {kind} had an effect")
            return
        self._require(("key", key) not in self.ended, 5, f"revoked key {key} was obeyed")
        if "sandbox" in asked:
            touched = {asked["workspace"], *(e.get("workspace") for e in decision["events"])}
            entitled = all(self.may_command(key, name) for name in touched if name)
        else:
            role, holder = self.keys.get(key, ("", ""))
            own = (self._is_its_own_workspace(holder, event) for event in decision["events"])
            entitled = role == "operator" or (role == "authority" and all(own))
        self._require(entitled, 6, f"key {key} had no right to this {kind}")

    def _is_its_own_workspace(self, authority: str, event: Fields) -> bool:
        pools = [each["pool"] for each in self._templates.get(authority, {}).values()]
        known = self.workspaces.get(event.get("workspace", ""))
        if event["kind"] == "workspace_declared" and known is None:
            return bool(
                event["terms"]["authority"] == authority and event["terms"]["pool"] in pools
            )
        is_own = bool(pools and known and known["authority"] == authority)
        return is_own and event["kind"] == "workspace_ended"

    def _apply_cell_event(self, kind: str, event: Fields) -> None:
        landed = self._batch.landed
        if kind == "key_added":
            name = key_id(event["key"])
            self._require(("key", name) not in self.ended, 5, f"revoked key {name} returned")
            self.keys[name] = event["role"], event["holder"]
        elif kind == "key_revoked":
            self.ended.setdefault(("key", event["key"]), landed)
        elif kind == "pool_declared":
            self.grace_s = max(self.grace_s, event["terms"]["outage_grace_ms"] / 1000)
        elif kind == "authority_declared":
            self._templates[event["authority"]] = event["terms"].get("templates") or {}
        elif kind == "workspace_declared":
            is_gone = ("workspace", event["workspace"]) in self.ended
            self._require(not is_gone, 5, f"deleted workspace {event['workspace']} returned")
            self.workspaces[event["workspace"]] = event["terms"]
        elif kind == "level_raised":
            self._require(event["level"] > self.level, 5, "the format level did not rise")
            self.level = event["level"]
        elif kind == "deletions_compacted":
            for name in event["sandboxes"]:
                state = self.sandboxes[SandboxRef(event["workspace"], name)]
                self._require(state.status.phase == "deleted", 7, f"{name} was compacted in use")
                state.compacted = True
                state.statuses.setdefault(COMPACTED, landed)
        elif kind == "leases_renewed":
            for start in (f"{renewal[0]:08x}" for renewal in event["renewals"]):
                self._require_live(next((r for r in self.replicas if r.startswith(start)), start))
        elif kind == "canary_set":
            self._canaries[event["workspace"]] = event.get("pool")
        elif kind == "workspace_ended" and event["cause"] == "workspace_deleted":
            self.ended.setdefault(("workspace", event["workspace"]), landed)
        elif kind in ("drain_started", "replica_cordoned", "replica_uncordoned"):
            self.cordoned[event["replica"]] = kind != "replica_uncordoned"
        elif kind == "replica_ended":
            self.ended.setdefault(("replica", event["replica"]), landed)
        elif kind in ("replica_joined", "lease_renewed"):
            self._require_live(event["replica"])
            if kind == "replica_joined":
                self.replicas[event["replica"]] = event
                enrolled = self.keys.get(event["enrolled_by"]) == ("enrolment", event["pool"])
                self._require(enrolled, 6, f"replica {event['name']} chose its own pool")

    def _require_live(self, replica: str) -> None:
        self._require(("replica", replica) not in self.ended, 5, f"ended {replica} returned")

    def _apply_sandbox_event(self, kind: str, event: Fields) -> None:
        sandbox = SandboxRef(event["workspace"], event["sandbox"])
        state = self.sandboxes[sandbox]
        if kind in ("sandbox_admitted", "sandbox_restarted", "sandbox_resumed", "session_reserved"):
            gone = state.goal == "deleted" or ("workspace", sandbox.workspace) in self.ended
            self._require(not gone, 5, f"deleted {sandbox} returned by {kind}")
        if kind in ("sandbox_admitted", "sandbox_restarted"):
            self._new_generation(sandbox, state, event)
        if "runtime_key" in event:
            self._new_runtime_key(sandbox, state, event)
        if kind in ("sandbox_admitted", "sandbox_revised"):
            new = event["revision"]["policy_revision"], event["revision"]["auth_epoch"]
            rises = new[0] >= state.policy_revision and new[1] >= state.auth_epoch
            self._require(rises, 5, f"an older revision of {sandbox} returned")
            state.policy_revision, state.auth_epoch = new
            digest = event["revision"].get("policy_digest")
            state.has_bad_policy = digest == sha256(BAD_POLICY).digest()
        elif kind in _GOALS:
            state.goal = _GOALS[kind]
        elif kind == "sandbox_deleted":
            state.goal, state.deleted_at = "deleted", min(state.deleted_at, self._batch.landed)
        elif kind == "generation_stopped":
            state.retired.setdefault(event["generation"], self._batch.landed)
            if state.pool is None or event["generation"] == state.generation:
                state.goal, state.generation = "stopped", event["generation"]
        elif "epoch" in event:
            self._apply_session_event(sandbox, state, kind, event)
        if state.pool is None:
            self.counts["removal before its admission"] += 1
        state.statuses.setdefault(state.status, self._batch.landed)

    def _new_runtime_key(self, sandbox: SandboxRef, state: SandboxModel, event: Fields) -> None:
        returned = event["runtime_key"] in state.retired_keys[-RETIRED_KEYS_REFUSED:]
        self._require(not returned, 5, f"a retired runtime key of {sandbox} returned")
        if event["kind"] == "sandbox_resumed" and state.runtime_key is not None:
            self._require(self._batch.level >= 2, 7, "a reader of level 1 cannot read a new key")
            attached = state.session_phase in ("reserved", "active")
            self._require(not attached, 5, f"{sandbox} kept its session with a retired runtime key")
            state.retired_keys.append(state.runtime_key)
        state.runtime_key = event["runtime_key"]

    def _new_generation(self, sandbox: SandboxRef, state: SandboxModel, event: Fields) -> None:
        if state.generation is not None:
            state.retired.setdefault(state.generation, self._batch.landed)
        state.generation, state.pool = event["generation"], event["binding"]["pool"]
        retired = state.generation in state.retired
        self._require(not retired, 5, f"a retired run of {sandbox} returned")
        pools = self.workspaces[sandbox.workspace]["pool"], self._canaries.get(sandbox.workspace)
        self._require(state.pool in pools, 6, f"{sandbox} was bound to another workspace's pool")
        if event.get("cause") != "migrated":
            state.goal = "pending"

    def _apply_session_event(
        self, sandbox: SandboxRef, state: SandboxModel, kind: str, event: Fields
    ) -> None:
        epoch, replica = event["epoch"], event["replica"]
        if kind == "session_reserved":
            self._require(state.owner is None, 1, f"{sandbox} was reserved while it had an owner")
            rises, retired = epoch > state.epoch, state.generation in state.retired
            self._require(rises, 2, f"{sandbox} went from epoch {state.epoch} to {epoch}")
            self._require(not retired, 5, f"a retired run of {sandbox} ran")
            self._require_live(replica)
            in_pool = self.replicas.get(replica, {}).get("pool") == state.pool
            self._require(in_pool, 6, f"{sandbox} went to a replica outside its pool")
            state.epoch, state.owner, state.session_phase = epoch, replica, "reserved"
        elif (epoch, replica) != (state.epoch, state.owner):
            self._require(False, 1, f"the session of {sandbox} in {kind} is not the current one")
        elif kind == "session_activated":
            state.session_phase = "active"
            state.activations[epoch, replica, state.generation] = self._batch.landed
        elif kind == "release_ordered":
            state.session_phase = "releasing"
        elif kind == "session_released":
            blamed = event.get("rejected") and not state.has_bad_policy
            self._require(not blamed, 8, f"a good policy of {sandbox} was recorded as rejected")
            state.owner = state.session_phase = None
