"""Follow a cell's log until this worker should lead, and then claim the cell."""

from coordinator.engine.leader.leader import Leader
from coordinator.engine.log.chain import Chain, open_head
from coordinator.engine.rules import timers
from coordinator.errors import Unavailable
from coordinator.protocol.codec import encode
from coordinator.protocol.frames import Purpose, sign
from coordinator.protocol.records import Batch, Claim, Head
from coordinator.replay import log_reader
from coordinator.transport.ports import Message, OutOfRange, Reader, Record, Topic
from coordinator.worker.context import WorkerContext
from coordinator.worker.control import RunnerControl


class Standby:
    def __init__(
        self,
        context: WorkerContext,
        chain: Chain,
        control: RunnerControl,
        witness: Head | None,
        unclaimed: bool,
    ) -> None:
        """Start following. `unclaimed` means that this worker stepped down, and none took over."""
        self._context, self._chain, self._control, self._witness = context, chain, control, witness
        self._last_batch_ms = self._last_record_ms = context.clock.now_ms()
        self.caught_up_ms = -(2**62)
        """When this worker was last known to have read the whole log."""
        self._wanted_since_ms: int | None = None
        self._claimed_wall_ms = 0
        """When the latest claim was appended, by the broker's clock."""
        self._resigned, self._unclaimed = False, unclaimed

    async def until_leading(self) -> Leader:
        while True:
            leader = await self._context.retry(self._follow)
            if leader is not None:
                return leader

    async def _follow(self) -> Leader | None:
        context, chain = self._context, self._chain
        self._should_claim()  # so that an outage which delays the claim counts as time disconnected
        try:
            end = await log_reader.end_of_log(context, chain)
            async with context.bus.reader(Topic.LOG, context.partition, chain.offset) as reader:
                await self._read_to(reader, end)
                self._control.warm.set()
                await self._check_signed_heads(reader)
                while True:
                    for record in await reader.read(context.heartbeat_s / 8):
                        self._read(record)
                    if context.clock.now_ms() - self.caught_up_ms > context.timing.heartbeat_ms:
                        await self._read_to_end(reader)
                    if self._should_claim() and (leader := await self._claim(reader)):
                        return leader
        except OutOfRange:
            return None  # `end_of_log` will give the cause
        finally:
            self._control.warm.set()

    def _read(self, record: Record) -> None:
        entry = log_reader.read(self._chain, record)
        if isinstance(entry, Claim | Batch):
            self._last_record_ms, self._wanted_since_ms = self._context.clock.now_ms(), None
            self._unclaimed = False
            self._resigned = isinstance(entry, Batch) and bool(entry.resigned)
        if isinstance(entry, Claim):
            self._claimed_wall_ms = record.at_ms
        if isinstance(entry, Batch):
            self._last_batch_ms = self._last_record_ms

    async def _read_to(self, reader: Reader, end: int) -> None:
        while reader.position < end:
            for record in await log_reader.read_some(reader):
                self._read(record)

    async def _read_to_end(self, reader: Reader) -> None:
        await self._read_to(reader, await log_reader.end_of_log(self._context, self._chain))
        if self._chain.tip is not None:
            self.caught_up_ms = self._context.clock.now_ms()

    async def _check_signed_heads(self, reader: Reader) -> None:
        """Halt if Redis or a replica has seen a batch that the log, read to its end, lacks."""
        context, chain = self._context, self._chain
        try:
            stored = (await context.projection.checkpoint()).head
        except Unavailable:
            stored = None  # heartbeats carry heads too, so the cell need not wait for Redis
        # The log's end is read after the heads, so a true head is never beyond it.
        await self._read_to_end(reader)
        in_redis = open_head(stored, context.cell, chain.writers | {context.key.public.raw})
        for head in (in_redis, self._witness):
            if head is not None and chain.lacks(head):
                lacks = f"a signed head names batch {head.seq}, which the log lacks"
                raise chain.halt(chain.offset, f"{lacks}, so {log_reader.LOST}")
        if chain.tip is None:
            raise Unavailable(
                "kafka", "the log has no first record signed by root_key; see `coordinator init`"
            )

    def _should_claim(self) -> bool:
        """Say whether to claim. The group's assignment is a hint; a silent log is the evidence."""
        control, timing, now_ms = self._control, self._context.timing, self._context.clock.now_ms()
        silent = now_ms - self._last_record_ms > timing.silence_ms
        timers_run = timers.any_running(self._chain.state, timing)
        expected = timers_run or control.assigned or self._unclaimed
        wanted = control.claim_requested or self._resigned or (silent and expected)
        if wanted and self._wanted_since_ms is None:
            self._wanted_since_ms = now_ms
        return wanted

    async def _claim(self, reader: Reader) -> Leader | None:
        context, chain = self._context, self._chain
        disconnected_since_ms, seen = self._wanted_since_ms or 0, self._last_record_ms
        await self._check_signed_heads(reader)
        if self._last_record_ms != seen and not self._should_claim():
            return None  # the log was not silent: this worker was behind
        if context.key.public.raw not in chain.writers:
            raise chain.halt(
                chain.offset, f"{context.key.public.id} is not a current key of the cell"
            )
        await log_reader.require_tip_in_log(context, chain)
        claim = Claim(
            incarnation=chain.state.incarnation,
            term=chain.end.term + 1,
            nonce=context.entropy(16),
            worker=context.worker,
        )
        frame = sign(context.key, Purpose.CLAIM, context.cell, claim, chain.state.level)
        async with context.bus.writer() as writer:
            message = Message(Topic.LOG, context.partition, encode(frame))
            [offset] = await context.retry(lambda: writer.send([message]))
        await self._read_to(reader, offset + 1)
        self._control.claim_requested = False
        if chain.end.claim != frame.digest:
            context.log.info("another worker won term %d", claim.term)
            return None
        return Leader(
            chain,
            context.key,
            context.timing,
            now_ms=context.clock.now_ms(),
            broker_wall_ms=self._claimed_wall_ms,
            last_batch_ms=self._last_batch_ms,
            disconnected_since_ms=disconnected_since_ms,
        )
