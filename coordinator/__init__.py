"""Fenced ownership of sandboxes for shared supervisors.

These names and `coordinator.testing.MemoryCell` are the public interface. Every other module is
internal.
"""

from coordinator.config import Config
from coordinator.errors import (
    CoordinatorError,
    Dismissed,
    Fenced,
    InvalidInput,
    OutcomeUnknown,
    Refused,
    Unavailable,
    WaitTimedOut,
)
from coordinator.protocol.enums import Phase, Reason
from coordinator.protocol.keys import PublicKey, SigningKey
from coordinator.protocol.replies import CellStatus, Change, ReplicaStatus, SandboxStatus
from coordinator.protocol.values import Revision
from coordinator.sdk.authority import Authority
from coordinator.sdk.fence import Fence
from coordinator.sdk.operator import Operator
from coordinator.sdk.replica.replica import Replica
from coordinator.sdk.replica.session import Session, Terms
from coordinator.sdk.verifier import Verifier

__all__ = [
    "Authority",
    "CellStatus",
    "Change",
    "Config",
    "CoordinatorError",
    "Dismissed",
    "Fence",
    "Fenced",
    "InvalidInput",
    "Operator",
    "OutcomeUnknown",
    "Phase",
    "PublicKey",
    "Reason",
    "Refused",
    "Replica",
    "ReplicaStatus",
    "Revision",
    "SandboxStatus",
    "Session",
    "SigningKey",
    "Terms",
    "Unavailable",
    "Verifier",
    "WaitTimedOut",
]
