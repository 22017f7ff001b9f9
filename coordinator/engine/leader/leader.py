"""The leader of one cell for one term.

The caller repeats: `step` with whatever has arrived, `seal` when a batch is `due`, append the
record, and `accept` it once the reader's rule has. The next batch is decided while one is in
flight, so the state runs ahead of the log, and nothing leaves here except through `accept`.
"""

import zlib
from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

from coordinator.engine.leader import reports, requests
from coordinator.engine.leader.batch import TIMER_EVENTS, OpenBatch
from coordinator.engine.leader.connectivity import Connectivity
from coordinator.engine.leader.directive_outbox import DirectiveOutbox
from coordinator.engine.leader.inputs import open_envelope
from coordinator.engine.leader.rate_limits import RateLimits
from coordinator.engine.leader.signer import Signer, Traces
from coordinator.engine.leader.turn import Changes, InFlightBatch, Publication
from coordinator.engine.leader.wall_clock import WallClockFilter
from coordinator.engine.log.chain import Chain, open_head, writers_of
from coordinator.engine.rules import keys, timers
from coordinator.engine.rules.context import RuleContext
from coordinator.engine.rules.evolve import close_batch
from coordinator.engine.rules.status import replica_status
from coordinator.protocol.codec import encode
from coordinator.protocol.enums import Lane, Reason
from coordinator.protocol.events import InputGapFound
from coordinator.protocol.frames import Purpose, sign
from coordinator.protocol.keys import SigningKey
from coordinator.protocol.lookalikes import lookalike
from coordinator.protocol.records import Batch, BatchTime, Head, Position
from coordinator.protocol.timing import Timing
from coordinator.transport.ports import Record

BYTES_PER_STEP = 512 * 1024
BYTES_PER_SIGNATURE = 2048
"""For each lane, strangers' records included: the work between two looks at the other lanes."""
OWN_HEADS_KEPT = 4096
RENEWAL_BATCHES_PER_HEARTBEAT = 32
"""At most, or a thousand idle replicas would keep the log as busy as it can be."""
_Batch = lookalike(Batch)


class Gap(NamedTuple):
    expected: int
    resumed: int


class ReadThrough(NamedTuple):
    """Everything that the lane held at this time, on the worker's clock, came before."""

    ms: int


Input = Record | Gap | ReadThrough


