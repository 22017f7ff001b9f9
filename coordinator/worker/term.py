"""Lead a cell from a successful claim until the term is handed over or lost."""

import asyncio
from contextlib import aclosing, suppress

from coordinator.engine.leader.batch import InFlightBatch
from coordinator.engine.leader.leader import Deposed, Leader
from coordinator.engine.leader.signer import Publication
from coordinator.errors import Unavailable
from coordinator.protocol.enums import Lane
from coordinator.protocol.records import Position
from coordinator.replay import log_reader, snapshots
from coordinator.tasks import background
from coordinator.transport.linger import AdaptiveLinger
from coordinator.transport.ports import LEADER, Channel, Message, OutOfRange, Topic, Writer
from coordinator.transport.push_link import PushLink
from coordinator.worker.context import WorkerContext
from coordinator.worker.control import RunnerControl
from coordinator.worker.lanes import LaneReader
from coordinator.worker.memory import release_free_memory
from coordinator.worker.metrics import LeaderMetrics
from coordinator.worker.notice_router import NoticeRouter
from coordinator.worker.projector import Projector
from coordinator.worker.publisher import Publisher
from coordinator.worker.state_copy import StateCopier

FLUSH_S = 2.0
TURNS_PER_STEP = 6
"""Kafka's answer takes several turns of the event loop to arrive. If each waited behind a step,
batches would be accepted late and together, and the leader would then be idle."""
BURST_BYTES = 8192
LINGER_PER_APPEND = 0.5
CLOCK_ERROR_REPORTED_MS = 30_000
MAX_REFUSED_PUSH_KIB = 256
"""In one heartbeat, with at least 1 for each push. Refusing more would delay the lanes."""


