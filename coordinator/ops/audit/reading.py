"""One pass over a log, through any recoveries, that keeps the state and what was wrong. No I/O."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple, Protocol

from coordinator.engine.log.chain import Chain, ChainBroken, Replayer, Skipped
from coordinator.engine.log.incarnation import IncarnationScanner
from coordinator.engine.rules.evolve import evolve, remember
from coordinator.engine.rules.state import State
from coordinator.errors import Damaged, InvalidInput
from coordinator.ops.audit.rules import check_command, check_event, note_command
from coordinator.protocol.codec import decode
from coordinator.protocol.events import Event
from coordinator.protocol.frames import Frame, Purpose
from coordinator.protocol.records import Batch, Claim, Decision, Genesis, Head, decode_batch_fast
from coordinator.transport.ports import Record

NOTES_KEPT = 100


class Note(NamedTuple):
    offset: int
    why: str


class Watcher(Protocol):
    def record(self, offset: int, body: Genesis | Claim | Batch, state: State) -> None:
        """A batch is shown before it is applied, and the others after."""

    def step(self, decision: Decision, event: Event | None) -> None:
        """After each event, and with None for a refusal."""


class _Reached(Exception):
    pass


class Reading(Replayer):
    def __init__(self, blank: Callable[[], Chain], tolerant: bool = False) -> None:
        """Unless `tolerant`, foreign records at the very end are taken for an altered tail."""
        self._blank, self._tolerant = blank, tolerant
        self.offset = 0
        """The next to read."""
        self.counts: Counter[str] = Counter()
        self.skipped: list[Note] = []
        """Repeats and the records of deposed workers, which a healthy log has."""
        self.foreign: list[Note] = []
        """What no key of the cell signed for the log: inserted, or altered."""
        self.recoveries: list[Note] = []
        self.gaps: list[Note] = []
        """Recoveries that began from a later state than the records before them give."""
        self.watcher: Watcher | None = None
        self.until: Callable[[int, int], bool] | None = None
        """Stop before the first batch for whose number and time this holds."""
        self.reached = False
        self.keeps_outcomes = False
        """Set it before reading if the state must equal a worker's in full."""
        self._sought: dict[int, bytes | None] = {}
        """For each batch that a signed head names, its hash once it has been read."""
        self.signers: set[bytes] = set()
        self._claimed_at = self._sealed_out_by = 0
        self._suspect: Note | None = None
        self._broken: tuple[Note, IncarnationScanner] | None = None
        self.resume(blank())

    @property
    def state(self) -> State:
        return self.chain.state

    @property
    def broken(self) -> bool:
        return self._broken is not None

    def resume(self, chain: Chain) -> None:
        """Start from a snapshot, or go on in a new incarnation."""
        chain.state.drop_index()
        self.chain, self.offset = chain, chain.offset
        self.signers |= chain.writers
        self._broken = self._suspect = None

    def seek(self, heads: Iterable[Head]) -> None:
        """Name, before reading, the heads that `holds` will be asked about."""
        self._sought = dict.fromkeys(head.seq for head in heads)

    def holds(self, head: Head) -> bool:
        return self._sought[head.seq] == head.hash

    def read_all(self, records: Iterable[Record]) -> bool:
        """Whether it wants more."""
        try:
            for record in records:
                self._read(record.offset, record.value)
        except _Reached:
            self.reached, self.offset = True, self.offset - 1
            self.counts["records"] -= 1
        return not self.reached

    def require_unbroken(self) -> None:
        if self._broken is not None:
            raise Damaged("the log", *self._broken[0])

    def finish(self) -> None:
        """Raise `Damaged` unless the state is that of all the records."""
        self.require_unbroken()
        if self.chain.tip is None:
            raise Damaged(
                "the log", 0, f"it has no first record signed by root key {self.chain.root}"
            )

        if self._suspect is not None and not (self._tolerant or self.reached):
            at, why = self._suspect
            raise Damaged("the log", at, f"{why}, so its tail may be altered; see --tolerate")

    def _read(self, offset: int, data: bytes) -> None:
        if offset and not self.offset and self.chain.tip is None:
            why = f"it starts at offset {offset}, so give the archives of what was trimmed"
            self._break(self.chain.halt(0, why))
        self.offset = offset + 1
        self.counts["records"] += 1
        if self._broken is not None:
            return self._seek_sequel(offset, data, *self._broken)
        try:
            entry = self.chain.read(offset, data, self)
        except ChainBroken as broken:
            return self._seek_sequel(offset, data, *self._break(broken))
        if isinstance(entry, Claim):
            self._claimed_at = offset
        elif isinstance(entry, Skipped):
            if entry.fenced:
                self._sealed_out_by = self._sealed_out_by or self._claimed_at
            return self._skip(Note(offset, entry.why), entry.foreign and not self._is_deposed(data))
        self._suspect = None
        self.signers |= self.chain.writers
        self._note_tip()
        if not isinstance(entry, Genesis | Claim):
            self.counts["batches"] += 1
            self._sealed_out_by = 0
            return None
        self.counts["events"] += len(entry.events) if isinstance(entry, Genesis) else 0
        return self.watcher.record(offset, entry, self.state) if self.watcher else None

    def _note_tip(self) -> None:
        if (tip := self.chain.end).seq in self._sought:
            self._sought[tip.seq] = tip.hash

    def decode(self, frame: Frame) -> Batch:
        return decode_batch_fast(frame) if self.watcher is None else frame.read(Batch)

    def apply(self, state: State, batch: Batch) -> None:
        if self.until is not None and self.until(batch.seq, batch.time.wall_ms):
            raise _Reached
        watcher, now_ms, events = self.watcher, batch.time.cell_ms, 0
        if watcher is not None:
            watcher.record(self.offset - 1, batch, state)
        for decision in batch.decisions:
            asked, happened = decision.asked, decision.events
            if asked is not None and happened:
                check_command(state, asked, decision)
            elif watcher is not None and decision.refusal is not None:
                watcher.step(decision, None)
            for event in happened:
                check_event(state, event, decision, now_ms)
                evolve(state, event)
                if watcher is not None:
                    watcher.step(decision, event)
            if asked is not None and self.keeps_outcomes:
                remember(state, decision)
            elif asked is not None:
                note_command(state, asked)
            events += len(happened)
        self.counts["events"] += events

    def _break(self, broken: ChainBroken) -> tuple[Note, IncarnationScanner]:
        # An altered record is passed over as foreign, and it is the next one that breaks the chain.
        note = Note(broken.offset, broken.why)
        if self._suspect is not None and broken.sealed_at is None:
            note = Note(self._suspect.offset, f"{self._suspect.why}, and then {broken.why}")
        elif self._sealed_out_by and broken.sealed_at is None:
            note = Note(
                self._sealed_out_by, f"this claim seals a batch that is needed: {broken.why}"
            )
        self._broken = note, IncarnationScanner(self._blank(), broken)
        return self._broken

    def _seek_sequel(
        self, offset: int, data: bytes, damage: Note, sequel: IncarnationScanner
    ) -> None:
        chain, tip = sequel.read(offset, data), self.chain.tip
        genesis = decode(Frame, data).read(Genesis) if chain else None
        if chain is None or genesis is None or (salvage := genesis.salvage) is None:
            self.counts["past_a_break"] += 1
            return
        if self.until is not None and self.until(chain.end.seq, salvage.sealed_ms):
            if tip is None or not self.until(tip.seq + 1, self.state.time.wall_ms + 1):
                raise Damaged("the log", damage.offset, "what it held of that moment was lost")
            self._broken = None
            raise _Reached
        why = f"a root key began incarnation {genesis.incarnation} at offset {offset}"
        self.recoveries.append(Note(damage.offset, f"{why}: {salvage.cause}"))
        if salvage.survivor and salvage.survivor.hash != (tip and tip.hash):
            lacking = f"from batch {salvage.survivor.seq}, which the records before it do not reach"
            self.gaps.append(Note(damage.offset, f"{why}, {lacking}"))
        self.resume(chain)
        self._note_tip()
        if self.watcher is not None:
            self.watcher.record(offset, genesis, chain.state)

    def _skip(self, note: Note, foreign: bool) -> None:
        kind, notes = ("foreign", self.foreign) if foreign else ("skipped", self.skipped)
        self.counts[kind] += 1
        if len(notes) < NOTES_KEPT:
            notes.append(note)
        if foreign:
            self._suspect = self._suspect or note

    def _is_deposed(self, data: bytes) -> bool:
        """A worker that slept through the revocation of its key may still have appended."""
        try:
            frame = decode(Frame, data)
        except InvalidInput:
            return False
        ours = frame.cell == self.chain.cell and frame.purpose in (Purpose.CLAIM, Purpose.BATCH)
        return ours and frame.key in self.signers and frame.authentic()