class Deposed(Exception):
    """Another claim has sealed this term, or a signed head says that the log has moved on."""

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
        deaf_since_ms: int,
    ) -> None:
        """`chain` has accepted this worker's claim, and read its last batch at `last_batch_ms`.

        That batch was written before it was read, so cell time that continues from there never runs
        ahead of real time. `broker_wall_ms` is the claim's append time.
        """
        self.chain, self.state = chain, chain.state
        self._key, self._timing = key, timing
        self._certificate = self.state.keys[key.public.id].certificate or ""
        self._rates = RateLimits()
        self._letters = DirectiveOutbox(self.state)
        self._hearing = Connectivity(timing, deaf_since_ms)
        self._cell_offset_ms = self.state.time.cell_ms - last_batch_ms
        self.wall = WallClockFilter(logged_ms=self.state.time.wall_ms, logged_at_ms=last_batch_ms)
        self.wall.note_append(now_ms, broker_wall_ms)
        self._read_ms = self.state.time.read_ms
        self._now, self._stepped_ms, self._sealed_ms = self.state.time, now_ms, now_ms
        self._own_heads: dict[bytes, None] = {}
        self._in_flight: InFlightBatch | None = None
        self._picture_wanted = False
        self._draft = OpenBatch(self.state)
        self._draft.urgent = True

    @property
    def ahead_of_the_log(self) -> bool:
        """Whether the state holds decisions that the log has not accepted."""
        return self._in_flight is not None or bool(self._draft.decisions())

    @property
    def pressing(self) -> bool:
        """Whether the open batch holds a removal, or has nothing to gain from waiting."""
        draft = self._draft
        full = draft.timer_events >= TIMER_EVENTS or not all(map(draft.has_room, Lane))
        return full or draft.messages[Lane.REVOCATIONS] > 0

    def has_room(self, lane: Lane) -> bool:
        if lane is Lane.COMMANDS and len(self.state.outcomes) >= requests.MAX_OUTCOMES:
            return False
        return self._draft.has_room(lane)

    def want_picture(self) -> None:
        self._picture_wanted = self._draft.urgent = True

    def step(self, inputs: Mapping[Lane, deque[Input]], now_ms: int, wall_ms: int) -> None:
        """Decide what fits in the open batch. `now_ms` must be read after `inputs` arrived."""
        context = self._advance(now_ms, wall_ms)
        for lane in Lane:
            waiting, budget = inputs[lane], BYTES_PER_STEP
            while waiting and budget > 0 and self.has_room(lane):
                item = waiting.popleft()
                self._receive(context, lane, item, now_ms)
                budget -= BYTES_PER_SIGNATURE + (len(item.value) if isinstance(item, Record) else 0)
        draft, due = self._draft, timers.due(context, self._hearing.hears(now_ms))
        while draft.timer_events < TIMER_EVENTS and (events := next(due, None)):
            draft.happen(events)
            draft.timer_events += len(events)

    def due(self, now_ms: int) -> bool:
        if self._in_flight is not None:
            return False
        return self._draft.urgent or (now_ms >= self._regular_ms() and self._worth_logging())

    def idle_ms(self, now_ms: int) -> int:
        """How long the caller may wait for input before the next `step`."""
        waits = [self._timing.heartbeat_ms]
        if self._in_flight is None and self._worth_logging():
            waits.append(self._regular_ms() - now_ms)
        if self._draft.timer_events < TIMER_EVENTS:
            context = self._context()
            if (wait_ms := timers.next_due_in_ms(context, self._hearing.hears(now_ms))) is not None:
                waits.append(wait_ms)
        return max(min(waits), 1)

    def seal(self, now_ms: int, *, resign: bool = False) -> InFlightBatch:
        if self._in_flight is not None:
            raise RuntimeError("one batch is in flight at a time")
        state, draft, tip = self.state, self._draft, self.chain.end
        close_batch(state, self._now, draft.inputs)
        batch = _Batch(
            incarnation=state.incarnation,
            term=tip.term,
            claim=tip.claim,
            seq=tip.seq + 1,
            previous=tip.hash,
            time=self._now,
            inputs=draft.inputs,
            decisions=tuple(draft.decisions()),
            set_aside=dict(draft.set_aside) or None,
            resigned=resign or None,
        )
        frame = sign(self._key, Purpose.BATCH, state.cell, batch)
        touched = state.take_touched()
        changes = Changes(
            version=state.version,
            sandboxes=[state.sandboxes[key] for key in touched.sandboxes],
            population={
                key.workspace: state.population[key.workspace] for key in touched.sandboxes
            },
            replicas={
                name: replica_status(row, len(state.held[name]))
                if (row := state.replicas.get(name))
                else None
                for name in touched.replicas
            },
            policies={digest: state.policies.get(digest) for digest in touched.policies},
            read=tuple(at.offset if (at := state.inputs.get(lane)) else 0 for lane in Lane),
        )
        self._in_flight = InFlightBatch(
            record=encode(frame),
            hash=frame.digest,
            writers=writers_of(state),
            floor=keys.floor(state),
            sealed_ms=now_ms,
            time=self._now,
            draft=draft,
            letters=self._letters.take(touched.replicas, draft.renewals),
            changes=changes,
            picture=state.copy() if self._picture_wanted else None,
        )
        self._draft, self._sealed_ms, self._picture_wanted = OpenBatch(state), now_ms, False
        return self._in_flight

    def accept(self, offset: int, traces: Traces) -> Publication:
        """The batch in flight is at `offset`, and the chain has read everything before it."""
        turn, chain = self._in_flight, self.chain
        if turn is None:
            raise RuntimeError("no batch is in flight")
        self._in_flight = None
        tip = chain.end._replace(seq=chain.end.seq + 1, hash=turn.hash, offset=offset)
        chain.advance(tip, turn.writers)
        draft, wall_ms = turn.draft, turn.time.wall_ms
        voice = Signer(chain.cell, self._key, self._certificate, turn.floor, self._timing)
        head = voice.head(Head(incarnation=self.state.incarnation, seq=tip.seq, hash=tip.hash))
        if draft.renewals:
            self._own_heads[head] = None
            if len(self._own_heads) > OWN_HEADS_KEPT:
                del self._own_heads[next(iter(self._own_heads))]
        posts = [p for letter in turn.letters for p in voice.letter(letter, head, wall_ms, traces)]
        posts += [p for replica, aside in draft.asides.items() for p in voice.aside(replica, aside)]
        replies = [
            (caller, data)
            for caller, answers in draft.replies.items()
            for data in voice.replies(caller, answers)
        ]
        return Publication(tip, head, replies, posts, turn.changes, turn.picture, wall_ms)

    def witness(self, signed_head: bytes | None) -> Head | None:
        """Check a head that was kept elsewhere. Raises `Deposed` if this chain lacks it."""
        head = open_head(signed_head, self.chain.cell, self.chain.writers)
        if head is not None and self.chain.lacks(head):
            raise Deposed(head)
        return head

    def _advance(self, now_ms: int, wall_ms: int) -> RuleContext:
        heard_ms = now_ms - self._stepped_ms if self._hearing.hears(now_ms) else 0
        self._stepped_ms = now_ms
        wall_ms = max(self._now.wall_ms, self.wall.read(now_ms, wall_ms))
        full = len(self.state.outcomes) >= requests.MAX_OUTCOMES  # then the lane cannot be read
        self._now = BatchTime(
            cell_ms=now_ms + self._cell_offset_ms,
            heard_ms=self._now.heard_ms + heard_ms,
            wall_ms=wall_ms,
            read_ms=wall_ms if full else max(self._now.read_ms, self._read_ms),
        )
        return self._context()

    def _context(self) -> RuleContext:
        return RuleContext(self.state, self._now, self._timing, self._key.public.id)

    def _regular_ms(self) -> int:
        """When a batch that is not urgent is due."""
        parts = RENEWAL_BATCHES_PER_HEARTBEAT if self._draft.renewals else 1
        return self._sealed_ms + self._timing.heartbeat_ms // parts

    def _worth_logging(self) -> bool:
        """Cell time is logged while any timer runs, so that restarts cannot hold it still."""
        timers_run = timers.any_running(self.state, self._timing)
        return timers_run or bool(self._draft.inputs) or not self.has_room(Lane.COMMANDS)

    def _receive(self, context: RuleContext, lane: Lane, item: Input, now_ms: int) -> None:
        draft = self._draft
        if isinstance(item, ReadThrough) and lane is Lane.COMMANDS:
            self._read_ms = max(context.now.wall_ms - (now_ms - item.ms), 0)
        elif isinstance(item, ReadThrough):
            # While the log is stuck no lease or grant goes out, so silence proves nothing.
            turn = self._in_flight
            flowing = turn is None or now_ms - turn.sealed_ms <= self._timing.heartbeat_ms
            if flowing and lane is Lane.REPORTS:
                self._hearing.caught_up(item.ms, now_ms)
        elif isinstance(item, Gap):
            found = InputGapFound(lane=lane, expected_offset=item[0], resumed_offset=item[1])
            draft.happen([found])
            draft.inputs[lane] = Position(offset=item.resumed)
        else:
            if fault := self._decide(context, lane, item.value):
                draft.set_aside[fault] += 1
            draft.inputs[lane] = Position(offset=item.offset + 1, checksum=zlib.crc32(item.value))

    def _decide(self, context: RuleContext, lane: Lane, data: bytes) -> Reason | None:
        frame = open_envelope(data, lane, self.state.cell)
        if isinstance(frame, Reason):
            return frame
        if lane is not Lane.REPORTS:
            requests.receive(context, self._draft, self._rates, lane, frame, len(data))
            return None
        envelope = reports.open_reports(frame, len(data))
        if isinstance(envelope, Reason):
            return envelope
        for head in reports.heads_in(envelope)[-1:]:
            if head not in self._own_heads:
                self.witness(head)
        reports.receive(context, self._draft, frame, envelope, len(data))
        return None
