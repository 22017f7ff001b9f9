"""The API's request and response bodies."""

from typing import Annotated, Any, Generic, Literal, TypeVar

from pydantic import ConfigDict, Field, Strict, WithJsonSchema, model_validator

from coordinator.ops.requests.rows import Action
from coordinator.protocol.codec import MAX_FIELDS
from coordinator.protocol.keys import PublicKey
from coordinator.protocol.labels import LabelChanges, Labels, SelectorText
from coordinator.protocol.replies import PoolStatus, ReplicaStatus, SandboxStatus, WorkspaceStatus
from coordinator.protocol.values import (
    MAX_POLICY_BYTES,
    U64,
    Address,
    Count,
    Generation,
    Id,
    IdleSeconds,
    KeyText,
    Line,
    Model,
    Pins,
    PolicyHash,
    PolicyRevision,
    Protocol,
    Token,
)

T = TypeVar("T")

HistoryEnd = Literal["start", "after", "trimmed", "recovery"]
PolicyText = Annotated[str, Strict(), Field(max_length=MAX_POLICY_BYTES)]
Guard = Annotated[Generation | None, Field(description="Refuse unless this is the current one.")]
LargeInteger = Annotated[
    U64,
    WithJsonSchema(
        {
            "description": "Unsigned 64 bits. Send it as a string if your JSON would round it.",
            "anyOf": [
                {"type": "string", "pattern": "^[0-9]{1,20}$"},
                {"type": "integer", "minimum": 0},
            ],
        }
    ),
]


class Body(Model):
    model_config = ConfigDict(defer_build=False)  # FastAPI warns about a deferred body

    @model_validator(mode="before")
    @classmethod
    def _limit_entries(cls, given: Any) -> Any:
        """Refuse a long object at once, because validation would list every bad entry in it."""
        if isinstance(given, dict):
            for name, value in (("the body", given), *given.items()):
                if isinstance(value, dict) and len(value) > MAX_FIELDS:
                    raise ValueError(f"{name}: must have at most {MAX_FIELDS} entries")
        return given

    def fields(self) -> dict[str, Any]:
        """Return the body's values under the names and types that its command takes."""
        given = {name: value for name, value in self if value is not None and value is not False}
        if "policy" in given:
            given["policy"] = given["policy"].encode()
        if "runtime_key" in given:
            given["runtime_key"] = PublicKey.parse(given["runtime_key"]).raw
        if "id" in given:
            given["sandbox"] = given.pop("id")
        return given


class ChangeBody(Body):
    actor: Line | None = Field(None, description="Who asked. The log keeps it as your word.")
    reason: Line | None = Field(None, description="Why. The log keeps it as your word.")


class SelectedBody(ChangeBody):
    selector: SelectorText | None = Field(None, description="Refuse unless its labels match.")


class TermsBody(ChangeBody):
    policy: PolicyText | None = None
    policy_revision: PolicyRevision | None = None
    policy_hash: PolicyHash | None = None
    provider_revision: LargeInteger | None = None
    config_revision: LargeInteger | None = None
    auth_epoch: LargeInteger | None = None
    suspend_after_idle: IdleSeconds | None = Field(None, description="In seconds. 0 means never.")


class RunBody(ChangeBody):
    generation: Generation
    runtime_key: KeyText | None = None
    node: Id | None = None
    protocol: Protocol | None = None
    runtime_address: Address | None = None


class AdmitBody(RunBody, TermsBody):
    id: Id
    pins: Pins | None = None
    labels: Labels | None = None


class GenerationBody(SelectedBody):
    generation: Guard = None


class GuardBody(GenerationBody):
    if_idle_since: Count | None = Field(
        None, description="A status's `idle_since_ms`. Refuse if it has had any work since."
    )


class ResumeBody(ChangeBody):
    generation: Guard = None
    node: Id | None = None
    runtime_address: Address | None = None
    runtime_key: KeyText | None = Field(None, description="It retires the one before.")


class ReviseBody(GenerationBody, TermsBody):
    labels: LabelChanges | None = Field(None, description="Merged in. A null removes one.")
    if_changed: Annotated[bool, Strict()] | None = Field(
        None, description="A policy that it already has does not take the next revision."
    )


