"""Fenced ownership of sandboxes for shared supervisors.

These names and `coordinator.testing.MemoryCell` are the public interface. Every other module is
internal.
"""

from coordinator.client.authority import Authority
from coordinator.client.operator import Operator
from coordinator.config import Config
from coordinator.crypto.keys import PublicKey, SigningKey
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
from coordinator.model.replies import CellStatus, Change, ReplicaStatus, SandboxStatus
from coordinator.model.values import Revision
from coordinator.model.words import Phase, Reason
from coordinator.replica.replica import Replica
from coordinator.replica.session import Session, Terms
from coordinator.runtime.fence import Fence
from coordinator.verifier.verifier import Verifier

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
