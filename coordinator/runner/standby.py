"""Following a cell's log until it is time to lead, and claiming it."""

from coordinator.core import timers
from coordinator.crypto.frames import Purpose, sign
from coordinator.errors import Unavailable
from coordinator.leader.leader import Leader
from coordinator.log.chain import Chain, open_head
from coordinator.model.codec import encode
from coordinator.model.records import Batch, Claim, Head
from coordinator.runner import tail
from coordinator.runner.orders import Orders
from coordinator.runner.site import Site, log
from coordinator.transport.ports import Message, OutOfRange, Reader, Record, Topic


class Standby:
    def __init__(
        self, site: Site, chain: Chain, orders: Orders, witness: Head | None, unclaimed: bool
    ) -> None:
        """`unclaimed` says that this worker has just let go, and no other has taken over yet."""
        self._site, self._chain, self._orders, self._witness = site, chain, orders, witness
        self._last_batch_ms = self._last_word_ms = site.clock.now_ms()
        self.current_ms = -(2**62)
        """When it was last known to have read the whole log."""
        self._wanted_since_ms: int | None = None
        self._claimed_wall_ms = 0
        """When the latest claim was appended, by the broker's clock."""
        self._vacant, self._unclaimed = False, unclaimed

    async def until_leading(self) -> Leader:
        while True:
            leader = await self._site.persist(self._follow)
            if leader is not None:
                return leader

    async def _follow(self) -> Leader | None:
        site, chain = self._site, self._chain
        self._should_claim()  # an outage that keeps a claim waiting counts as time spent deaf
        try:
            end = await tail.end_of_log(site, chain)
            async with site.bus.reader(Topic.LOG, site.partition, chain.offset) as reader:
                await self._read_to(reader, end)
                self._orders.warm.set()
                await self._check_witnesses(reader)
                while True:
                    for record in await reader.read(site.heartbeat_s / 8):
                        self._read(record)
                    if site.clock.now_ms() - self.current_ms > site.timing.heartbeat_ms:
                        await self._read_to_end(reader)
                    if self._should_claim() and (leader := await self._claim(reader)):
                        return leader
        except OutOfRange:
            return None  # `end_of_log` will say what happened
        finally:
            self._orders.warm.set()

    def _read(self, record: Record) -> None:
        entry = tail.read(self._chain, record)
        if isinstance(entry, Claim | Batch):
            self._last_word_ms, self._wanted_since_ms = self._site.clock.now_ms(), None
            self._unclaimed = False
            self._vacant = isinstance(entry, Batch) and bool(entry.resigned)
        if isinstance(entry, Claim):
            self._claimed_wall_ms = record.at_ms
        if isinstance(entry, Batch):
            self._last_batch_ms = self._last_word_ms

    async def _read_to(self, reader: Reader, end: int) -> None:
        while (start := reader.position) < end:
            for record in await reader.read(tail.STALL_S):
                self._read(record)
            if reader.position == start:
                raise Unavailable("kafka", f"Kafka did not deliver log offset {start}")

    async def _read_to_end(self, reader: Reader) -> None:
        await self._read_to(reader, await tail.end_of_log(self._site, self._chain))
        if self._chain.tip is not None:
            self.current_ms = self._site.clock.now_ms()

    async def _check_witnesses(self, reader: Reader) -> None:
        """Halt if Redis or a replica has seen a batch that the log, read to its end, lacks."""
        site, chain = self._site, self._chain
        try:
            stored = (await site.lookups.mark()).head
        except Unavailable:
            stored = None  # heartbeats carry heads too, so the cell need not wait for Redis
        # The end is asked for after the heads were seen, so an honest head is never beyond it.
        await self._read_to_end(reader)
        in_redis = open_head(stored, site.cell, chain.writers | {site.key.public.raw})
        for head in (in_redis, self._witness):
            if head is not None and chain.lacks(head):
                lacks = f"a signed head names batch {head.seq}, which the log lacks"
                raise chain.halt(chain.offset, f"{lacks}, so {tail.LOST}")
        if chain.tip is None:
            raise Unavailable(
                "kafka", "the log has no first record signed by root_key; see `coordinator init`"
            )

    def _should_claim(self) -> bool:
        """The group's assignment is a hint. Silence is what shows that a leader is gone."""
        orders, timing, now_ms = self._orders, self._site.timing, self._site.clock.now_ms()
        silent = now_ms - self._last_word_ms > timing.silence_ms
        timers_run = timers.any_running(self._chain.state, timing)
        expected = timers_run or orders.assigned or self._unclaimed
        wanted = orders.summoned or self._vacant or (silent and expected)
        if wanted and self._wanted_since_ms is None:
            self._wanted_since_ms = now_ms
        return wanted

    async def _claim(self, reader: Reader) -> Leader | None:
        site, chain = self._site, self._chain
        deaf_since_ms, seen = self._wanted_since_ms or 0, self._last_word_ms
        await self._check_witnesses(reader)
        if self._last_word_ms != seen and not self._should_claim():
            return None  # the log was not silent: this worker was behind
        if site.key.public.raw not in chain.writers:
            raise chain.halt(chain.offset, f"{site.key.public.id} is not a current key of the cell")
        await tail.check_anchor(site, chain)
        claim = Claim(
            incarnation=chain.state.incarnation,
            term=chain.end.term + 1,
            nonce=site.entropy(16),
            worker=site.worker,
        )
        frame = sign(site.key, Purpose.CLAIM, site.cell, claim)
        async with site.bus.writer() as writer:
            message = Message(Topic.LOG, site.partition, encode(frame))
            [offset] = await site.persist(lambda: writer.send([message]))
        await self._read_to(reader, offset + 1)
        self._orders.summoned = False
        if chain.end.claim != frame.digest:
            log.info("cell %s: another worker won term %d", site.cell, claim.term)
            return None
        return Leader(
            chain,
            site.key,
            site.timing,
            now_ms=site.clock.now_ms(),
            broker_wall_ms=self._claimed_wall_ms,
            last_batch_ms=self._last_batch_ms,
            deaf_since_ms=deaf_since_ms,
        )
