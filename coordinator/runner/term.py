"""Leading a cell from a claim until it is handed over or lost."""

import asyncio
from contextlib import aclosing, suppress

from coordinator.errors import Unavailable
from coordinator.leader.leader import Deposed, Leader
from coordinator.leader.turn import Publication, Turn
from coordinator.model.records import Position
from coordinator.model.words import Lane
from coordinator.runner import snapshots, tail
from coordinator.runner.lanes import LaneReader
from coordinator.runner.observer import Observer
from coordinator.runner.orders import Orders
from coordinator.runner.pictures import Pictures
from coordinator.runner.projector import Projector
from coordinator.runner.publisher import Publisher
from coordinator.runner.site import Site, log
from coordinator.tasks import background
from coordinator.transport.pace import Pace
from coordinator.transport.ports import Message, OutOfRange, Topic, Writer

FLUSH_S = 2.0
CLOCK_ERROR_REPORTED_MS = 30_000


class Term:
    def __init__(self, site: Site, leader: Leader, orders: Orders) -> None:
        self._site, self._leader, self._orders = site, leader, orders
        self._wake = orders.changed
        inputs = leader.state.inputs
        self._lanes = {
            lane: LaneReader(site, lane, inputs.get(lane, Position()), self._wake, leader.wall)
            for lane in Lane
        }
        self._replies = Publisher(site, Topic.REPLIES)
        self._notices = Publisher(site, Topic.OWNERSHIP)
        self._pictures = Pictures(leader, self._wake)
        self._projector = Projector(site, leader, self._pictures.take)
        self._sealed: asyncio.Queue[Turn] = asyncio.Queue()
        self._snapshot_due = asyncio.Event()
        self._observer = Observer(leader.state)
        self._appending_since_ms = self._appended_ms = site.clock.now_ms()
        self._pace = Pace(site.clock)
        self._resign = False

    @property
    def current_ms(self) -> int:
        return min(lane.alive_ms for lane in self._lanes.values())

    async def run(self) -> None:
        """Return after a clean handover. Raises `Deposed` or `Halted`."""
        self._orders.step_down = False
        async with background(
            *(lane.run() for lane in self._lanes.values()),
            *(lane.listen(self._replicas_reachable) for lane in self._lanes.values()),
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
        """Take readings, and resign if this worker can write to the log but not read its lanes.

        Its batches would otherwise keep a healthy standby from ever seeing silence.
        """
        site, silence_ms = self._site, self._site.timing.silence_ms
        try:
            while True:
                lags = {lane: reader.lag for lane, reader in self._lanes.items()}
                self._observer.measure(lags, self._leader.chain.end.seq - self._projector.seq)
                await site.clock.sleep(site.heartbeat_s)
                deaf_since_ms = max(self.current_ms, self._appending_since_ms)
                if self._appended_ms - deaf_since_ms > silence_ms and not self._resign:
                    log.warning("cell %s: resigning, as it cannot read its lanes", site.cell)
                    self._resign = self._orders.step_down = True
                    self._wake.set()
        finally:
            self._observer.close()

    async def _report_clock_errors(self) -> None:
        site, reported = self._site, False
        while True:
            await site.clock.sleep(site.heartbeat_s)
            error_ms = self._leader.wall.worker_error_ms
            wrong = abs(error_ms) > CLOCK_ERROR_REPORTED_MS
            if wrong and not reported:
                message = "cell %s: this worker's wall clock is %+d s from Kafka's; check both"
                log.warning(message, site.cell, round(error_ms / 1000))
            reported = wrong

    def _replicas_reachable(self) -> bool:
        return not (self._notices.failing and self._projector.failing)

    async def _decide(self) -> None:
        leader, clock, orders = self._leader, self._site.clock, self._orders
        queues = {lane: reader.queue for lane, reader in self._lanes.items()}
        while not (orders.stopping or orders.step_down):
            orders.summoned = False
            self._wake.clear()
            leader.step(queues, clock.now_ms(), clock.wall_ms())
            rest_s = 0 if leader.pressing else self._pace.left_s
            if not rest_s and leader.due(clock.now_ms()):
                self._seal()
            for reader in self._lanes.values():
                if not reader.queue:
                    reader.drained.set()
            if any(queue and leader.has_room(lane) for lane, queue in queues.items()):
                await asyncio.sleep(0)
            else:
                await clock.doze(self._wake, rest_s or leader.idle_ms(clock.now_ms()) / 1000)

    def _seal(self, resign: bool = False) -> None:
        self._pictures.sealed()
        self._sealed.put_nowait(self._leader.seal(self._site.clock.now_ms(), resign=resign))

    async def _hand_over(self) -> None:
        """Get what was decided into the log and out to its recipients."""
        await self._sealed.join()
        resign = self._resign or self._orders.stopping
        if resign or self._leader.ahead_of_the_log:
            self._seal(resign)
            await self._sealed.join()
        with suppress(TimeoutError):
            async with self._site.clock.timeout(FLUSH_S):
                for outlet in (self._replies, self._notices, self._projector):
                    await outlet.idle.wait()

    async def _append_all(self) -> None:
        site, progress = self._site, self._leader.state.version + self._leader.chain.end.seq
        async with site.bus.writer() as writer:
            while True:
                turn = await self._sealed.get()
                with self._pace:
                    offset = await self._append(writer, turn)
                now_ms = site.clock.now_ms()
                if now_ms - self._appended_ms > 2 * site.timing.heartbeat_ms:
                    self._appending_since_ms = now_ms
                self._appended_ms = now_ms
                self._observer.trace(turn.draft)
                publication = self._leader.accept(offset, self._observer.traces)
                self._observer.count(turn.draft, turn.time)
                self._publish(publication)
                self._sealed.task_done()
                self._wake.set()
                before, progress = progress, publication.changes.version + publication.tip.seq
                if snapshots.due(self._leader.state, site.snapshot_events, before, progress):
                    self._snapshot_due.set()

    async def _append(self, writer: Writer, turn: Turn) -> int:
        """The offset at which the reader's rule accepts the batch. Raises `Deposed` otherwise."""
        site, chain = self._site, self._leader.chain
        message = Message(Topic.LOG, site.partition, turn.record)
        # A failed append may still land, so it is repeated with the same bytes.
        [offset] = await site.persist(lambda: writer.send([message]))
        if site.clock.now_ms() - self._appended_ms > site.timing.lease_ms:
            # Long enough for a recovery, after which the offset could match by chance.
            await site.persist(lambda: tail.check_anchor(site, chain))
        if offset == chain.offset:
            return offset
        if offset < chain.offset:
            raise chain.halt(offset, "Kafka has lost records that it had acknowledged")
        return await site.persist(lambda: self._read_between(turn, offset))

    async def _read_between(self, turn: Turn, offset: int) -> int:
        chain = self._leader.chain
        tip = chain.end
        try:
            async with aclosing(tail.records(self._site, Topic.LOG, chain.offset, offset)) as found:
                async for record in found:
                    if record.value == turn.record:
                        return record.offset
                    tail.read(chain, record)
                    if chain.end != tip:
                        raise Deposed
        except OutOfRange:
            raise Deposed from None  # a fresh start will find what happened to the log
        return offset

    def _publish(self, publication: Publication) -> None:
        self._notices.publish((p.partition, p.replica.encode(), p.data) for p in publication.posts)
        self._replies.publish((to.partition, to.client, data) for to, data in publication.replies)
        self._projector.publish(publication)
        self._pictures.accepted(publication)

    async def _snapshot_all(self) -> None:
        while True:
            await self._snapshot_due.wait()
            publication = await self._pictures.take()
            try:
                if publication.picture is not None:
                    await snapshots.save(
                        self._site, self._site.key, publication.picture, publication.tip
                    )
            except Unavailable as error:
                log.warning("cell %s: a snapshot is incomplete: %s", self._site.cell, error)
            del publication
            self._snapshot_due.clear()
