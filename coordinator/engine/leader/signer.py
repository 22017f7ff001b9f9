"""Sign replies, leases, directives and grants, for batches that the log has accepted."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, assert_never

from msgspec.structs import replace

from coordinator.engine.leader.batch import ChangedRows, InFlightBatch
from coordinator.engine.leader.directive_outbox import ReplicaUpdate
from coordinator.engine.leader.results import ExtraNotice, ReplyAddress
from coordinator.engine.log.chain import Tip
from coordinator.engine.rules import sessions
from coordinator.engine.rules.rows import PendingDirective, Replica, Sandbox
from coordinator.engine.rules.state import Tables
from coordinator.errors import InvalidInput
from coordinator.protocol import tokens
from coordinator.protocol.claims import Activation, Claims, Grant, Lease, Termination
from coordinator.protocol.codec import Encodable, encode
from coordinator.protocol.directives import (
    Apply,
    Begin,
    Directive,
    Drop,
    Keep,
    Notice,
    Pinned,
    Prepare,
    Purge,
    Take,
    Terminate,
    Vacate,
)
from coordinator.protocol.encryption import NONCE_BYTES, Cipher, Encrypted
from coordinator.protocol.enums import Cause
from coordinator.protocol.frames import Purpose, signed_bytes
from coordinator.protocol.keys import SigningKey
from coordinator.protocol.levels import FIRST_LEVEL
from coordinator.protocol.program_pins import PIN_BYTES
from coordinator.protocol.records import Head
from coordinator.protocol.replies import Replies, Reply
from coordinator.protocol.timing import Timing
from coordinator.protocol.values import SandboxKey
from coordinator.transport.ports import scope_of

DIRECTIVES_PER_NOTICE = 64
REPLIES_PER_RECORD = 256

Traces = Mapping[SandboxKey, str]
"""The trace context that a sandbox's next owner should continue."""
Tickets = Callable[[bytes, bytes | None], bytes | None]
"""Gives the ticket, if any, of a client or a replica: see `pushes.Holder`."""


class SignedNotice(NamedTuple):
    """A signed notice for one replica."""

    pool: str | None
    """The pool whose topic and Redis keys carry it, or None for those that all pools share."""
    replica: str
    key: bytes
    partition: int
    data: bytes
    last_directive: int | None = None
    applied: int = 0
    replaces_lease: bool = False
    """It carries the replica's lease or its end, and replaces the last such notice in Redis."""


class Publication(NamedTuple):
    """Everything that may be sent or stored now that a batch is in the log."""

    tip: Tip
    head: bytes
    replies: list[tuple[ReplyAddress, bytes]]
    notices: list[SignedNotice]
    changes: ChangedRows
    state_copy: Tables | None
    """The whole state as of this batch, if `Leader.request_state_copy` was called."""
    wall_ms: int
    level: int


