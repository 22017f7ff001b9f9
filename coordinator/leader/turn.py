"""One batch on its way to the log, and what may be shown once it is there."""

from dataclasses import dataclass
from typing import NamedTuple

from coordinator.core.rows import Sandbox
from coordinator.core.state import Tables
from coordinator.leader.draft import Caller, Draft
from coordinator.leader.letters import Letter
from coordinator.leader.voice import Post
from coordinator.log.chain import Tip
from coordinator.model.records import Moment
from coordinator.model.replies import ReplicaStatus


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
class Turn:
    record: bytes
    hash: bytes
    writers: frozenset[bytes]
    floor: int
    sealed_ms: int
    time: Moment
    draft: Draft
    letters: list[Letter]
    changes: Changes
    picture: Tables | None


@dataclass(frozen=True)
class Publication:
    tip: Tip
    head: bytes
    replies: list[tuple[Caller, bytes]]
    posts: list[Post]
    changes: Changes
    picture: Tables | None
    """The whole state as of this batch, if `Leader.want_picture` was called."""
    wall_ms: int
