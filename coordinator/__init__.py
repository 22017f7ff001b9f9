"""Fenced ownership of sandboxes for shared supervisors.

These names and `coordinator.testing.MemoryCell` are the public interface. Each is imported on
first use, so that a command or a sandbox's runtime pays only for what it needs.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from coordinator.errors import (
    CoordinatorError,
    Dismissed,
    Fenced,
    InvalidInput,
    OutcomeUnknown,
    Refused,
    TooOld,
    Unavailable,
    WaitTimedOut,
)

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
    "Subscriber",
    "Terminated",
    "Terms",
    "TooOld",
    "Unavailable",
    "Upcoming",
    "UpgradeStatus",
    "Verifier",
    "WaitTimedOut",
    "run_replicas",
]

if TYPE_CHECKING:
    from coordinator.config import Config
    from coordinator.protocol.enums import Phase, Reason
    from coordinator.protocol.keys import PublicKey, SigningKey
    from coordinator.protocol.replies import (
        CellStatus,
        Change,
        ReplicaStatus,
        SandboxStatus,
        UpgradeStatus,
    )
    from coordinator.protocol.values import Revision
    from coordinator.sdk.authority import Authority
    from coordinator.sdk.fence import Fence
    from coordinator.sdk.operator import Operator
    from coordinator.sdk.replica.parent import run_replicas
    from coordinator.sdk.replica.policies import Terms
    from coordinator.sdk.replica.preparation import Upcoming
    from coordinator.sdk.replica.replica import Replica
    from coordinator.sdk.replica.session import Session
    from coordinator.sdk.replica.terminations import Terminated
    from coordinator.sdk.subscriber import Subscriber
    from coordinator.sdk.verifier import Verifier
else:  # hidden from type checkers, which would otherwise accept any misspelt name
    _MODULES = {
        "config": "Config",
        "protocol.enums": "Phase Reason",
        "protocol.keys": "PublicKey SigningKey",
        "protocol.replies": "CellStatus Change ReplicaStatus SandboxStatus UpgradeStatus",
        "protocol.values": "Revision",
        "sdk.authority": "Authority",
        "sdk.fence": "Fence",
        "sdk.operator": "Operator",
        "sdk.replica.parent": "run_replicas",
        "sdk.replica.policies": "Terms",
        "sdk.replica.preparation": "Upcoming",
        "sdk.replica.replica": "Replica",
        "sdk.replica.session": "Session",
        "sdk.replica.terminations": "Terminated",
        "sdk.subscriber": "Subscriber",
        "sdk.verifier": "Verifier",
    }

    def __getattr__(name: str) -> object:
        for module, names in _MODULES.items():
            if name in names.split():
                globals()[name] = getattr(import_module(f"{__name__}.{module}"), name)
                return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return list({*globals(), *__all__})
