"""Replay a log for an audit, through any recoveries, and note what is wrong with it. No I/O."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, Protocol

from coordinator.engine.log.chain import Chain, ChainBroken, Replayer, Skipped
from coordinator.engine.log.incarnation import IncarnationScanner
from coordinator.engine.rules.evolve import evolve, remember, renewals
from coordinator.engine.rules.state import State
from coordinator.errors import Damaged, InvalidInput
from coordinator.ops.audit.rules import check_command, check_event, note_command
from coordinator.protocol.codec import decode
from coordinator.protocol.events import Event, LeasesRenewed
from coordinator.protocol.frames import Frame, Purpose
from coordinator.protocol.records import Batch, Claim, Decision, Genesis, Head, decode_batch_fast
from coordinator.transport.ports import Record

ANOMALIES_KEPT = 100


class Anomaly(NamedTuple):
    offset: int
    why: str


class ScanListener(Protocol):
    def on_record(self, offset: int, body: Genesis | Claim | Batch, state: State) -> None:
        """Receive a batch before it is applied, or a genesis or claim after it is."""

    def on_event(self, decision: Decision, event: Event | None) -> None:
        """Receive each event after it is applied, or None for a refusal."""


class _LimitReached(Exception):
    pass


def _expanded(state: State, events: Iterable[Event]) -> Iterator[Event]:
    for event in events:
        if isinstance(event, LeasesRenewed):
            yield from renewals.expand(state, event)
        else:
            yield event


class LogScan(Replayer):
    def __init__(self, new_chain: Callable[[], Chain], tolerant: bool = False) -> None:
        """Start a scan. Unless `tolerant`, foreign records at the end count as an altered tail."""
        self._new_chain, self._tolerant = new_chain, tolerant
        self.offset = 0
        """The offset of the next record to read."""
        self.counts: Counter[str] = Counter()
        self.skipped: list[Anomaly] = []
        """Duplicates and records from fenced terms, which a healthy log has."""
        self.foreign: list[Anomaly] = []
        """Records that no cell key signed for this log, so they were inserted or altered."""
        self.recoveries: list[Anomaly] = []
        self.gaps: list[Anomaly] = []
        """Recoveries that began from a later state than the records before them give."""
        self.listener: ScanListener | None = None
        self.until: Callable[[int, int], bool] | None = None
        """The scan stops before the first batch for whose number and time this returns true."""
        self.reached = False
        self.keeps_outcomes = False
        """Set this before reading to keep commands' full outcomes, as a worker's state does."""
        self._head_hashes: dict[int, bytes | None] = {}
        """For each batch that a signed head names, its hash once it has been read."""
        self.signers: set[bytes] = set()
        self._claimed_at = self._fenced_by = 0
        self._suspect: Anomaly | None = None
        self._broken: tuple[Anomaly, IncarnationScanner] | None = None
        self.resume(new_chain())

    @property
    def state(self) -> State:
        return self.chain.state

    @property
    def broken(self) -> bool:
        return self._broken is not None

    def resume(self, chain: Chain) -> None:
        """Continue from `chain`, which is a snapshot or the start of a new incarnation."""
        chain.state.drop_index()
        self.chain, self.offset = chain, chain.offset
        self.signers |= chain.writers
        self._broken = self._suspect = None

    def seek(self, heads: Iterable[Head]) -> None:
        """Register, before reading, the heads that `holds` will be asked about."""
        self._head_hashes = dict.fromkeys(head.seq for head in heads)

    def holds(self, head: Head) -> bool:
        return self._head_hashes[head.seq] == head.hash

    def read_all(self, records: Iterable[Record]) -> bool:
        """Read the records, and return False if the scan has reached `until`."""
        try:
            for record in records:
                self._read(record.offset, record.value)
        except _LimitReached:
            self.reached, self.offset = True, self.offset - 1
            self.counts["records"] -= 1
        return not self.reached

    def require_unbroken(self) -> None:
        if self._broken is not None:
            raise Damaged("the log", *self._broken[0])

    def finish(self) -> None:
        """Raise `Damaged` if the log is broken, lacks a genesis, or may have an altered tail."""
        self.require_unbroken()
        if self.chain.tip is None:
            why = f"it has no first record signed by root key {self.chain.root}"
            raise Damaged("the log", 0, why)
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
            return self._look_for_recovery(offset, data, *self._broken)
        try:
            entry = self.chain.read(offset, data, self)
        except ChainBroken as broken:
            return self._look_for_recovery(offset, data, *self._break(broken))
        if isinstance(entry, Claim):
            self._claimed_at = offset
        elif isinstance(entry, Skipped):
            if entry.fenced:
                self._fenced_by = self._fenced_by or self._claimed_at
            foreign = entry.foreign and not self._is_deposed(data)
            return self._skip(Anomaly(offset, entry.why), foreign)
        self._suspect = None
        self.signers |= self.chain.writers
        self._note_tip()
        if not isinstance(entry, Genesis | Claim):
            self.counts["batches"] += 1
            self._fenced_by = 0
            return None
        self.counts["events"] += len(entry.events) if isinstance(entry, Genesis) else 0
        return self.listener.on_record(offset, entry, self.state) if self.listener else None

    def _note_tip(self) -> None:
        if (tip := self.chain.end).seq in self._head_hashes:
            self._head_hashes[tip.seq] = tip.hash

    def decode(self, frame: Frame) -> Batch:
        return decode_batch_fast(frame) if self.listener is None else frame.read(Batch)

    def apply(self, state: State, batch: Batch) -> None:
        if self.until is not None and self.until(batch.seq, batch.time.wall_ms):
            raise _LimitReached
        listener, now_ms, events = self.listener, batch.time.cell_ms, 0
        if listener is not None:
            listener.on_record(self.offset - 1, batch, state)
        for decision in batch.decisions:
            asked, happened = decision.asked, decision.events
            if asked is not None and happened:
                check_command(state, asked, decision)
            elif listener is not None and decision.refusal is not None:
                listener.on_event(decision, None)
            for event in _expanded(state, happened):
                check_event(state, event, decision, now_ms)
                evolve(state, event)
                events += 1
                if listener is not None:
                    listener.on_event(decision, event)
            if asked is not None and self.keeps_outcomes:
                remember(state, decision)
            elif asked is not None:
                note_command(state, asked)
        self.counts["events"] += events

    def _break(self, broken: ChainBroken) -> tuple[Anomaly, IncarnationScanner]:
        # An altered record is skipped as foreign, and the next one breaks the chain. So blame it.
        anomaly = Anomaly(broken.offset, broken.why)
        if self._suspect is not None and broken.sealed_at is None:
            anomaly = Anomaly(self._suspect.offset, f"{self._suspect.why}, and then {broken.why}")
        elif self._fenced_by and broken.sealed_at is None:
            why = f"this claim fences a batch that is needed: {broken.why}"
            anomaly = Anomaly(self._fenced_by, why)
        self._broken = anomaly, IncarnationScanner(self._new_chain(), broken)
        return self._broken

    def _look_for_recovery(
        self, offset: int, data: bytes, damage: Anomaly, scanner: IncarnationScanner
    ) -> None:
        chain, tip = scanner.read(offset, data), self.chain.tip
        genesis = decode(Frame, data).read(Genesis) if chain else None
        if chain is None or genesis is None or (salvage := genesis.salvage) is None:
            self.counts["past_a_break"] += 1
            return
        if self.until is not None and self.until(chain.end.seq, salvage.sealed_ms):
            if tip is None or not self.until(tip.seq + 1, self.state.time.wall_ms + 1):
                raise Damaged("the log", damage.offset, "the record of that moment was lost")
            self._broken = None
            raise _LimitReached
        why = f"a root key began incarnation {genesis.incarnation} at offset {offset}"
        self.recoveries.append(Anomaly(damage.offset, f"{why}: {salvage.cause}"))
        if salvage.survivor and salvage.survivor.hash != (tip and tip.hash):
            lacking = f"from batch {salvage.survivor.seq}, which the records before it do not reach"
            self.gaps.append(Anomaly(damage.offset, f"{why}, {lacking}"))
        self.resume(chain)
        self._note_tip()
        if self.listener is not None:
            self.listener.on_record(offset, genesis, chain.state)

    def _skip(self, anomaly: Anomaly, foreign: bool) -> None:
        kind, anomalies = ("foreign", self.foreign) if foreign else ("skipped", self.skipped)
        self.counts[kind] += 1
        if len(anomalies) < ANOMALIES_KEPT:
            anomalies.append(anomaly)
        if foreign:
            self._suspect = self._suspect or anomaly

    def _is_deposed(self, data: bytes) -> bool:
        """Return whether this is a late append by a worker whose key has since been revoked."""
        try:
            frame = decode(Frame, data)
        except InvalidInput:
            return False
        ours = frame.cell == self.chain.cell and frame.purpose in (Purpose.CLAIM, Purpose.BATCH)
        return ours and frame.key in self.signers and frame.authentic()
