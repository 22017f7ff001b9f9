"""Make a surviving state safe to start a new incarnation from. This module does no I/O.

Nobody knows what the lost records decided, so every replica is ended and every generation is
stopped. Epochs, versions and serials continue from the new incarnation's first, which is above any
that was lost.
"""

import zlib
from collections import Counter
from contextlib import suppress

from coordinator.engine.leader import commands
from coordinator.engine.leader.budget import BatchBudget
from coordinator.engine.leader.inputs import open_envelope
from coordinator.engine.leader.senders import Senders
from coordinator.engine.rules import declare, sandboxes, sessions
from coordinator.engine.rules.context import RuleContext
from coordinator.engine.rules.evolve import evolve
from coordinator.engine.rules.state import CommandKey, State
from coordinator.errors import InvalidInput
from coordinator.protocol import commands as c
from coordinator.protocol import events as e
from coordinator.protocol import tokens
from coordinator.protocol.claims import Certificate
from coordinator.protocol.codec import encode
from coordinator.protocol.declaration import Declaration
from coordinator.protocol.enums import Cause, Lane, Phase, Reason, ReplicaState, Role
from coordinator.protocol.keys import PublicKey, SigningKey
from coordinator.protocol.records import Position
from coordinator.protocol.replies import Refusal
from coordinator.protocol.timing import Timing
from coordinator.protocol.values import first_count
from coordinator.transport.ports import Record


class Salvager:
    def __init__(self, state: State, incarnation: int, timing: Timing) -> None:
        self.state, self._timing = state, timing
        self._context = RuleContext(state, state.time, timing, signer="", recovering=True)
        self._reapplied: set[CommandKey] = set()
        self._started: list[tuple[str, c.Revoke]] = []
        self.counts: Counter[str] = Counter()
        state.incarnation, state.version = incarnation, first_count(incarnation)
        state.began_ms = state.time.wall_ms

    def longest_hold_ms(self, seen_ms: int) -> int:
        """Return how long a replica may act on a lease that was issued just now."""
        state, timing = self.state, self._timing
        left_ms = [row.deadline_ms - state.time.cell_ms for row in state.replicas.values()]
        grace_ms = max((pool.terms.outage_grace_ms for pool in state.pools.values()), default=0)
        hold_ms = max(max([timing.lease_ms, *left_ms]) + grace_ms, seen_ms)
        return hold_ms + hold_ms * timing.drift_ms // timing.lease_ms

    def raise_level(self, level: int) -> None:
        """Return to a level that the lost records had reached."""
        if level > self.state.level:
            self._apply(e.LevelRaised(level=level))

    def declare(self, declaration: Declaration) -> Refusal | None:
        command = c.Configure(declaration=zlib.compress(encode(declaration)))
        plan = declare.plan(self._context, command, sender="")
        if isinstance(plan, Refusal):
            return plan
        self._apply(*plan.events)
        return None

    def trust(self, key: PublicKey, role: Role) -> None:
        if key.id not in self.state.keys and key.id not in self.state.revoked_keys:
            self._apply(e.KeyAdded(key=key.raw, role=role, holder=self.state.cell))

    def reapply_command(self, record: Record) -> None:
        """Reapply revisions that may be lost, and note generations that may have started."""
        state = self.state
        frame = open_envelope(record.value, Lane.COMMANDS, state.cell)
        if isinstance(frame, Reason) or frame.signer.id not in state.keys:
            return
        with suppress(InvalidInput):
            for request in frame.read(c.Requests).requests:
                sender = commands.sender_of(self._context, frame.signer.id, request)
                if isinstance(sender, str) and state.keys[sender].role is Role.AUTHORITY:
                    self._reapply(state.keys[sender].holder, request)

    def _reapply(self, authority: str, request: c.Request) -> None:
        known = Role.AUTHORITY, authority, request.id
        if known in self.state.outcomes or known in self._reapplied:
            return
        command = c.COMMANDS.decode(request.command)
        if isinstance(command, c.Admit | c.Restart | c.Migrate):
            about = {"workspace": command.workspace, "sandbox": command.sandbox}
            self._started.append((authority, c.Revoke(**about, generation=command.generation)))
        elif isinstance(command, c.Revise):
            self._reapplied.add(known)
            self._decide(authority, command.model_copy(update={"generation": None}))

    def _decide(self, authority: str, command: c.SandboxCommand) -> None:
        result = sandboxes.decide(self._context, authority, command)
        self._apply(*([] if isinstance(result, Refusal) else result))

    def reapply_removal(self, record: Record) -> None:
        """Reapply removals. Their topic never expires, so it has any that the log lost."""
        state = self.state
        frame = open_envelope(record.value, Lane.REVOCATIONS, state.cell)
        if not isinstance(frame, Reason):
            limits = BatchBudget(), Senders()
            results = commands.decide_envelope(self._context, *limits, frame, len(record.value))
            refusals = [d.refusal.reason for d in results.decisions if d.refusal]
            self.counts["removals"] += sum(bool(d.events) for d in results.decisions)
            self.counts["refused"] += refusals.count(Reason.KEY_IN_USE)
            self.counts["unverified"] += results.set_aside.count(Reason.UNKNOWN_KEY)
        position = Position(offset=record.offset + 1, checksum=zlib.crc32(record.value))
        state.inputs[Lane.REVOCATIONS] = position

    def stop_everything(self) -> None:
        state = self.state
        for replica in list(state.directives):
            self._apply(
                e.ReplicaEnded(replica=replica, standing=ReplicaState.EXPIRED, deadline_ms=0)
            )
            self.counts["replicas"] += 1
        for sandbox in list(state.sandboxes.values()):
            if sandbox.session is not None:
                cause = sandbox.cause if sandbox.goal is not Phase.PENDING else None
                self._apply(
                    e.SessionReleased(**sessions.names(sandbox), cause=cause or Cause.LOG_LOST)
                )
            if sandbox.goal in (Phase.PENDING, Phase.SUSPENDED):
                self._apply(sessions.stopped(sandbox, Cause.LOG_LOST))
                self.counts["generations"] += 1
        for authority, revocation in self._started:
            self._decide(authority, revocation)

    def certify(self, root: SigningKey) -> None:
        """Certify the cell keys with new serials, so that clients refuse what was signed before."""
        state = self.state
        if root.public.id not in state.keys:
            raise InvalidInput("keys.root was revoked; recover with a current root key")
        for role, remedy in ((Role.CELL, "a new keys.cell"), (Role.OPERATOR, "--file with one")):
            if all(key.role is not role for key in state.keys.values()):
                raise InvalidInput(f"the cell would have no {role} key; give it {remedy}")
        writers = [key.raw for key in state.keys.values() if key.role is Role.CELL]
        for serial, raw in enumerate(writers, first_count(state.incarnation)):
            claims = Certificate(
                cell=state.cell, incarnation=state.incarnation, key=raw, serial=serial
            )
            certified = e.KeyAdded(
                key=raw,
                role=Role.CELL,
                holder=state.cell,
                certificate=tokens.issue(root, claims),
                serial=serial,
                issuer=root.public.id,
            )
            self._apply(certified)

    def _apply(self, *events: e.Event) -> None:
        for event in events:
            evolve(self.state, event)