class Signer:
    def __init__(self, cell: str, key: SigningKey, certificate: str, timing: Timing) -> None:
        self._cell, self._key, self._certificate, self._timing = cell, key, certificate, timing
        self._cipher = Cipher(key)
        self._floor, self._level = 0, FIRST_LEVEL
        self._nonce = self._connected_ms = 0

    def publish(
        self, batch: InFlightBatch, tip: Tip, incarnation: int, traces: Traces, tickets: Tickets
    ) -> Publication:
        """Sign the messages of a batch that the log holds at `tip`."""
        self._floor, contents, wall_ms = batch.floor, batch.contents, batch.time.wall_ms
        body = Head(incarnation=incarnation, seq=tip.seq, hash=tip.hash)
        self._level, self._connected_ms = batch.level, batch.time.connected_ms
        # No two batches have the same hash, so no nonce is used twice.
        self._nonce = int.from_bytes(tip.hash[: NONCE_BYTES - 4]) << 32
        head = self._signed(Purpose.HEAD, body)
        notices = [
            notice
            for update in batch.updates
            for notice in self._update(update, head, wall_ms, traces, tickets)
        ]
        notices += [n for to, extra in contents.notices.items() for n in self._extra(to, extra)]
        replies = [
            (to, record)
            for to, some in contents.replies.items()
            for record in self._replies(to, some, tickets(to.key.raw, to.client))
        ]
        rows = batch.changes, batch.state_copy
        return Publication(tip, head, replies, notices, *rows, wall_ms, batch.level)

    def _signed(self, purpose: Purpose, body: Encodable) -> bytes:
        return signed_bytes(self._key, purpose, self._cell, body, self._level)

    def _for_shared_topic(self, purpose: Purpose, to: bytes, body: Replies | Notice) -> list[bytes]:
        """Sign a body that, from level 2, only `to` can read. A bad key gets no message."""
        if self._level < 2:
            return [self._signed(purpose, body)]
        self._nonce += 1
        nonce, plain = self._nonce.to_bytes(NONCE_BYTES), encode(replace(body, certificate=""))
        try:
            ciphertext = self._cipher.encrypt(to, nonce, plain)
        except InvalidInput:
            return []
        encrypted = Encrypted(
            certificate=self._certificate, cipher="crypto_box", nonce=nonce, ciphertext=ciphertext
        )
        return [self._signed(purpose, encrypted)]

    def _replies(
        self, caller: ReplyAddress, replies: list[Reply], ticket: bytes | None
    ) -> Iterator[bytes]:
        for start in range(0, len(replies), REPLIES_PER_RECORD):
            some = tuple(replies[start : start + REPLIES_PER_RECORD])
            body = Replies(
                certificate=self._certificate,
                floor=self._floor,
                to=caller.key.id,
                client=caller.client,
                replies=some,
                ticket=ticket,
            )
            yield from self._for_shared_topic(Purpose.REPLIES, caller.key.raw, body)

    def _update(
        self, update: ReplicaUpdate, head: bytes, wall_ms: int, traces: Traces, tickets: Tickets
    ) -> Iterator[SignedNotice]:
        replica, expires_s = update.replica, (wall_ms + self._timing.token_ms) // 1000
        to = (
            scope_of(replica.pool, self._level),
            replica.id,
            replica.key,
            replica.ownership_partition,
        )
        ticket = tickets(replica.key, None) if update.directives else None
        for start in range(0, len(update.directives), DIRECTIVES_PER_NOTICE):
            some = update.directives[start : start + DIRECTIVES_PER_NOTICE]
            directives = tuple(
                self._directive(number, pending, replica, expires_s, traces)
                for number, pending in enumerate(some, update.first + start)
            )
            notice = self._notice(replica.id, directives=directives, ticket=ticket)
            data = self._signed(Purpose.NOTICE, notice)
            yield SignedNotice(
                *to, data, last_directive=directives[-1].number, applied=replica.applied
            )
        if update.heartbeat is not None:
            lease = Lease(
                cell=self._cell,
                replica=replica.id,
                heartbeat=update.heartbeat,
                length_ms=self._timing.lease_ms,
                directive=update.latest,
                grace_ms=update.pool.outage_grace_ms,
                receipts=update.pool.receipts,
                heartbeat_ms=self._timing.heartbeat_ms,
                head=head,
            )
            data = self._signed(Purpose.NOTICE, self._notice(replica.id, lease=self._token(lease)))
            yield SignedNotice(*to, data, applied=replica.applied, replaces_lease=True)

    def _extra(self, replica: str, extra: ExtraNotice) -> Iterator[SignedNotice]:
        pool = scope_of(extra.pool, self._level)
        bodies = [self._notice(replica, policy=policy) for policy in extra.policies.values()]
        if extra.ended or extra.refusal:
            bodies.insert(0, self._notice(replica, ended=extra.ended, refusal=extra.refusal))
        for body in bodies:
            if pool is None:
                signed = self._for_shared_topic(Purpose.NOTICE, extra.key, body)
            else:
                signed = [self._signed(Purpose.NOTICE, body)]
            # From level 2 no replica reads Redis outside its pool.
            stored = body.policy is None and (pool is not None or self._level < 2)
            for data in signed:
                yield SignedNotice(
                    pool, replica, extra.key, extra.partition, data, replaces_lease=stored
                )

    def _notice(self, replica: str, **content: Any) -> Notice:
        return Notice(certificate=self._certificate, floor=self._floor, replica=replica, **content)

    def _token(self, claims: Claims) -> str:
        return tokens.issue(self._key, claims, crt=self._certificate, floor=self._floor)

    def _directive(
        self,
        number: int,
        pending: PendingDirective,
        replica: Replica,
        expires_s: int,
        traces: Traces,
    ) -> Directive:
        sandbox, cause = pending.sandbox, str(pending.sandbox.cause)
        workspace, name = sandbox.key
        about: dict[str, Any] = {"workspace": workspace, "sandbox": name, "epoch": sandbox.epoch}
        labels = dict(sandbox.labels) if sandbox.labels else None
        match pending.kind:
            case "take":
                admission = sandbox.admitted
                return Take(
                    number=number,
                    **about,
                    generation=sandbox.generation or "",
                    authority=admission.authority,
                    namespace_uid=admission.namespace_uid,
                    revision=sandbox.revision,
                    runtime_key=sandbox.runtime_key,
                    pins=admission.pins,
                    runtime_address=sandbox.runtime_address,
                    protocol=admission.protocol,
                    trace=traces.get(sandbox.key),
                    grant=self._grant(sandbox, replica, expires_s),
                    labels=labels,
                    program_pins=sandbox.program_pins or None,
                )
            case "begin":
                activation = None
                if (nonce := sandbox.owned.nonce) is not None:
                    claims = Activation(**self._session(sandbox), nonce=nonce)
                    activation = self._token(claims)
                return Begin(number=number, **about, activation=activation)
            case "apply":
                grant = self._grant(sandbox, replica, expires_s)
                return Apply(
                    number=number, **about, revision=sandbox.revision, grant=grant, labels=labels
                )
            case "prepare":
                return Prepare(
                    number=number,
                    **about,
                    generation=sandbox.generation or "",
                    revision=sandbox.revision,
                    runtime_key=sandbox.runtime_key,
                    runtime_address=sandbox.runtime_address,
                    labels=labels,
                )
            case "vacate":
                plan = sandbox.owned.plan
                due_ms = plan.due_ms if plan and plan.cause is Cause.DRAINED else None
                within_ms = None if due_ms is None else max(due_ms - self._connected_ms, 0)
                return Vacate(number=number, **about, cause=cause, within_ms=within_ms)
            case "keep":
                return Keep(number=number, **about)
            case "pinned":
                return Pinned(number=number, **about, pin=sandbox.program_pins[-PIN_BYTES:])
            case "terminate":
                run = {"workspace": workspace, "sandbox": name, "generation": sandbox.generation}
                return Terminate(
                    number=number,
                    **about,
                    generation=sandbox.generation or "",
                    runtime_key=sandbox.runtime_key or b"",
                    runtime_address=sandbox.runtime_address or "",
                    termination=self._token(
                        Termination.model_validate({**run, "cell": self._cell, "cause": cause})
                    ),
                )
            case "drop":
                return Drop(number=number, **about, cause=cause)
            case "purge":
                return Purge(number=number, workspace=workspace, cause=cause)
            case _:
                assert_never(pending.kind)

    def _grant(self, sandbox: Sandbox, replica: Replica, expires_s: int) -> str | None:
        if not sandbox.admitted.receipts:
            return None
        claims = Grant(
            **self._session(sandbox),
            authority=sandbox.admitted.authority,
            namespace_uid=sandbox.admitted.namespace_uid,
            replica_key=replica.key,
            auth_epoch=sandbox.revision.auth_epoch,
            policy_revision=sandbox.revision.policy_revision,
            exp=expires_s,
        )
        return self._token(claims)

    def _session(self, sandbox: Sandbox) -> dict[str, Any]:
        return {"cell": self._cell, "generation": sandbox.generation, **sessions.names(sandbox)}
