"""Start a new incarnation of a cell.

Find what survives, seal the log, wait until every lease has run out, make the surviving state safe,
and append it as the start of the new incarnation.
"""

from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import NamedTuple

from coordinator.engine.log import incarnation
from coordinator.errors import InvalidInput, Unavailable
from coordinator.ops.recovery.salvage import Salvager
from coordinator.ops.recovery.survey import Survey, survey, unread
from coordinator.protocol.codec import checked, decode
from coordinator.protocol.enums import Lane, Role
from coordinator.protocol.frames import Frame, Purpose
from coordinator.protocol.keys import PublicKey, SigningKey
from coordinator.protocol.records import Head, Position, Recovery
from coordinator.protocol.timing import Timing
from coordinator.replay.log_reader import records
from coordinator.sdk.cellfile import CellFile
from coordinator.transport.connection import Connection
from coordinator.transport.ports import Message, Topic

MOST_SEALS = 4
FORCED = "an operator asked for it"


class RecoveryPlan(NamedTuple):
    """What a recovery will do, or did."""

    damage: str | None
    incarnation: int
    surviving_batch: int | None
    last_decided_ms: int
    wait_s: float
    generations_stopped: int
    replicas_retired: int
    removals_restored: int
    removals_refused: int
    """Revocations of keys that the salvaged cell cannot do without, such as `keys.root`."""
    removals_unverified: int
    """Envelopes on the revocations lane from keys that the salvaged cell does not know."""


@dataclass(frozen=True)
class RecoveryProcedure:
    connection: Connection
    root: SigningKey
    timing: Timing
    cell_key: PublicKey | None = None
    """A cell key to add to the recovered cell, unless it was revoked."""
    declared: CellFile | None = None

    async def plan(self, incarnation: int | None = None) -> RecoveryPlan:
        """Work out what a recovery would do, without changing anything."""
        surveyed = await self._survey()
        lowest = surveyed.highest_incarnation + 1
        if incarnation is not None and incarnation < lowest:
            raise InvalidInput(f"incarnation: {lowest - 1} has been used, so give a higher one")
        return (await self._salvage(surveyed, incarnation or lowest))[1]

    async def carry_out(self, plan: RecoveryPlan) -> RecoveryPlan:
        """Recover the cell. If this is interrupted, the cell stays halted until it is run again."""
        connection = self.connection
        async with connection.bus.writer() as writer:

            async def append(record: bytes) -> int:
                return (await writer.send([Message(Topic.LOG, connection.partition, record)]))[0]

            # If the log was truncated, its leader may expect a later offset and miss the seal. Once
            # a whole wait passes with no new batch, every lease that was issued has run out.
            for _ in range(MOST_SEALS):
                now_ms = max(connection.clock.wall_ms(), plan.last_decided_ms)
                seal = incarnation.seal_record(self.root, connection.cell, plan.incarnation, now_ms)
                offset = await append(seal)
                await connection.clock.sleep(plan.wait_s)
                if not await self._led_since(offset):
                    break
            else:
                raise Unavailable("worker", "batches keep landing after the seal; stop the workers")

            surveyed = await self._survey()  # again: a leader may have written up to the seal
            tip, survivor = surveyed.chain.tip, None
            if tip is not None:
                old = surveyed.chain.state.incarnation
                if surveyed.highest_incarnation > plan.incarnation or old == plan.incarnation:
                    raise InvalidInput("another recovery has overtaken this one")
                survivor = Head(incarnation=old, seq=tip.seq, hash=tip.hash)
            salvager, done = await self._salvage(surveyed, plan.incarnation)
            # These lanes may hold messages that were applied and then lost, so none is read again.
            for lane in (Lane.COMMANDS, Lane.REPORTS):
                _, end = await connection.bus.bounds(Topic(lane), connection.partition)
                salvager.state.inputs[lane] = Position(offset=end)
            tables, cause = salvager.state.copy(), plan.damage or FORCED
            for record in incarnation.beginning(
                self.root, tables, connection.partition, cause, survivor, now_ms
            ):
                await append(record)
        return done._replace(damage=plan.damage, wait_s=plan.wait_s)

    async def _led_since(self, offset: int) -> bool:
        """Return whether a leader has appended a batch since `offset`."""
        _, end = await self.connection.bus.bounds(Topic.LOG, self.connection.partition)
        async with aclosing(records(self.connection, Topic.LOG, offset, end)) as found:
            async for record in found:
                with suppress(InvalidInput):
                    decode(Frame, record.value).require(Purpose.BATCH, self.connection.cell)
                    return True
        return False

    async def _survey(self) -> Survey:
        cell_keys = [*filter(None, [self.cell_key]), *self.connection.snapshot_keys]
        return await survey(self.connection, cell_keys)

    async def _salvage(self, surveyed: Survey, incarnation: int) -> tuple[Salvager, RecoveryPlan]:
        chain = surveyed.chain
        checked(Recovery, incarnation=incarnation, expires_ms=0)
        if self.root.public.raw not in chain.roots:
            raise InvalidInput("keys.root is not a current root key, nor in trusted_roots")
        if chain.tip is None and self.declared is None:
            raise InvalidInput("nothing survives of the cell, so give its cell.yaml with --file")
        salvager, inputs = Salvager(chain.state, incarnation, self.timing), chain.state.inputs
        wait_ms = salvager.longest_hold_ms(surveyed.longest_lease_ms)
        salvager.raise_level(surveyed.level)
        salvager.trust(self.root.public, Role.ROOT)
        if self.cell_key is not None:
            salvager.trust(self.cell_key, Role.CELL)
        if self.declared and (refusal := salvager.declare(self.declared.declaration)):
            raise InvalidInput(self.declared.at(refusal.path or (), refusal.detail))
        wait_ms = max(wait_ms, salvager.longest_hold_ms(surveyed.longest_lease_ms))
        # certify early too, or revoking an older root below would be refused
        salvager.certify(self.root)
        for lane, read in (
            (Lane.COMMANDS, salvager.reapply_command),
            (Lane.REVOCATIONS, salvager.reapply_removal),
        ):
            async for record in unread(self.connection, lane, inputs.get(lane, Position())):
                read(record)
        salvager.stop_everything()
        salvager.certify(self.root)
        counts = salvager.counts
        return salvager, RecoveryPlan(
            damage=surveyed.damage,
            incarnation=incarnation,
            surviving_batch=chain.tip.seq if chain.tip else None,
            last_decided_ms=chain.state.time.wall_ms,
            wait_s=wait_ms / 1000,
            generations_stopped=counts["generations"],
            replicas_retired=counts["replicas"],
            removals_restored=counts["removals"],
            removals_refused=counts["refused"],
            removals_unverified=counts["unverified"],
        )
