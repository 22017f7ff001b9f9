"""The reports that replicas send to a cell."""

from typing import Annotated, Literal

from pydantic import Field

from coordinator.protocol.levels import LEVEL_2
from coordinator.protocol.program_pins import ProgramPin
from coordinator.protocol.values import (
    MAX_ENVELOPE_MESSAGES,
    AboutSandbox,
    AboutSession,
    Address,
    Bytes,
    Capacity,
    Count,
    HeadFrame,
    Id,
    Incoming,
    Line,
    Model,
    Name,
    OpenModel,
    Partition,
    Percent,
    Protocol,
    RawKey,
    Token,
)


class Enrolment(Model):
    """Signed by a pool's enrolment key: this replica key may join that pool."""

    replica_key: RawKey
    pool: Name


class Join(Model):
    kind: Literal["join"] = "join"
    name: Id
    capacity: Capacity
    enrolment: Annotated[Bytes, Field(max_length=1024)]
    protocols: Annotated[tuple[Protocol, ...], Field(min_length=1, max_length=8)] = (1,)
    domain: Id | None = None
    """Its failure domain, such as a zone."""
    node: Id | None = None
    serves: AboutSandbox | None = None
    """In a dedicated pool, its one sandbox."""
    address: Annotated[Address | None, LEVEL_2] = None
    """Where a router can reach it."""


class Heartbeat(Model):
    kind: Literal["heartbeat"] = "heartbeat"
    number: Count
    applied: Count
    leased: bool
    """Whether the replica holds a usable lease. One that can send but not receive does not."""
    load: Percent | None = None
    draining: bool | None = None
    """It is about to stop, and asks for its sessions to be moved first."""
    head: HeadFrame | None = None


class Applied(Model):
    """Every directive up to `number` is in force, which confirms the releases among them."""

    kind: Literal["applied"] = "applied"
    number: Count


class Activate(AboutSession):
    """The revision in the grant is loaded, and the runtime has shut out older epochs."""

    kind: Literal["activate"] = "activate"
    receipt: Token | None = None
    message: Annotated[Line | None, LEVEL_2] = None


class Explain(AboutSession):
    """Say what is wrong with a session that the replica keeps, or that nothing is any more."""

    kind: Literal["explain"] = "explain"
    message: Annotated[Line | None, LEVEL_2] = None


class Acknowledge(AboutSession):
    kind: Literal["acknowledge"] = "acknowledge"
    revision: Count


class Release(AboutSession):
    """The replica has stopped acting on this session, without being told to."""

    kind: Literal["release"] = "release"
    runtime_gone: bool = False
    message: Annotated[Line | None, LEVEL_2] = None
    rejected: Annotated[Count | None, LEVEL_2] = None
    """The number of the revision that it cannot enforce."""
    quiet: Annotated[Count | None, LEVEL_2] = None
    """It was asked to, and had no work in flight. This is the number of its last `Activity`."""


class Activity(AboutSession):
    """The sandbox has become idle, or is in use again."""

    kind: Literal["activity"] = "activity"
    number: Annotated[Count, LEVEL_2]
    """It rises with each report about this session."""
    idle_ms: Count | None = None
    """How long it has been idle, if it is."""


class PinProgram(AboutSession):
    """Record a program's hash for the rest of the generation, unless its path has one."""

    kind: Literal["pin_program"] = "pin_program"
    pin: Annotated[ProgramPin, LEVEL_2]


class Prepared(AboutSession):
    """The sender is ready to take the sandbox over from the owner at this epoch."""

    kind: Literal["prepared"] = "prepared"


class FetchPolicy(AboutSession):
    """Send this session's policy document on the ownership topic."""

    kind: Literal["fetch_policy"] = "fetch_policy"


class Leave(Model):
    """The replica has stopped acting on every session, for good."""

    kind: Literal["leave"] = "leave"
    died: Annotated[Literal[True] | None, LEVEL_2] = None
    """It signed this in advance, and its parent process has sent it after seeing it exit."""


Report = (Join | Heartbeat | Applied | Leave) | (
    Activate | Explain | Acknowledge | Release | FetchPolicy | Activity | Prepared | PinProgram
)


class Reports(Incoming):
    """The body of an envelope on the reports lane."""

    ownership_partition: Partition
    reports: Annotated[
        tuple[Annotated[Report, Field(discriminator="kind")], ...],
        Field(max_length=MAX_ENVELOPE_MESSAGES, fail_fast=True),
    ]

    def latest_head(self) -> bytes | None:
        """Return the signed head in the last heartbeat that has one."""
        heads = [r.head for r in self.reports if isinstance(r, Heartbeat) and r.head is not None]
        return heads[-1] if heads else None


class AnyReports(Incoming, OpenModel):
    """The part of `Reports` that no level changes, which is enough to refuse a newer join."""

    ownership_partition: Partition
