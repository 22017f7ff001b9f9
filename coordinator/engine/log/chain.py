"""The reader's rule. Workers, standbys and auditors all read the log through this file.

| Record                                                     | Reader               |
| ---------------------------------------------------------- | -------------------- |
| Claim with a higher term                                   | accepts; fences older |
| Batch under the current claim that extends the head        | accepts              |
| Fenced term, losing claim, or a repeat                     | skips                |
| Not signed by a current cell key                           | skips and reports    |
| Signed, but a gap, a wrong previous hash or a bad body     | halts                |
| Signed, at a format level that this release lacks          | stops as too old     |
| A root's seal, or any record of a higher incarnation       | halts                |

A writer acts on its record only once this rule has accepted it. So a worker that was paused or cut
off can still append, but its records have no effect. `incarnation` says what follows a seal.
"""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from coordinator.engine.rules.evolve import evolve, finish_batch, remember
from coordinator.engine.rules.evolve.invariants import BrokenInvariant
from coordinator.engine.rules.state import State, Touched
from coordinator.errors import Halted, InvalidInput
from coordinator.protocol.codec import decode
from coordinator.protocol.enums import Role
from coordinator.protocol.frames import Frame, Purpose
from coordinator.protocol.keys import PublicKey
from coordinator.protocol.records import Batch, Claim, Genesis, Head, Recovery

R = TypeVar("R", Genesis, Recovery, Claim, Batch)

HASHES_KEPT = 16_384
"""How many batches back a signed head can be compared with the chain."""


class Tip(NamedTuple):
    """A reader's position: the last accepted batch, and the claim whose batches may follow it."""

    term: int
    claim: bytes
    seq: int
    hash: bytes
    offset: int
    """The offset of the record with that hash."""


@dataclass(frozen=True)
class Skipped:
    why: str
    foreign: bool = False
    """No current cell key signed it, so somebody should look at who can write to the log."""
    fenced: bool = False
    """It is a batch of a term that a later claim has ended."""


class ChainBroken(Halted):
    """The chain cannot go on. It carries what a reader needs to find the next incarnation."""

    def __init__(self, chain: "Chain", offset: int, why: str, sealed: bool = False) -> None:
        super().__init__(
            f"cell {chain.cell} is halted at log offset {offset}: {why}."
            + ("" if sealed else " Restore the log and restart the workers, or see `recover`.")
        )
        self.why, self.incarnation, self.roots = why, chain.state.incarnation, chain.roots
        self.offset, self.wall_ms = offset, chain.state.time.wall_ms
        self.sealed_at = offset if sealed else None


class Replayer:
    """How a reader decodes and applies a batch. An auditor's also checks and reports each event."""

    def decode(self, frame: Frame) -> Batch:
        return frame.read(Batch)

    def apply(self, state: State, batch: Batch) -> None:
        for decision in batch.decisions:
            for event in decision.events:
                evolve(state, event)
            remember(state, decision)


_PLAIN = Replayer()