class Term:
    def __init__(self, context: WorkerContext, leader: Leader, control: RunnerControl) -> None:
        self._context, self._leader, self._control = context, leader, control
        self._wake = control.changed
        inputs = leader.state.inputs
        self._lanes = {
            lane: LaneReader(context, lane, inputs.get(lane, Position()), self._wake, leader.wall)
            for lane in Lane
        }
        self._replies = Publisher(context, Topic.REPLIES)
        self._link = PushLink(context)
        self._notices = NoticeRouter(context, self._link, leader.pushes)
        self._copier = StateCopier(leader, self._wake)
        self._projector = Projector(context, leader, self._copier.take)
        self._closed: asyncio.Queue[InFlightBatch] = asyncio.Queue()
        self._snapshot_due = asyncio.Event()
        self._metrics = LeaderMetrics(leader.state)
        self._appending_since_ms = self._appended_ms = context.clock.now_ms()
        self._linger = AdaptiveLinger(context.clock, LINGER_PER_APPEND)
        self._resign = self._has_resigned_to_stop = self._lingering = False
        self._refused_push_kib = 0

    @property
    def caught_up_ms(self) -> int:
        """When all three lanes were last known to be readable."""
        return min(lane.readable_ms for lane in self._lanes.values())

    async def run(self) -> None:
        """Lead, and return after a clean handover. Raise `Deposed` or `Halted` otherwise."""
        self._control.step_down = False
        try:
            await self._lead()
        except Deposed:
            # The successor may claim the cell while the last messages are still being sent.
            if not self._has_resigned_to_stop:
                raise

    async def _lead(self) -> None:
        async with background(
            *(lane.run() for lane in self._lanes.values()),
            *(lane.poll_end(self._replicas_reachable) for lane in self._lanes.values()),
            self._link.run(lambda: LEADER, self._on_push),
            self._watch(),
            self._report_clock_errors(),
            self._append_all(),
            self._replies.run(),
            self._notices.run(),
            self._projector.run(),
            self._snapshot_all(),
        ):
            await self._decide()
            await self._hand_over()

    async def _watch(self) -> None:
        """Update the gauges, and resign if this worker can write the log but not read its lanes.

        Otherwise it would go on writing, and a standby takes over only when the log is silent.
        """
        context, silence_ms = self._context, self._context.timing.silence_ms
        try:
            while True:
                lags = {lane: reader.lag for lane, reader in self._lanes.items()}
                self._metrics.measure(lags, self._leader.chain.end.seq - self._projector.seq)
                state = self._leader.state
                self._notices.prepare(state.replicas[each].pool for each in state.directives)
                await context.clock.sleep(context.heartbeat_s)
                self._refused_push_kib = 0
                disconnected_since_ms = max(self.caught_up_ms, self._appending_since_ms)
                if self._appended_ms - disconnected_since_ms > silence_ms and not self._resign:
                    context.log.warning(
                        "this worker resigns, as it cannot read the lanes",
                        extra={"event": "leader_resigning"},
                    )
                    self._resign = self._control.step_down = True
                    self._wake.set()
        finally:
            self._metrics.close()

    async def _report_clock_errors(self) -> None:
        context, reported = self._context, False
        while True:
            await context.clock.sleep(context.heartbeat_s)
            error_ms = self._leader.wall.worker_error_ms
            wrong = abs(error_ms) > CLOCK_ERROR_REPORTED_MS
            if wrong and not reported:
                message = "this worker's wall clock is %+d s from Kafka's; check both"
                context.log.warning(message, round(error_ms / 1000))
            reported = wrong

    def _on_push(self, data: bytes) -> None:
        outcome = self._leader.pushes.receive(data)
        self._metrics.pushes[outcome] += 1
        if outcome != "queued":
            self._refused_push_kib += len(data) // 1024 + 1
            if self._refused_push_kib > MAX_REFUSED_PUSH_KIB:
                self._link.drop()
            return
        # Deciding in bursts costs less, and lets an append end sooner. Its end wakes the loop.
        waiting = self._leader.has_batch_in_flight or self._lingering
        if not waiting or self._leader.pushes.queued_bytes >= BURST_BYTES:
            self._wake.set()

    def _replicas_reachable(self) -> bool:
        return not (self._notices.publisher.failing and self._projector.failing)

    async def _decide(self) -> None:
        leader, clock, control = self._leader, self._context.clock, self._control
        queues = {lane: reader.queue for lane, reader in self._lanes.items()}
        while not (control.stopping or control.step_down):
            control.claim_requested = False
            self._wake.clear()
            leader.step(queues, clock.now_ms(), clock.wall_ms())
            linger_s = 0 if leader.must_not_linger else self._linger.left_s
            self._lingering = linger_s > 0
            if not linger_s and leader.due(clock.now_ms()):
                self._close_batch()
            for reader in self._lanes.values():
                if not reader.queue:
                    reader.drained.set()
            if leader.can_take_more(queues):
                for _ in range(TURNS_PER_STEP):
                    await asyncio.sleep(0)
            else:
                await clock.sleep_until_set(
                    self._wake, linger_s or leader.idle_ms(clock.now_ms()) / 1000
                )

    def _close_batch(self, resign: bool = False) -> None:
        self._copier.closed()
        self._closed.put_nowait(
            self._leader.close_batch(self._context.clock.now_ms(), resign=resign)
        )

    async def _hand_over(self) -> None:
        """Append what has been decided, and wait briefly for its messages to be sent."""
        await self._closed.join()
        resign = self._resign or self._control.stopping
        if resign or self._leader.ahead_of_the_log:
            self._close_batch(resign)
            await self._closed.join()
        self._has_resigned_to_stop = resign and self._control.stopping
        with suppress(TimeoutError):
            async with self._context.clock.timeout(FLUSH_S):
                for sender in (self._replies, self._notices.publisher, self._projector):
                    await sender.idle.wait()

    async def _append_all(self) -> None:
        context, progress = self._context, self._leader.state.version + self._leader.chain.end.seq
        async with context.bus.writer() as writer:
            while True:
                batch = await self._closed.get()
                with self._linger:
                    offset = await self._append(writer, batch)
                now_ms = context.clock.now_ms()
                if now_ms - self._appended_ms > 2 * context.timing.heartbeat_ms:
                    self._appending_since_ms = now_ms
                self._appended_ms = now_ms
                self._metrics.trace(batch.contents)
                publication = self._leader.accept(offset, self._metrics.traces, self._link.is_up)
                self._publish(publication)
                self._metrics.count(batch.contents, batch.time)
                self._closed.task_done()
                self._wake.set()
                # Changed rows and batches both add to the cost of a replay.
                before, progress = progress, publication.changes.version + publication.tip.seq
                if snapshots.due(self._leader.state, context.snapshot_events, before, progress):
                    self._snapshot_due.set()

    async def _append(self, writer: Writer, batch: InFlightBatch) -> int:
        """Append the batch, and return the offset of its first copy, or raise `Deposed`."""
        context, chain = self._context, self._leader.chain
        message = Message(Topic.LOG, context.partition, batch.record)
        # A failed append may still land, so it is repeated with the same bytes.
        [offset] = await context.retry(lambda: writer.send([message]))
        if context.clock.now_ms() - self._appended_ms > context.timing.lease_ms:
            # After so long a recovery may have replaced the log, so the offset proves nothing.
            await context.retry(lambda: log_reader.require_tip_in_log(context, chain))
        if offset == chain.offset:
            return offset
        if offset < chain.offset:
            raise chain.halt(offset, "Kafka has lost records that it had acknowledged")
        return await context.retry(lambda: self._read_between(batch, offset))

    async def _read_between(self, batch: InFlightBatch, offset: int) -> int:
        chain = self._leader.chain
        tip = chain.end
        try:
            async with aclosing(
                log_reader.records(self._context, Topic.LOG, chain.offset, offset)
            ) as found:
                async for record in found:
                    if record.value == batch.record:
                        return record.offset
                    log_reader.read(chain, record)
                    if chain.end != tip:
                        raise Deposed
        except OutOfRange:
            raise Deposed from None  # reading the log again as a standby will find the cause
        return offset

    def _publish(self, publication: Publication) -> None:
        self._notices.publish(publication.notices)
        for to, data in publication.replies:
            if to.pushed:
                self._link.send(Channel(client=to.client), data)
            else:
                self._replies.publish(Message(Topic.REPLIES, to.partition, data, to.client))
        self._projector.publish(publication)
        self._copier.accepted(publication)

    async def _snapshot_all(self) -> None:
        while True:
            await self._snapshot_due.wait()
            publication = await self._copier.take()
            try:
                if publication.state_copy is not None:
                    await snapshots.save(
                        self._context, self._context.key, publication.state_copy, publication.tip
                    )
            except Unavailable as error:
                self._context.log.warning("a snapshot is incomplete: %s", error)
            del publication
            release_free_memory()
            self._snapshot_due.clear()
