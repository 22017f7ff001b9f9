"""The rows of a cell's state.

They are immutable, so a shallow copy of a table is consistent and can be written out later.
Snapshots store them by position: add fields only at the end, with a default, and leave them out
of a lower level's snapshots in `log.snapshot`.
"""

import zlib
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any, Literal, NamedTuple, TypedDict, TypeVar

from msgspec.structs import force_setattr, replace

from coordinator.protocol.declaration import PoolTerms, WorkspaceTerms
from coordinator.protocol.enums import Cause, Phase, ReplicaState, Role
from coordinator.protocol.fast_structs import Row
from coordinator.protocol.replies import Change, Refusal
from coordinator.protocol.values import Revision, SandboxKey, digest_of, key_of

T = TypeVar("T")

VALUES_SHARED = 16_384
PRIORITY_ATTEMPTS = 4
"""After this many failed attempts to find it a new owner, a sandbox loses its priority. Its runtime
may be gone for good, and must not keep other sandboxes waiting or hold up a drain."""
RETIRED_KEYS_KEPT = 8
KEY_MARK_BYTES = 8
_PENDING = Phase.PENDING


@lru_cache(VALUES_SHARED, typed=True)
def recent_value(value: Any) -> Any:
    return value


def interned(value: T) -> T:
    """Return an equal value that other rows may hold already, since most sandboxes are alike."""
    shared: T = recent_value(value)
    return shared


class Key(NamedTuple):
    raw: bytes
    role: Role
    holder: str
    certificate: str | None = None
    serial: int | None = None
    issuer: str | None = None


class Pool(NamedTuple):
    terms: PoolTerms
    rebalanced_at_ms: int | None = None


def bucket_of(sandbox: str) -> int:
    """Hash a sandbox's id to 0-99. A canary of N percent takes the buckets below N."""
    return zlib.crc32(sandbox.encode()) % 100


class Workspace(NamedTuple):
    terms: WorkspaceTerms
    canary_pool: str | None = None
    canary_percent: int = 0

    def pool_of(self, bucket: int) -> str:
        chosen = self.canary_pool if bucket < self.canary_percent else None
        return chosen or self.terms.pool

    def redeclared(self, terms: WorkspaceTerms) -> "Workspace":
        """Return the row with new terms. Making the canary's pool the main one ends the canary."""
        return Workspace(terms) if terms.pool == self.canary_pool else self._replace(terms=terms)


class Admission(Row, frozen=True):
    """How a sandbox was admitted.

    The pins never change. `node`, the machine that it runs on, may change on a resume, and the rest
    on a restart.
    """

    authority: str
    namespace_uid: str
    """The platform's own id for the workspace, such as a Kubernetes namespace's UID."""
    pool: str
    receipts: bool
    protocol: int
    node: str | None
    pins: dict[str, str] | None

    def compact(self) -> "Admission":
        if self.pins is None:
            return interned(self)
        return replace(interned(replace(self, pins=None)), pins=self.pins)


class Drain(NamedTuple):
    batch: int
    force_at_ms: int | None
    busy_by_ms: int | None = None
    """When busy sessions are moved too. A replica that drains itself keeps its own deadline."""


class Plan(Row, frozen=True):
    """A release that waits for a moment at which the owner has no work in flight."""

    cause: Cause
    successor: str | None
    """None if the sandbox is to be suspended."""
    drain: Drain | None
    """The owner's drain when the plan was made."""
    due_ms: int | None
    """The connected time by which the successor must prepare, and then the owner release."""
    requested: bool = False


class Activity(Row, frozen=True):
    number: int
    idle_since_ms: int | None
    advised_s: int | None = None
    """The limit that its authority has been told that it has passed."""


class Session(Row, frozen=True):
    replica: str
    replica_name: str
    phase: Phase
    answer_by_ms: int | None
    """The connected time by which the owner must activate, or acknowledge a revision."""
    activated_at_ms: int | None = None
    nonce: bytes | None = None
    acknowledged: int = 0
    """The number of the last revision that the owner has loaded."""
    drop_directive: int = 0
    drop_deadline_ms: int = 0
    replica_address: str | None = None
    plan: Plan | None = None
    activity: Activity | None = None


class OwnerMessage(NamedTuple):
    text: str
    rejected: bool = False
    """It says why the owner cannot enforce the current revision."""


LabelPairs = tuple[tuple[str, str], ...]


def label_pairs(labels: Mapping[str, str] | None) -> LabelPairs:
    return interned(tuple(sorted(labels.items()))) if labels else ()


def _mark(runtime_key: bytes) -> bytes:
    return digest_of(runtime_key)[:KEY_MARK_BYTES]


class Attempts(Row, frozen=True):
    """The attempts so far to find a sandbox an owner."""

    failures: int = 0
    avoid: str | None = None
    retry_at_ms: int | None = None
    recover_by_ms: int | None = None
    blocked: Cause | None = None
    prefer: str | None = None
    """The replica that has prepared for it."""


NO_ATTEMPTS = Attempts()
NO_REVISION = Revision(number=0, policy_revision=0)


