"""The leader of one cell for one term.

The caller repeats four steps: `step` with whatever input has arrived, `close_batch` when one is
`due`, append the record, and `accept` it once the reader's rule has. The next batch is decided
while one is in flight, so the state runs ahead of the log. Only `accept` returns messages.
"""

import zlib
from collections import deque
from collections.abc import Mapping
from typing import assert_never

from cachetools import FIFOCache

from coordinator.engine.leader import commands, reports
from coordinator.engine.leader.batch import ChangedRows, InFlightBatch, OpenBatch
from coordinator.engine.leader.budget import BatchBudget
from coordinator.engine.leader.connectivity import Connectivity
from coordinator.engine.leader.directive_outbox import DirectiveOutbox
from coordinator.engine.leader.inputs import Gap, Input, ReadThrough, open_envelope
from coordinator.engine.leader.pushes import Pushes
from coordinator.engine.leader.results import Results
from coordinator.engine.leader.senders import Senders
from coordinator.engine.leader.signer import Publication, Signer, Traces
from coordinator.engine.leader.wall_clock import WallClockFilter
from coordinator.engine.log.chain import Chain, open_head, writers_of
from coordinator.engine.rules import compaction, keys, timers
from coordinator.engine.rules.context import RuleContext
from coordinator.engine.rules.evolve import finish_batch
from coordinator.errors import InvalidInput
from coordinator.protocol.enums import Lane, Reason
from coordinator.protocol.events import InputGapFound
from coordinator.protocol.frames import Frame, Purpose, signed
from coordinator.protocol.keys import SigningKey, key_id, secret_of
from coordinator.protocol.pushes import PUSHED_REPORTS
from coordinator.protocol.records import Batch, BatchTime, Head, Position
from coordinator.protocol.reports import Reports
from coordinator.protocol.timing import Timing
from coordinator.protocol.values import MAX_ENVELOPE_BYTES
from coordinator.transport.ports import Record

BYTES_PER_STEP = 512 * 1024
"""How much of one lane is read before the other lanes get a turn, unknown senders included."""
BYTES_PER_SIGNATURE = 2048
"""Checking a record's signature counts as reading this many more bytes."""
MESSAGES_PER_STEP = 32
"""After this many of one lane's, the caller gets a turn, in which it can accept a batch."""
EVENTS_PER_STEP = 128
OWN_HEADS_KEPT = 4096


class Deposed(Exception):
    """A later claim has ended this term, or `witness` names a batch that this leader lacks."""

    def __init__(self, witness: Head | None = None) -> None:
        self.witness = witness


