"""Finding where to go on after a break in the log: the incarnation that a recovery began."""

from collections.abc import Collection
from contextlib import aclosing, suppress

from coordinator.crypto.keys import PublicKey
from coordinator.errors import Unavailable
from coordinator.log.chain import Break, Chain
from coordinator.log.sequel import Sequel
from coordinator.runner import snapshots
from coordinator.runner.site import log
from coordinator.runner.tail import blank_chain, records
from coordinator.transport.connection import Connection
from coordinator.transport.ports import OutOfRange, Topic

LOOK_EVERY_S = 0.5


class Search:
    def __init__(self, via: Connection, broken: Break, signers: Collection[PublicKey] = ()) -> None:
        """With `signers`, a reader that a trim has left behind may go on from their snapshot."""
        self._via, self._broken_at, self._signers = via, broken.offset, signers
        self._sequel = Sequel(blank_chain(via), broken)
        # A log that was cut or replaced may have its recovery at any offset.
        self._offset = broken.sealed_at or 0

    @property
    def highest_incarnation(self) -> int:
        return self._sequel.sealed

    async def look(self) -> Chain | None:
        """Read on to the log's present end."""
        via = self._via
        first, end = await via.bus.bounds(Topic.LOG, via.partition)
        if self._broken_at < first and self._signers:
            saved, self._signers = await snapshots.newest(via, self._signers), ()
            if saved.tip is not None and first <= saved.offset <= end:
                return saved
        if not first <= self._offset <= end:
            self._offset = first
        try:
            async with aclosing(records(via, Topic.LOG, self._offset, end)) as found:
                async for record in found:
                    self._offset = record.offset + 1
                    if chain := self._sequel.read(record.offset, record.value):
                        log.info(
                            "cell %s: now in incarnation %d", via.cell, chain.state.incarnation
                        )
                        return chain
        except OutOfRange:
            raise Unavailable("kafka", "Kafka's log changed while it was being read") from None
        return None

    async def wait(self) -> Chain:
        while True:
            await self._via.clock.sleep(LOOK_EVERY_S)
            with suppress(Unavailable):
                if chain := await self.look():
                    return chain
