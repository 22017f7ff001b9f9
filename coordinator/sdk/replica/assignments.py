"""What a replica knows about each of its sessions, and about the handler that runs for it."""

import math
from dataclasses import dataclass
from typing import Literal, TypedDict

from coordinator.protocol.directives import Begin, Prepare, Take
from coordinator.protocol.values import Revision

Move = Literal["planned", "imminent"]


@dataclass(eq=False, slots=True)
class Assignment:
    """A session as the cell's directives describe it."""

    take: Take
    revision: Revision
    grant: str | None
    acknowledged: int
    labels: dict[str, str] | None
    begin: Begin | None = None
    run: "HandlerRun | None" = None
    message: str | None = None
    """The last one that was sent about it."""
    explained: bool = False
    """A message about it may be on its way through Kafka, and no push may overtake that."""
    vacate_for: str | None = None
    """The cause for which the cell wants it released at a moment with no work in flight."""
    imminent_at: float = math.inf
    is_idle: bool = False
    activity_reports: int = 0
    program_pins: bytes = b""
    """Those that the log holds."""


@dataclass(eq=False, slots=True)
class HandlerRun:
    assignment: Assignment
    loaded: int = 0
    """The number of the revision that the handler has loaded."""
    attached: bool = False
    ended: str | None = None
    cause: str | None = None
    """The cell's cause, if a directive ended the run."""
    usable: bool = False
    """Every condition holds but the lease, which `Session.check` compares with the clock."""
    busy: int = 0
    postponed: int = 0
    """How many blocks of `Session.busy`, and of `Session.postpone_move`, are open."""
    is_delegated: bool = False
    """Another process acts for it, and may go on for a while after it has ended."""
    used_at: float = 0.0
    move: Move | None = None


class SessionNames(TypedDict):
    workspace: str
    sandbox: str
    epoch: int


def names_of(take: Take | Prepare) -> SessionNames:
    return SessionNames(workspace=take.workspace, sandbox=take.sandbox, epoch=take.epoch)
