"""The enumerations in messages. Their values are stored and sent, so they never change."""

from enum import StrEnum


class Lane(StrEnum):
    """The input topics, in the order in which a batch reads them."""

    REVOCATIONS = "revocations"
    REPORTS = "reports"
    COMMANDS = "commands"


class Role(StrEnum):
    ROOT = "root"
    CELL = "cell"
    API = "api"
    OPERATOR = "operator"
    AUTHORITY = "authority"
    ENROLMENT = "enrolment"


class Phase(StrEnum):
    """Where a sandbox is in its life."""

    PENDING = "pending"
    RESERVED = "reserved"
    ACTIVE = "active"
    RELEASING = "releasing"
    SUSPENDED = "suspended"
    STOPPED = "stopped"
    DELETED = "deleted"


class ReplicaState(StrEnum):
    """The states of a replica. The last four are final."""

    LIVE = "live"
    SILENT = "silent"
    CORDONED = "cordoned"
    DRAINING = "draining"
    DRAINED = "drained"
    EVICTED = "evicted"
    EXPIRED = "expired"
    DEAD = "dead"
    LEFT = "left"


class Cause(StrEnum):
    """Why a session ended, a generation stopped or a sandbox waits."""

    SUSPENDED = "suspended"
    REVOKED = "revoked"
    DELETED = "deleted"
    RESTARTED = "restarted"
    REVISED = "revised"
    DRAINED = "drained"
    REBALANCED = "rebalanced"
    MIGRATED = "migrated"
    WORKSPACE_DELETED = "workspace_deleted"
    AUTHORITY_REVOKED = "authority_revoked"
    REPLICA_EVICTED = "replica_evicted"
    REPLICA_EXPIRED = "replica_expired"
    REPLICA_DEAD = "replica_dead"
    REPLICA_LEFT = "replica_left"
    ACTIVATION_TIMED_OUT = "activation_timed_out"
    REVISION_TIMED_OUT = "revision_timed_out"
    RECEIPT_REFUSED = "receipt_refused"
    HANDED_BACK = "handed_back"
    POLICY_REJECTED = "policy_rejected"
    RUNTIME_GONE = "runtime_gone"
    RECOVERY_FAILED = "recovery_failed"
    LOG_LOST = "log_lost"
    WAITING_FOR_CAPACITY = "waiting_for_capacity"
    NO_REPLICAS = "no_replicas"
    NO_LOCAL_REPLICA = "no_local_replica"
    NO_COMPATIBLE_REPLICA = "no_compatible_replica"
    SESSION_QUOTA = "session_quota"


class Reason(StrEnum):
    """Why a message was refused."""

    MALFORMED = "malformed"
    OVERSIZED = "oversized"
    UNKNOWN_FORMAT = "unknown_format"
    BAD_SIGNATURE = "bad_signature"
    MISDIRECTED = "misdirected"
    UNKNOWN_KEY = "unknown_key"
    OUT_OF_SCOPE = "out_of_scope"
    EXPIRED = "expired"
    CLOCK_AHEAD = "clock_ahead"
    COMMAND_ID_REUSED = "command_id_reused"
    UNKNOWN_SANDBOX = "unknown_sandbox"
    ALREADY_ADMITTED = "already_admitted"
    SANDBOX_DELETED = "sandbox_deleted"
    GENERATION_RETIRED = "generation_retired"
    WRONG_GENERATION = "wrong_generation"
    RUNTIME_KEY_REQUIRED = "runtime_key_required"
    STALE_REVISION = "stale_revision"
    STALE_EPOCH = "stale_epoch"
    BAD_RECEIPT = "bad_receipt"
    UNKNOWN_REPLICA = "unknown_replica"
    REPLICA_ENDED = "replica_ended"
    LIMIT_REACHED = "limit_reached"
    BAD_DECLARATION = "bad_declaration"
    UNKNOWN_NAME = "unknown_name"
    KEY_IN_USE = "key_in_use"
    KEY_REVOKED = "key_revoked"
    QUOTA_EXCEEDED = "quota_exceeded"
    RATE_LIMITED = "rate_limited"
    NO_CAPACITY = "no_capacity"
    WRONG_PLACEMENT = "wrong_placement"
    KEY_RETIRED = "key_retired"
    NOT_SELECTED = "not_selected"
    NOT_IDLE = "not_idle"
    POLICY_REJECTED = "policy_rejected"
