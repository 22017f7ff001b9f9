"""Signing what a cell says. It is used only for batches that the log has accepted."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from coordinator.engine.leader.batch import ExtraNotice, ReplyAddress
from coordinator.engine.leader.directive_outbox import ReplicaUpdate
from coordinator.engine.rules.rows import PendingDirective, Replica
from coordinator.protocol import tokens
from coordinator.protocol.claims import Activation, Claims, Grant, Lease
from coordinator.protocol.directives import Apply, Begin, Directive, Drop, Notice, Purge, Take
from coordinator.protocol.frames import Purpose, signed_bytes
from coordinator.protocol.keys import SigningKey
from coordinator.protocol.lookalikes import lookalike
from coordinator.protocol.records import Head
from coordinator.protocol.replies import Replies, Reply
from coordinator.protocol.timing import Timing
from coordinator.protocol.values import SandboxKey

DIRECTIVES_PER_NOTICE = 64
REPLIES_PER_RECORD = 256

Traces = Mapping[SandboxKey, str]
"""The trace context that a sandbox's next owner should continue."""
_Replies = lookalike(Replies)
_Notice = lookalike(Notice)
_Take = lookalike(Take)
_Begin = lookalike(Begin)
_Drop = lookalike(Drop)


class SignedNotice(NamedTuple):
    """A signed notice for one replica."""

    replica: str
    partition: int
    data: bytes
    last_directive: int | None = None
    applied: int = 0
    standing: bool = False
    """It carries the replica's lease or its end, and replaces the last one that did."""


class Signer:
    def __init__(
        self, cell: str, key: SigningKey, certificate: str, floor: int, timing: Timing
    ) -> None:
        self._cell = cell
        self._key = key
        self._certificate = certificate
        self._floor = floor
        self._timing = timing

    def head(self, head: Head) -> bytes:
        return signed_bytes(self._key, Purpose.HEAD, self._cell, head)

    def replies(self, caller: ReplyAddress, replies: list[Reply]) -> Iterator[bytes]:
        for start in range(0, len(replies), REPLIES_PER_RECORD):
            some = tuple(replies[start : start + REPLIES_PER_RECORD])
            body = _Replies(
                certificate=self._certificate,
                floor=self._floor,
                to=caller.key,
                client=caller.client,
                replies=some,
            )
            yield signed_bytes(self._key, Purpose.REPLIES, self._cell, body)

    def letter(
        self, letter: ReplicaUpdate, head: bytes, wall_ms: int, traces: Traces
    ) -> Iterator[SignedNotice]:
        replica, expires_s = letter.replica, (wall_ms + self._timing.token_ms) // 1000
        to = replica.id, replica.ownership_partition
        for start in range(0, len(letter.orders), DIRECTIVES_PER_NOTICE):
            some = letter.orders[start : start + DIRECTIVES_PER_NOTICE]
            directives = tuple(
                self._directive(number, order, replica, expires_s, traces)
                for number, order in enumerate(some, letter.first + start)
            )
            data = self._notice(replica.id, directives=directives)
            yield SignedNotice(
                *to, data, last_directive=directives[-1].number, applied=replica.applied
            )
        if letter.heartbeat is not None:
            lease = Lease(
                cell=self._cell,
                replica=replica.id,
                heartbeat=letter.heartbeat,
                length_ms=self._timing.lease_ms,
                directive=letter.latest,
                grace_ms=letter.pool.outage_grace_ms,
                receipts=letter.pool.receipts,
                heartbeat_ms=self._timing.heartbeat_ms,
                head=head,
            )
            data = self._notice(replica.id, lease=self._token(lease))
            yield SignedNotice(*to, data, applied=replica.applied, standing=True)

    def aside(self, replica: str, aside: ExtraNotice) -> Iterator[SignedNotice]:
        if aside.ended or aside.refusal:
            data = self._notice(replica, ended=aside.ended, refusal=aside.refusal)
            yield SignedNotice(replica, aside.partition, data, standing=True)
        for policy in aside.policies.values():
            yield SignedNotice(replica, aside.partition, self._notice(replica, policy=policy))

    def _notice(self, replica: str, **content: Any) -> bytes:
        notice = _Notice(
            certificate=self._certificate, floor=self._floor, replica=replica, **content
        )
        return signed_bytes(self._key, Purpose.NOTICE, self._cell, notice)

    def _token(self, claims: Claims) -> str:
        return tokens.issue(self._key, claims, crt=self._certificate, floor=self._floor)

    def _directive(
        self, number: int, order: PendingDirective, replica: Replica, expires_s: int, traces: Traces
    ) -> Directive:
        sandbox = order.sandbox
        if order.kind == "purge":
            return Purge(number=number, workspace=sandbox.key.workspace, cause=str(sandbox.cause))
        admission, revision = sandbox.admitted, sandbox.revision
        about: dict[str, Any] = {
            "workspace": sandbox.key.workspace,
            "sandbox": sandbox.key.id,
            "epoch": sandbox.epoch,
        }
        if order.kind == "drop":
            return _Drop(number=number, **about, cause=str(sandbox.cause))
        session = {**about, "generation": sandbox.generation}
        if order.kind == "begin":
            activation = None
            if (nonce := sandbox.owned.nonce) is not None:
                claims = Activation(cell=self._cell, **session, replica=replica.id, nonce=nonce)
                activation = self._token(claims)
            return _Begin(number=number, **about, activation=activation)
        scope = {**session, "authority": admission.authority}
        scope["namespace_uid"] = admission.namespace_uid
        grant = None
        if admission.receipts:
            grant = self._token(
                Grant(
                    cell=self._cell,
                    **scope,
                    replica=replica.id,
                    replica_key=replica.key,
                    auth_epoch=revision.auth_epoch,
                    policy_revision=revision.policy_revision,
                    exp=expires_s,
                )
            )
        if order.kind == "apply":
            return Apply(number=number, **about, revision=revision, grant=grant)
        return _Take(
            number=number,
            **scope,
            revision=revision,
            runtime_key=sandbox.runtime_key,
            pins=admission.pins,
            protocol=admission.protocol,
            trace=traces.get(sandbox.key),
            grant=grant,
        )
