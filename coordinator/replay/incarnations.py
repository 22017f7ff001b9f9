"""Find where to go on after a chain breaks: the incarnation that a recovery started."""

from collections.abc import Collection
from contextlib import aclosing, suppress

from coordinator.engine.log.chain import Chain, ChainBroken
from coordinator.engine.log.incarnation import IncarnationScanner
from coordinator.errors import Unavailable
from coordinator.protocol.keys import PublicKey
from coordinator.replay import snapshots
from coordinator.replay.log_reader import empty_chain, records
from coordinator.transport.connection import Connection
from coordinator.transport.ports import OutOfRange, Topic

LOOK_EVERY_S = 0.5


class IncarnationFinder:
    def __init__(
        self, connection: Connection, broken: ChainBroken, signers: Collection[PublicKey] = ()
    ) -> None:
        """Start at the break. After a trim, a snapshot signed by one of `signers` will do too."""
        self._connection, self._broken_at, self._signers = connection, broken.offset, signers
        self._scanner = IncarnationScanner(empty_chain(connection), broken)
        # A log that was cut or replaced may have its recovery at any offset.
        self._offset = broken.sealed_at or 0

    @property
    def highest_incarnation(self) -> int:
        return self._scanner.sealed

    async def look(self) -> Chain | None:
        """Read to the log's present end, and return the new chain if there is one."""
        connection = self._connection
        first, end = await connection.bus.bounds(Topic.LOG, connection.partition)
        if self._broken_at < first and self._signers:
            saved, self._signers = await snapshots.newest(connection, self._signers), ()
            if saved.tip is not None and first <= saved.offset <= end:
                return saved
        if not first <= self._offset <= end:
            self._offset = first
        try:
            async with aclosing(records(connection, Topic.LOG, self._offset, end)) as found:
                async for record in found:
                    self._offset = record.offset + 1
                    if chain := self._scanner.read(record.offset, record.value):
                        connection.log.info(
                            "now in incarnation %d",
                            chain.state.incarnation,
                        )
                        return chain
        except OutOfRange:
            raise Unavailable("kafka", "Kafka's log changed while it was being read") from None
        return None

    async def wait(self) -> Chain:
        while True:
            await self._connection.clock.sleep(LOOK_EVERY_S)
            with suppress(Unavailable):
                if chain := await self.look():
                    return chain