class Sandbox(Row, frozen=True):
    key: SandboxKey
    goal: Phase
    """Its phase whenever it has no session: pending, suspended, stopped or deleted."""
    admission: Admission | None = None
    """None if the sandbox was revoked or deleted before any admit command arrived."""
    generation: str | None = None
    runtime_key: bytes | None = None
    revision: Revision = NO_REVISION
    applied_policy_revision: int | None = None
    epoch: int = 0
    session: Session | None = None
    attempts: Attempts = NO_ATTEMPTS
    cause: Cause | None = None
    retired: tuple[str, ...] = ()
    version: int = 0
    since_ms: int | None = None
    message: OwnerMessage | None = None
    labels: LabelPairs = ()
    runtime_address: str | None = None
    retired_keys: bytes = b""
    """Short hashes of the last runtime keys that wakes have replaced. Its size is bounded, because
    a sandbox may wake any number of times. Only the current key ever signs a valid receipt."""
    suspend_after_idle: int | None = None
    program_pins: bytes = b""

    def has_retired(self, runtime_key: bytes) -> bool:
        starts = range(0, len(self.retired_keys), KEY_MARK_BYTES)
        return any(self.retired_keys.startswith(_mark(runtime_key), at) for at in starts)

    def retiring_its_key(self) -> bytes:
        """Return `retired_keys` with the current key added."""
        marks = self.retired_keys + (_mark(self.runtime_key) if self.runtime_key else b"")
        return marks[-RETIRED_KEYS_KEPT * KEY_MARK_BYTES :]

    def without_history(self) -> "Sandbox":
        """Return the row without its retired generations, to be kept beside the current row.

        Each command and directive keeps a copy, so with `retired` in them, memory would grow with
        the square of a sandbox's restarts.
        """
        return replace(self, retired=()) if self.retired else self

    @property
    def recovering(self) -> bool:
        return self.attempts.recover_by_ms is not None

    @property
    def rejected(self) -> bool:
        return self.message is not None and self.message.rejected

    @property
    def has_priority(self) -> bool:
        return self.recovering and self.attempts.failures < PRIORITY_ATTEMPTS

    @property
    def phase(self) -> Phase:
        return self.session.phase if self.session else self.goal

    @property
    def reason(self) -> Cause | None:
        if self.goal is _PENDING and self.session is None and self.attempts.retry_at_ms is None:
            return self.attempts.blocked or Cause.WAITING_FOR_CAPACITY
        return self.cause

    @property
    def admitted(self) -> Admission:
        if self.admission is None:
            raise RuntimeError(f"{self.key} was never admitted")
        return self.admission

    @property
    def owned(self) -> Session:
        if self.session is None:
            raise RuntimeError(f"{self.key} has no session")
        return self.session


def share_values(rows: Iterable[Sandbox]) -> None:
    """Make rows that were just decoded share their common values, to save memory."""
    workspace, admission = "", None
    for row in rows:
        if row.key[0] != workspace:
            workspace = interned(row.key[0])
        if row.admission != admission:
            admission = row.admission and row.admission.compact()
        force_setattr(row, "key", key_of((workspace, row.key[1])))
        force_setattr(row, "admission", admission)
        force_setattr(row, "generation", recent_value(row.generation))
        force_setattr(row, "revision", recent_value(row.revision))
        force_setattr(row, "since_ms", recent_value(row.since_ms))
        if row.attempts == NO_ATTEMPTS:
            force_setattr(row, "attempts", NO_ATTEMPTS)
        if row.labels:
            force_setattr(row, "labels", recent_value(row.labels))
        if session := row.session:
            for name in ("replica", "replica_name", "replica_address"):
                force_setattr(session, name, recent_value(getattr(session, name)))


class SandboxChanges(TypedDict, total=False):
    """The fields of `Sandbox` that an event may set."""

    goal: Phase
    admission: Admission | None
    generation: str | None
    runtime_key: bytes | None
    revision: Revision
    applied_policy_revision: int | None
    epoch: int
    session: Session | None
    attempts: Attempts
    cause: Cause | None
    retired: tuple[str, ...]
    since_ms: int | None
    message: OwnerMessage | None
    labels: LabelPairs
    runtime_address: str | None
    retired_keys: bytes
    suspend_after_idle: int | None
    program_pins: bytes


def short_id(replica: str) -> int:
    """Return the first eight hex digits of a replica's id, as a number."""
    return int(replica[:8], 16)


class Replica(NamedTuple):
    id: str
    key: bytes
    enrolled_by: str
    name: str
    pool: str
    capacity: int
    ownership_partition: int
    """The partition of the ownership topic from which it reads its notices."""
    deadline_ms: int
    renewed_at_ms: int
    unleased_since_ms: int | None
    """Since when its heartbeats have said that it holds no usable lease."""
    protocols: tuple[int, ...]
    domain: str | None
    """Its failure domain, such as a zone."""
    node: str | None
    serves: SandboxKey | None
    """In a dedicated pool, its one sandbox."""
    load: int | None = None
    heartbeat: int = 0
    applied: int = 0
    """The number of the last directive that it has confirmed."""
    silent: bool = False
    """It has missed three heartbeats."""
    cordoned: bool = False
    drain: Drain | None = None
    ended: ReplicaState | None = None
    address: str | None = None
    joined_at_ms: int = 0
    """Kept from level 2."""

    @property
    def responsive(self) -> bool:
        return not self.silent and self.unleased_since_ms is None

    @property
    def available(self) -> bool:
        return self.responsive and not (self.cordoned or self.ended)


DirectiveKind = Literal[
    "take", "begin", "apply", "prepare", "vacate", "keep", "pinned", "terminate", "drop", "purge"
]


class PendingDirective(Row, frozen=True):
    """A directive that its replica has not confirmed, with the sandbox's row when it was made."""

    kind: DirectiveKind
    sandbox: Sandbox


class Outcome(Row, frozen=True):
    """The answer to a command, kept so that a retry gets the same one."""

    digest: bytes
    until_ms: int
    refusal: Refusal | None
    sandbox: Sandbox | None
    changes: tuple[Change, ...] | None = None
