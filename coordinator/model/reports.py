"""What replicas tell a cell."""

from typing import Annotated, Literal

from pydantic import Field

from coordinator.model.values import (
    MAX_ENVELOPE_MESSAGES,
    AboutSession,
    Bytes,
    Capacity,
    Count,
    Id,
    Model,
    Name,
    Partition,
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


class Heartbeat(Model):
    kind: Literal["heartbeat"] = "heartbeat"
    number: Count
    applied: Count
    leased: bool
    """Whether the replica holds a usable lease. One that can speak but not hear says no."""
    head: Annotated[Bytes, Field(max_length=1024)] | None = None


class Applied(Model):
    """Every directive up to `number` is in force, which confirms the releases among them."""

    kind: Literal["applied"] = "applied"
    number: Count


class Activate(AboutSession):
    """The revision in the grant is loaded, and the runtime has shut out older epochs."""

    kind: Literal["activate"] = "activate"
    receipt: Token | None = None


class Acknowledge(AboutSession):
    kind: Literal["acknowledge"] = "acknowledge"
    revision: Count


class Release(AboutSession):
    """The replica has stopped acting on this session, unasked."""

    kind: Literal["release"] = "release"
    runtime_gone: bool = False


class FetchPolicy(AboutSession):
    """Send this session's policy document on the ownership topic."""

    kind: Literal["fetch_policy"] = "fetch_policy"


class Leave(Model):
    """The replica has stopped acting on every session, for good."""

    kind: Literal["leave"] = "leave"


Report = Join | Heartbeat | Applied | Activate | Acknowledge | Release | FetchPolicy | Leave


class Reports(Model):
    """The body of an envelope on the reports lane."""

    ownership_partition: Partition
    reports: Annotated[
        tuple[Annotated[Report, Field(discriminator="kind")], ...],
        Field(max_length=MAX_ENVELOPE_MESSAGES),
    ]