class Leader:
    def __init__(
        self,
        chain: Chain,
        key: SigningKey,
        timing: Timing,
        *,
        now_ms: int,
        broker_wall_ms: int,
        last_batch_ms: int,
        disconnected_since_ms: int,
    ) -> None:
        """Start from a `chain` that has accepted this worker's claim, at `broker_wall_ms`.

        The worker read the last batch at `last_batch_ms`. That batch was written before it was
        read, so cell time that continues from there never runs ahead of real time.
        """
        self.chain, self.state = chain, chain.state
        self.wall = WallClockFilter(logged_ms=self.state.time.wall_ms, logged_at_ms=last_batch_ms)
        self.wall.note_append(now_ms, broker_wall_ms)
        self._key, self._timing = key, timing
        certificate = self.state.keys[key.public.id].certificate or ""
        self._signer = Signer(chain.cell, key, certificate, timing)
        self.pushes = Pushes(chain.cell, secret_of(key, chain.end.claim))
        self._senders, self._outbox = Senders(), DirectiveOutbox(self.state)
        self._connectivity = Connectivity(timing, disconnected_since_ms)
        self._cell_offset_ms = self.state.time.cell_ms - last_batch_ms
        self._read_ms = self.state.time.read_ms
        self._now, self._stepped_ms, self._closed_ms = self.state.time, now_ms, now_ms
        self._own_heads: FIFOCache[bytes, None] = FIFOCache(OWN_HEADS_KEPT)
        """Heartbeats echo these, and they need no signature check."""
        self._in_flight: InFlightBatch | None = None
        self._copy_requested = self._more_timers = False
        self._batch, self._budget = OpenBatch(self.state), BatchBudget()
        self._batch.urgent = True

    @property
    def ahead_of_the_log(self) -> bool:
        """Whether the state holds decisions that the log has not accepted."""
        return self._in_flight is not None or bool(self._batch.decisions())

    @property
    def has_batch_in_flight(self) -> bool:
        return self._in_flight is not None

    @property
    def must_not_linger(self) -> bool:
        """Whether the open batch holds a removal, or is too full to gain from waiting."""
        return self._budget.any_used_up or self._budget.messages[Lane.REVOCATIONS] > 0

    def has_room(self, lane: Lane) -> bool:
        if lane is Lane.COMMANDS and len(self.state.outcomes) >= commands.MAX_OUTCOMES:
            return False
        return self._budget.has_room(lane)

    def can_take_more(self, inputs: Mapping[Lane, deque[Input]]) -> bool:
        if self._more_timers and self._budget.timer_events_left > 0:
            return True
        pushed = self.pushes.queues
        return any((inputs[lane] or pushed[lane]) and self.has_room(lane) for lane in inputs)

    def request_state_copy(self) -> None:
        self._copy_requested = self._batch.urgent = True

    def step(self, inputs: Mapping[Lane, deque[Input]], now_ms: int, wall_ms: int) -> None:
        """Decide what fits in the open batch. `now_ms` must be read after `inputs` arrived."""
        context, budget = self._advance_clocks(now_ms, wall_ms), self._budget
        if not self._batch.has_changes:
            self.state.began_ms = context.now.wall_ms
        for lane, pushed in self.pushes.queues.items():
            if inputs[lane] or pushed:
                self._read_lane(context, lane, inputs[lane], now_ms)
        connected = self._connectivity.connected(now_ms)
        events = timers.run_due(context, connected, min(budget.timer_events_left, EVENTS_PER_STEP))
        self._more_timers = len(events) >= EVENTS_PER_STEP
        budget.timer_events_left -= len(events)
        self._batch.add_events(events)
        if not budget.has_compacted and (events := compaction.due(context)):
            budget.has_compacted, results = True, Results(self.state)
            results.emit(events)
            self._batch.add(results)

    def due(self, now_ms: int) -> bool:
        if self._in_flight is not None:
            return False
        return self._batch.urgent or (now_ms >= self._regular_ms() and self._worth_logging())

    def idle_ms(self, now_ms: int) -> int:
        """Return how long the caller may wait for input before the next `step`."""
        waits = [self._timing.heartbeat_ms]
        if self._in_flight is None and self._worth_logging():
            waits.append(self._regular_ms() - now_ms)
        if self._budget.timer_events_left > 0:
            connected = self._connectivity.connected(now_ms)
            if (wait_ms := timers.next_due_in_ms(self._context(), connected)) is not None:
                waits.append(wait_ms)
        return max(min(waits), 1)

    def close_batch(self, now_ms: int, *, resign: bool = False) -> InFlightBatch:
        """Sign the open batch as the log's next record, and open another."""
        if self._in_flight is not None:
            raise RuntimeError("one batch is in flight at a time")
        state, contents, tip = self.state, self._batch, self.chain.end
        decisions = tuple(contents.for_the_log())
        finish_batch(state, self._now, contents.inputs)
        batch = Batch(
            incarnation=state.incarnation,
            term=tip.term,
            claim=tip.claim,
            seq=tip.seq + 1,
            previous=tip.hash,
            time=self._now,
            inputs=contents.inputs,
            decisions=decisions,
            set_aside=dict(contents.set_aside) or None,
            resigned=resign or None,
            began_ms=state.began_ms if contents.has_changes and state.level >= 2 else None,
        )
        record, digest = signed(self._key, Purpose.BATCH, state.cell, batch, state.level)
        touched = state.take_touched()
        self._in_flight = InFlightBatch(
            record=record,
            hash=digest,
            writers=writers_of(state),
            floor=keys.floor(state),
            level=state.level,
            closed_ms=now_ms,
            time=self._now,
            contents=contents,
            updates=self._outbox.take(touched.replicas, contents.renewals),
            changes=ChangedRows.of(state, touched),
            state_copy=state.copy() if self._copy_requested else None,
        )
        self._batch, self._budget = OpenBatch(state), BatchBudget()
        self._closed_ms, self._copy_requested = now_ms, False
        return self._in_flight

    def accept(self, offset: int, traces: Traces, takes_pushes: bool = False) -> Publication:
        """Return the messages of the batch in flight, which the reader's rule took at `offset`."""
        batch, self._in_flight = self._in_flight, None
        if batch is None:
            raise RuntimeError("no batch is in flight")
        tip = self.chain.end._replace(seq=self.chain.end.seq + 1, hash=batch.hash, offset=offset)
        self.chain.advance(tip, batch.writers)
        tickets = self._ticket_for if takes_pushes and batch.level >= 2 else lambda *_: None
        publication = self._signer.publish(batch, tip, self.state.incarnation, traces, tickets)
        if batch.contents.renewals:
            self._own_heads[publication.head] = None
        return publication

    def check_head(self, signed_head: bytes | None) -> Head | None:
        """Open a head from Redis or a heartbeat, and raise `Deposed` if this chain lacks it."""
        head = open_head(signed_head, self.chain.cell, self.chain.writers)
        if head is not None and self.chain.lacks(head):
            raise Deposed(head)
        return head

    def _read_lane(
        self, context: RuleContext, lane: Lane, waiting: deque[Input], now_ms: int
    ) -> None:
        messages, bytes_left = self._budget.messages, BYTES_PER_STEP
        enough = messages[lane] + MESSAGES_PER_STEP
        while bytes_left > 0 and messages[lane] < enough and self.has_room(lane):
            if waiting:  # the lane goes first, so that no number of pushes can keep it waiting
                item = waiting.popleft()
                self._take_input(context, lane, item, now_ms)
                size = len(item.value) if isinstance(item, Record) else 0
            elif self.pushes.queues[lane]:
                frame = self.pushes.take(lane)
                size = len(frame.body)
                self._add(self._decide(context, lane, frame, size, pushed=True))
            else:
                break
            bytes_left -= BYTES_PER_SIGNATURE + size
        self._batch.urgent |= not self._budget.has_room(lane)

    def _ticket_for(self, key: bytes, client: bytes | None) -> bytes | None:
        known = client is None or key_id(key) in self.state.keys
        return self.pushes.ticket_for((key, client)) if known else None

    def _take_input(self, context: RuleContext, lane: Lane, item: Input, now_ms: int) -> None:
        batch = self._batch
        match item:
            case Record():
                frame = open_envelope(item.value, lane, self.state.cell)
                if isinstance(frame, Reason):
                    self._add(frame)
                else:
                    self._senders.note(self.state, frame.signer.id, item.key, context.now.cell_ms)
                    self._add(self._decide(context, lane, frame, len(item.value), pushed=False))
                batch.inputs[lane] = Position(
                    offset=item.offset + 1, checksum=zlib.crc32(item.value)
                )
            case Gap(expected, resumed):
                gap = InputGapFound(lane=lane, expected_offset=expected, resumed_offset=resumed)
                batch.add_events([gap])
                batch.inputs[lane] = Position(offset=resumed)
            case ReadThrough() if lane is Lane.COMMANDS:
                self._read_ms = max(context.now.wall_ms - (now_ms - item.ms), 0)
            case ReadThrough():
                # While an append is stuck no lease goes out, so a replica's silence proves nothing.
                waited_ms = now_ms - self._in_flight.closed_ms if self._in_flight else 0
                if lane is Lane.REPORTS and waited_ms <= self._timing.heartbeat_ms:
                    self._connectivity.caught_up(item.ms, now_ms)
            case _:
                assert_never(item)

    def _add(self, results: Results | Reason) -> None:
        if isinstance(results, Reason):
            self._batch.set_aside[results] += 1
        else:
            self._batch.add(results)

    def _decide(
        self, context: RuleContext, lane: Lane, frame: Frame, size: int, pushed: bool
    ) -> Results | Reason:
        budget = self._budget
        if lane is not Lane.REPORTS:
            return commands.decide_envelope(context, budget, self._senders, frame, size, pushed)
        if size > MAX_ENVELOPE_BYTES:
            return Reason.OVERSIZED
        try:
            envelope = frame.read(Reports)
        except InvalidInput as error:
            return reports.refuse_unreadable(context, budget, frame, error)
        pushable = [isinstance(report, PUSHED_REPORTS) for report in envelope.reports]
        if pushed and not all(pushable):
            return Reason.MISDIRECTED
        if not pushed and any(pushable):
            self.pushes.note_unused_by(frame.key)
        if (head := envelope.latest_head()) and head not in self._own_heads:
            self.check_head(head)
        return reports.decide_envelope(context, budget, frame.signer, envelope, size)

    def _advance_clocks(self, now_ms: int, wall_ms: int) -> RuleContext:
        connected_ms = now_ms - self._stepped_ms if self._connectivity.connected(now_ms) else 0
        self._stepped_ms = now_ms
        wall_ms = max(self._now.wall_ms, self.wall.read(now_ms, wall_ms))
        # With no room for outcomes the commands lane is not read, so they must expire by the clock.
        full = len(self.state.outcomes) >= commands.MAX_OUTCOMES
        self._now = BatchTime(
            cell_ms=now_ms + self._cell_offset_ms,
            connected_ms=self._now.connected_ms + connected_ms,
            wall_ms=wall_ms,
            read_ms=wall_ms if full else max(self._now.read_ms, self._read_ms),
        )
        return self._context()

    def _context(self) -> RuleContext:
        return RuleContext(self.state, self._now, self._timing, self._key.public.id)

    def _regular_ms(self) -> int:
        """Return when a batch that is not urgent is due."""
        timing = self._timing
        return self._closed_ms + (timing.gather_ms if self._batch.renewals else timing.heartbeat_ms)

    def _worth_logging(self) -> bool:
        # Cell time is logged while any timer runs, or repeated restarts could hold it still.
        timers_run = timers.any_running(self.state, self._timing)
        return timers_run or bool(self._batch.inputs) or not self.has_room(Lane.COMMANDS)
