"""One batch on its way to the log, and what may be shown once it is there."""

from dataclasses import dataclass
from typing import NamedTuple

from coordinator.engine.leader.batch import OpenBatch, ReplyAddress
from coordinator.engine.leader.directive_outbox import ReplicaUpdate
from coordinator.engine.leader.signer import SignedNotice
from coordinator.engine.log.chain import Tip
from coordinator.engine.rules.rows import Sandbox
from coordinator.engine.rules.state import Tables
from coordinator.protocol.records import BatchTime
from coordinator.protocol.replies import ReplicaStatus


class Changes(NamedTuple):
    """The rows that a batch wrote, as it left them. None marks a row that is gone."""

    version: int
    sandboxes: list[Sandbox]
    population: dict[str, int]
    replicas: dict[str, ReplicaStatus | None]
    policies: dict[bytes, bytes | None]
    read: tuple[int, ...]
    """The next offset of each `Lane`."""


@dataclass(frozen=True)
class InFlightBatch:
    record: bytes
    hash: bytes
    writers: frozenset[bytes]
    floor: int
    sealed_ms: int
    time: BatchTime
    draft: OpenBatch
    letters: list[ReplicaUpdate]
    changes: Changes
    picture: Tables | None


@dataclass(frozen=True)
class Publication:
    tip: Tip
    head: bytes
    replies: list[tuple[ReplyAddress, bytes]]
    posts: list[SignedNotice]
    changes: Changes
    picture: Tables | None
    """The whole state as of this batch, if `Leader.want_picture` was called."""
    wall_ms: int
