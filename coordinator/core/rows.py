"""The rows of a cell's state.

They are immutable, so a shallow copy of a table is a consistent picture that can be written out at
leisure. Snapshots store them by position: add fields only at the end, with a default.
"""

from typing import Literal, NamedTuple

from coordinator.model.replies import Refusal
from coordinator.model.values import Revision, SandboxKey
from coordinator.model.words import Cause, Phase, Role, Standing


class Key(NamedTuple):
    raw: bytes
    role: Role
    holder: str
    certificate: str | None


class Pool(NamedTuple):
    receipts: bool


class Workspace(NamedTuple):
    authority: str
    namespace_uid: str
    pool: str


class Admission(NamedTuple):
    """What never changes about a sandbox."""

    authority: str
    namespace_uid: str
    pool: str
    receipts: bool
    pins: dict[str, str] | None


class Session(NamedTuple):
    replica: str
    replica_name: str
    phase: Phase
    answer_by_ms: int | None
    """Heard time by which the owner must activate, or acknowledge a revision."""
    activated_at_ms: int | None = None
    nonce: bytes | None = None
    acknowledged: int = 0
    """The number of the last revision that the owner has loaded."""
    drop_directive: int = 0
    drop_deadline_ms: int = 0


class Search(NamedTuple):
    """How the search for an owner is going."""

    failures: int = 0
    avoid: str | None = None
    retry_at_ms: int | None = None
    recover_by_ms: int | None = None


NO_SEARCH = Search()
NO_REVISION = Revision(number=0, policy_revision=0)


class Sandbox(NamedTuple):
    key: SandboxKey
    goal: Phase
    """Where it goes when it has no session: pending, suspended, stopped or deleted."""
    admission: Admission | None = None
    """None when a removal overtook the admission."""
    generation: str | None = None
    runtime_key: bytes | None = None
    revision: Revision = NO_REVISION
    applied_policy_revision: int | None = None
    epoch: int = 0
    session: Session | None = None
    search: Search = NO_SEARCH
    cause: Cause | None = None
    retired: tuple[str, ...] = ()
    version: int = 0

    @property
    def phase(self) -> Phase:
        return self.session.phase if self.session else self.goal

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


class Replica(NamedTuple):
    id: str
    key: bytes
    enrolled_by: str
    name: str
    pool: str
    capacity: int
    ownership_partition: int
    deadline_ms: int
    renewed_at_ms: int
    unleased_since_ms: int | None
    heartbeat: int = 0
    applied: int = 0
    silent: bool = False
    draining: bool = False
    ended: Standing | None = None

    @property
    def responsive(self) -> bool:
        return not self.silent and self.unleased_since_ms is None


class Order(NamedTuple):
    """A directive that its replica has not confirmed, with the sandbox as it was then."""

    kind: Literal["take", "begin", "apply", "drop"]
    sandbox: Sandbox


class Outcome(NamedTuple):
    """The answer to a command, kept so that a retry gets the same one."""

    digest: bytes
    until_ms: int
    refusal: Refusal | None
    sandbox: Sandbox | None