class Chain:
    """One incarnation of a cell's log, and the state that its accepted batches give."""

    def __init__(
        self, cell: str, partition: int, root: PublicKey, successors: Iterable[PublicKey] = ()
    ) -> None:
        """Start empty. `successors` are later root keys, whose records the log may have lost."""
        self._told = [root, *successors]
        self.cell = cell
        self.partition = partition
        self.root = root
        self.state = State(cell)
        self.tip: Tip | None = None
        self.offset = 0
        """The next offset to read."""
        self.writers: frozenset[bytes] = frozenset()
        self.touched = Touched()
        """The rows that the last batch wrote."""
        self._hashes: deque[bytes] = deque(maxlen=HASHES_KEPT)

    @property
    def end(self) -> Tip:
        if self.tip is None:
            raise RuntimeError("the chain has no first record yet")
        return self.tip

    @property
    def roots(self) -> frozenset[bytes]:
        """The keys that may start a later incarnation."""
        current = {key.raw for key in self.state.keys.values() if key.role is Role.ROOT}
        told = {key.raw for key in self._told if key.id not in self.state.revoked_keys}
        return frozenset(current | told)

    def resume(self, state: State, tip: Tip) -> None:
        """Start from a snapshot's state and position."""
        self.state = state
        self.advance(tip, writers_of(state))

    def advance(self, tip: Tip, writers: frozenset[bytes]) -> None:
        """Move the tip to a record whose events are already in `state`."""
        self.tip, self.writers, self.offset = tip, writers, tip.offset + 1
        self._hashes.append(tip.hash)

    def read(
        self, offset: int, data: bytes, replayer: Replayer = _PLAIN
    ) -> Genesis | Claim | Batch | Skipped:
        """Apply the reader's rule to the next record. Raise `ChainBroken` or `TooOld` to stop."""
        self.offset = offset + 1
        try:
            frame = decode(Frame, data)
        except InvalidInput:
            return Skipped("it is not a signed record", foreign=True)
        by_root = frame.purpose in (Purpose.GENESIS, Purpose.RECOVERY) and frame.key in self.roots
        if frame.cell != self.cell or not (by_root or frame.key in self.writers):
            return Skipped("no current key of this cell signed it", foreign=True)
        if not frame.authentic():
            return Skipped("its signature does not match", foreign=True)
        try:
            match frame.purpose:
                case Purpose.GENESIS if by_root:
                    return self._begin(offset, frame)
                case Purpose.RECOVERY if by_root:
                    return self._seal(offset, frame)
                case Purpose.CLAIM:
                    return self._claim(offset, frame)
                case Purpose.BATCH:
                    return self._extend(offset, frame, replayer)
        except (BrokenInvariant, KeyError, RuntimeError) as error:
            raise self.halt(offset, f"its events break the rules ({error})") from error
        # Anyone can copy a signed reply or notice here, so these must not halt the cell.
        return Skipped(f"it was signed as {frame.purpose}, not for the log", foreign=True)

    def lacks(self, head: Head) -> bool:
        """Say whether `head` names a batch that this chain does not have."""
        if self.tip is None or head.incarnation != self.state.incarnation:
            return self.tip is None or head.incarnation > self.state.incarnation
        behind = self.tip.seq - head.seq
        return behind < 0 or (behind < len(self._hashes) and self._hashes[-1 - behind] != head.hash)

    def halt(self, offset: int, why: str) -> ChainBroken:
        return ChainBroken(self, offset, why)

    def _body(self, offset: int, frame: Frame, read: Callable[[Frame], R]) -> R:
        frame.require_readable()
        try:
            body = read(frame)
        except InvalidInput as error:
            why = f"the record does not fit format level {frame.v} ({error})"
            raise self.halt(offset, why) from None
        if body.incarnation > self.state.incarnation and not isinstance(body, Recovery):
            raise self.halt(offset, f"the start of incarnation {body.incarnation} is missing")
        return body

    def _seal(self, offset: int, frame: Frame) -> Skipped:
        seal = self._body(offset, frame, lambda f: f.read(Recovery))
        later = seal.incarnation
        if later > self.state.incarnation and seal.expires_ms < self.state.time.wall_ms:
            return Skipped("it is a recovery that has expired", foreign=True)
        if later > self.state.incarnation:
            why = f"`coordinator recover` has sealed it for incarnation {later}"
            raise ChainBroken(self, offset, why, sealed=True)
        return Skipped(f"incarnation {later} has already begun")

    def _begin(self, offset: int, frame: Frame) -> Genesis | Skipped:
        genesis = self._body(offset, frame, lambda f: f.read(Genesis))
        if self.tip is not None:
            return Skipped("the log has already begun")
        if frame.key != self.root.raw:
            return Skipped("root_key did not sign it", foreign=True)
        if genesis.partition != self.partition:
            raise self.halt(offset, f"the cell was made on partition {genesis.partition}")
        for event in genesis.events:
            evolve(self.state, event)
        self.advance(Tip(0, b"", 0, frame.digest, offset), writers_of(self.state))
        return genesis

    def _claim(self, offset: int, frame: Frame) -> Claim | Skipped:
        claim = self._body(offset, frame, lambda f: f.read(Claim))
        if claim.incarnation != self.state.incarnation or claim.term <= self.end.term:
            return Skipped(f"a claim on term {claim.term} came too late")
        self.tip = self.end._replace(term=claim.term, claim=frame.digest)
        return claim

    def _extend(self, offset: int, frame: Frame, replayer: Replayer) -> Batch | Skipped:
        batch, tip, state = self._body(offset, frame, replayer.decode), self.end, self.state
        if batch.incarnation != state.incarnation:
            return Skipped(f"it belongs to incarnation {batch.incarnation}")
        if batch.term > tip.term:
            raise self.halt(offset, f"the claim on term {batch.term} is missing")
        if batch.claim != tip.claim:
            return Skipped(f"term {batch.term} is fenced, or its claim lost", fenced=True)
        if batch.seq <= tip.seq:
            return Skipped(f"batch {batch.seq} is a repeat")
        if batch.seq != tip.seq + 1:
            raise self.halt(offset, f"batch {batch.seq} follows batch {tip.seq}")
        if batch.previous != tip.hash:
            raise self.halt(offset, f"batch {batch.seq} does not follow the batch before it")
        state.began_ms = batch.began_ms
        replayer.apply(state, batch)
        finish_batch(state, batch.time, batch.inputs)
        self.touched = state.take_touched()
        tip = tip._replace(seq=batch.seq, hash=frame.digest, offset=offset)
        self.advance(tip, writers_of(state))
        return batch


def writers_of(state: State) -> frozenset[bytes]:
    return frozenset(key.raw for key in state.keys.values() if key.role is Role.CELL)


def open_head(data: bytes | None, cell: str, keys: frozenset[bytes]) -> Head | None:
    """Return the head in `data` if one of `keys` signed it, or else None."""
    try:
        frame = decode(Frame, data or b"")
        frame.require(Purpose.HEAD, cell)
        return frame.read(Head) if frame.key in keys else None
    except InvalidInput:
        return None