class RevokeBody(SelectedBody):
    generation: Generation | None = None
    current: Literal[True] | None = Field(None, description="In place of `generation`.")


class VerifyBody(Body):
    epoch: Count
    challenge: Id
    proof: Token


class PolicyView(Model):
    policy: str | None = Field(description="The document, or null if it has none.")
    policy_revision: int


class Verdict(Model):
    owner: bool
    why_not: str | None = None
    sandbox: SandboxStatus | None = None


class Problem(Model):
    error: str
    message: str
    command_id: str | None = Field(
        None, description="With 504: the Idempotency-Key to repeat with."
    )


class SandboxPage(Model):
    sandboxes: list[SandboxStatus]
    next: str | None = Field(description="The `after` of the next page, or null at the end.")
    cursor: str = Field(description="The `after` from which events continue this page.")


class EventView(Model):
    id: str
    time_ms: int
    kind: str
    workspace: str | None = None
    sandbox: str | None = None
    generation: str | None = None
    epoch: int | None = None
    replica: str | None = None
    replica_name: str | None = None
    pool: str | None = None
    cause: str | None = None
    message: str | None = None
    asked_by: str | None = Field(None, description="The role and the holder of the key that asked.")
    actor: str | None = None
    actor_reason: str | None = None


class EventPage(Model):
    events: list[EventView]
    cursor: str


class HistoryPage(EventPage):
    next: str | None = Field(description="The `before` of the next page, or null at the end.")
    end: HistoryEnd | None = Field(description="Why there is no next page.")


class RequestView(Model):
    id: str
    short_id: str = Field(description="What `policy suggest` takes.")
    time: str
    time_ms: int
    workspace: str
    sandbox: str
    generation: str | None
    epoch: int
    replica: str | None
    action: Action = Field(description="`missing` stands for records that may have been lost.")
    request: str | None
    method: str | None
    scheme: str | None
    host: str | None
    port: int | None
    path: str | None
    call: dict[str, Any] | None
    status: int | None
    error: str | None
    reason: str | None
    rule: str | None
    policy_revision: int | None
    program: str | None
    caller: str | None
    bytes_sent: int | None
    bytes_received: int | None
    first_id: str | None


class RequestPage(Model):
    events: list[RequestView]
    cursor: str
    next: str | None = Field(description="The `before` of the next page, or null at the end.")
    end: HistoryEnd | None = Field(description="Why there is no next page.")
    unverified: int = Field(description="How many batches no owner had signed.")


class UsageView(Model):
    cell: str
    workspace: str | None = Field(description="Null in a sum over all of them.")
    start: str
    end: str
    active_seconds: float
    suspended_seconds: float
    frozen_seconds: float
    reserved_seconds: float
    wakes: int
    takeovers: int
    moves: int
    admissions: int
    complete: bool


class UsageReport(Model):
    from_ms: int
    to_ms: int
    through_ms: int = Field(description="The time of the last batch that has been counted.")
    behind_ms: int = Field(description="How much further the log goes.")
    windows: list[UsageView]
    workspaces: list[UsageView] = Field(description="Sums over the period, the most active first.")
    workspace_count: int


class Listing(Model, Generic[T]):
    items: list[T]
    total: int
    next: str | None = Field(description="The `after` of the next page, or null at the end.")


class SandboxView(SandboxStatus):
    frozen: str | None = Field(description="Why it may not be running, although it should be.")


class ReplicaView(ReplicaStatus):
    lease_left_ms: int
    lease_ends_ms: int


class PoolView(PoolStatus):
    phases: dict[str, int]


class WorkspaceView(WorkspaceStatus):
    phases: dict[str, int]
    sandbox_quota: int | None
    session_quota: int | None


class CellHealth(Model):
    cell: str
    problem: str | None
    seq: int
    decided_ms: int
    now_ms: int = Field(description="The log's time now. Measure ages by it.")


class Overview(Model):
    cell: str
    seq: int
    decided_ms: int
    phases: dict[str, int]
    frozen: int
    waiting: dict[str, int]
    pools: list[PoolView]
    pool_count: int
    replicas: list[ReplicaView]
    replica_count: int


class Health(Model):
    ok: bool


class Jwks(Model):
    keys: list[dict[str, str]]
