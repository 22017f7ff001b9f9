"""One replica's ownership of one sandbox at one epoch, as its handler sees it."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import contextmanager
from types import MappingProxyType

from opentelemetry.trace import INVALID_SPAN, Span, StatusCode

from coordinator.errors import Fenced, InvalidInput
from coordinator.protocol import tokens
from coordinator.protocol.claims import Activation, Proof, Receipt
from coordinator.protocol.codec import checked
from coordinator.protocol.keys import PublicKey, SigningKey
from coordinator.protocol.program_pins import agrees, pin_of
from coordinator.protocol.values import digest_of
from coordinator.sdk.replica.assignments import HandlerRun, Move
from coordinator.sdk.replica.policies import PolicyCache, Terms
from coordinator.sdk.replica.session_table import LAPSED, SessionTable
from coordinator.telemetry.instrumentation import fenced_attempts, parent, tracer, tracing

RUNTIME_PIN = "runtime"
"""Holds the address of a sandbox that was admitted at level 1, until it is given another."""


class Session:
    """What a handler is given. The replica makes a new one each time that it starts a handler."""

    terms: Terms
    """The terms that the handler started with, or last acknowledged."""

    def __init__(
        self,
        table: SessionTable,
        run: HandlerRun,
        policies: PolicyCache,
        now: Callable[[], float],
        apply_changes: Callable[[], None],
    ) -> None:
        self._table, self._run, self._lease = table, run, table.lease
        self._policies, self._now, self._apply_changes = policies, now, apply_changes
        self._changed = asyncio.Event()
        take = run.assignment.take
        self.workspace: str = take.workspace
        self.sandbox: str = take.sandbox
        self.generation: str = take.generation
        self.epoch: int = take.epoch
        self.authority: str = take.authority
        self.namespace_uid: str = take.namespace_uid
        self.protocol: int = take.protocol
        self._activating: Span = INVALID_SPAN
        if tracing():
            self._activating = tracer.start_span("activate", parent(take.trace))
            self._activating.set_attribute("coordinator.epoch", take.epoch)
        self.pins: Mapping[str, str] = MappingProxyType(take.pins or {})
        self.runtime_address: str | None = take.runtime_address or self.pins.get(RUNTIME_PIN)
        self._last_given = 0
        """The number of the last revision that the handler was given."""

    def __repr__(self) -> str:
        return f"Session({self.workspace!r}, {self.sandbox!r}, epoch={self.epoch})"

    def check(self) -> None:
        """Raise `Fenced` unless this replica may act on the sandbox now. It does no I/O.

        The process can pause right after it returns, so pass `epoch` to whatever is acted on.
        """
        if not (self._run.usable and self._now() < self._lease.grace_until):
            fenced_attempts.add(1, {"cell": self._table.trust.cell, "by": "replica"})
            raise self._fenced()

    @property
    def grant(self) -> str | None:
        """The JWT to present to the runtime, or None where the pool waives receipts."""
        return self._run.assignment.grant

    @property
    def key(self) -> SigningKey:
        """The replica's key, which the grant names. Use it to authenticate to the runtime."""
        return self._table.key

    @property
    def runtime_key(self) -> PublicKey | None:
        """The runtime's public key, as the authority last gave it."""
        raw = self._run.assignment.take.runtime_key
        return None if raw is None else PublicKey(raw)

    @property
    def cause(self) -> str | None:
        """Why the cell ended this session, such as "suspended". None if it has not."""
        return self._run.cause

    def prove(self, challenge: str) -> str:
        """Answer a runtime's or a gateway's challenge with this replica's key."""
        self._require_open()
        table, digest = self._table, digest_of((self.grant or "").encode())
        proof = checked(
            Proof,
            cell=table.trust.cell,
            workspace=self.workspace,
            sandbox=self.sandbox,
            epoch=self.epoch,
            challenge=challenge,
            grant_digest=digest,
        )
        return tokens.issue(table.key, proof)

    async def activate(
        self, receipt: str | None = None, *, message: str | None = None
    ) -> str | None:
        """Acknowledge `terms`, and wait until the cell accepts the runtime's receipt.

        Returns the activation JWT that thaws the runtime, or None where receipts are waived.
        `message` replaces whatever `explain` has said.
        """
        self._require_open()
        assignment = self._run.assignment
        if self.grant is not None and receipt is None:
            raise InvalidInput("this pool requires the runtime's receipt")
        nonce = tokens.unverified(Receipt, receipt)[1].nonce if receipt and self.grant else None
        if assignment.begin is None:
            self._table.request_activation(self._run, receipt, message)
        else:
            self._table.explain(self._run, message)
        self._apply_changes()
        while assignment.begin is None:
            await self._next_change()
        activation = assignment.begin.activation
        if activation is not None and tokens.unverified(Activation, activation)[1].nonce != nonce:
            # The runtime was restarted or restored since this epoch began, and needs a new one.
            self.release(message="the runtime was restarted or restored, and needs a new epoch")
        self._table.tick(self._now())
        self._require_open()
        self._table.attach(self._run)
        self._apply_changes()
        return activation

    async def revisions(self) -> AsyncIterator[Terms]:
        """Yield newer terms as they arrive. `check` raises until each is acknowledged."""
        seen = self.terms.revision.number
        while True:
            self._require_open()
            if self._run.assignment.revision.number > seen:
                terms = await self._latest_terms()
                seen = self._last_given = terms.revision.number
                yield terms
            else:
                await self._next_change()

    def acknowledge(self, terms: Terms) -> None:
        """Report that the handler enforces `terms`, and has closed what only older ones allowed."""
        if terms.revision.number > self._run.assignment.revision.number:
            raise InvalidInput("these terms did not come from this session")
        if terms.revision.number > self.terms.revision.number:
            self.terms = terms
            self._table.acknowledge(self._run, terms.revision.number)
            self._apply_changes()

    @contextmanager
    def busy(self) -> Iterator[None]:
        """Mark work in flight. During the block the sandbox is not idle, and a planned move waits.

        Raise `Fenced` if the session has ended, since the cell could no longer be told of the work.
        Leaving the last block may end the session, so finish the work inside it.
        """
        self._require_open()
        run = self._run
        run.busy += 1
        try:
            if run.assignment.is_idle:
                self._table.work.note_use(run.assignment)
                self._apply_changes()
            yield
        finally:
            run.busy, run.used_at = run.busy - 1, self._now()
            self._release_if_quiet()

    @contextmanager
    def postpone_move(self) -> Iterator[None]:
        """Make a planned move wait for something that is not work, such as an idle connection."""
        self._run.postponed += 1
        try:
            yield
        finally:
            self._run.postponed -= 1
            self._release_if_quiet()

    @property
    def move(self) -> Move | None:
        """It is "planned" while the session waits to move, and "imminent" near the deadline."""
        return self._run.move

    async def moves(self) -> AsyncIterator[Move | None]:
        """Yield `move` whenever it changes."""
        seen = None
        while True:
            self._require_open()
            if self.move != seen:
                yield (seen := self.move)
            else:
                await self._next_change()

    async def pin_program(self, path: str, sha256: bytes) -> bool:
        """Say whether a program has the hash that it had at its first use in this generation.

        At the first use it waits until the log has the hash. With 256 pins already, a new path gets
        False. A cell at level 1 keeps none, and every call returns True.
        """
        if len(sha256) != 32:
            raise InvalidInput("sha256: must be 32 bytes")
        pin = pin_of(path, sha256)
        while (agreed := agrees(self._run.assignment.program_pins, pin)) is None:
            if not self._table.is_at_level_2:
                return True
            self._table.pin_program(self._run, pin)
            self._apply_changes()
            await self._next_change()
        return agreed

    def explain(self, message: str | None) -> None:
        """Show in the sandbox's status what is wrong, or with None that nothing is any more.

        The log keeps each message, cut to 512 characters, so it must hold no secret.
        """
        self._table.explain(self._run, message)
        self._apply_changes()

    def reject(self, message: str) -> None:
        """Give the session back, because the last terms that the handler got cannot be enforced."""
        rejected = max(self._last_given, self.terms.revision.number)
        self._table.hand_back(self._run, self._now(), message=message, rejected=rejected)
        self._apply_changes()

    def release(self, *, runtime_gone: bool = False, message: str | None = None) -> None:
        """Give the session back, as returning from the handler does. The status shows `message`.

        With `runtime_gone` the generation stops for good, so say it only when that is certain.
        """
        self._table.hand_back(self._run, self._now(), runtime_gone=runtime_gone, message=message)
        self._apply_changes()

    def _release_if_quiet(self) -> None:
        if self._run.assignment.vacate_for and self._run.ended is None:
            self._table.work.release_if_quiet(self._run.assignment)
            self._apply_changes()

    async def _load(self) -> None:
        self.terms = await self._latest_terms()
        self._table.acknowledge(self._run, self.terms.revision.number)

    async def _latest_terms(self) -> Terms:
        def ask_the_cell() -> None:
            self._table.ask_for_policy(self._run.assignment.take)
            self._apply_changes()

        while True:
            self._require_open()
            latest = self._run.assignment
            if terms := await self._policies.terms(latest.revision, latest.labels, ask_the_cell):
                return terms

    def _wake(self) -> None:
        run = self._run
        if (run.attached or run.ended) and self._activating.is_recording():
            if not run.attached:
                self._activating.set_status(StatusCode.ERROR, run.ended)
            self._activating.end()
        self._changed.set()
        self._changed.clear()

    async def _next_change(self) -> None:
        self._require_open()
        await self._changed.wait()

    def _require_open(self) -> None:
        if self._run.ended is not None or self._now() >= self._lease.grace_until:
            raise self._fenced()

    def _fenced(self) -> Fenced:
        run = self._run
        if run.ended is not None:
            why = run.ended
        elif self._now() >= self._lease.grace_until:
            why = LAPSED
        elif not run.attached:
            why = "the session is not activated yet"
        else:
            why = f"revision {run.assignment.revision.number} is not acknowledged yet"
        return Fenced(f"sandbox {self.sandbox!r} at epoch {self.epoch}: {why}")
