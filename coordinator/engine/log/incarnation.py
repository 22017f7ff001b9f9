"""The records by which a root key starts a new incarnation, after the log has lost some.

The first is a seal, which halts every reader and writer of the older incarnations. Once their
leases have run out, the state that could be salvaged follows in chunks, and then a genesis that
names those chunks. So a new incarnation needs no record from before it.
"""

from collections.abc import Iterator

from coordinator.engine.log import snapshot
from coordinator.engine.log.chain import Chain, ChainBroken, Tip
from coordinator.engine.rules.state import Tables
from coordinator.errors import InvalidInput
from coordinator.protocol.codec import decode
from coordinator.protocol.frames import Frame, Purpose, signed_bytes
from coordinator.protocol.keys import SigningKey
from coordinator.protocol.records import Genesis, Head, Recovery, Salvage
from coordinator.protocol.values import digest_of, first_count

LIFE_MS = 10 * 60 * 1000


def seal_record(root: SigningKey, cell: str, incarnation: int, now_ms: int) -> bytes:
    return signed_bytes(
        root, Purpose.RECOVERY, cell, Recovery(incarnation=incarnation, expires_ms=now_ms + LIFE_MS)
    )


def beginning(
    root: SigningKey, tables: Tables, partition: int, cause: str, survivor: Head | None, now_ms: int
) -> Iterator[bytes]:
    digests = []
    for chunk in filter(None, snapshot.chunks(tables)):
        digests.append(digest_of(chunk))
        part = Recovery(incarnation=tables.incarnation, expires_ms=now_ms + LIFE_MS, chunk=chunk)
        yield signed_bytes(root, Purpose.RECOVERY, tables.cell, part, tables.level)
    salvage = Salvage(cause=cause, sealed_ms=now_ms, survivor=survivor, chunks=tuple(digests))
    first = Genesis(incarnation=tables.incarnation, partition=partition, events=(), salvage=salvage)
    yield signed_bytes(root, Purpose.GENESIS, tables.cell, first, tables.level)


class IncarnationScanner:
    """Scans the records after a broken chain for the start of the next incarnation."""

    def __init__(self, blank: Chain, after: ChainBroken) -> None:
        self._cell, self._partition = blank.cell, blank.partition
        self._blank, self._after = blank, after
        self.sealed = after.incarnation
        """The highest incarnation that a root has named."""
        self._chunks: dict[bytes, bytes] = {}

    def read(self, offset: int, data: bytes) -> Chain | None:
        """Return the new incarnation's chain if this record completes its start, or else None."""
        try:
            frame = decode(Frame, data)
            if frame.key not in self._after.roots:
                return None
            if frame.purpose == Purpose.RECOVERY:
                frame.require(Purpose.RECOVERY, self._cell)
                frame.require_readable()
                self._keep(frame.read(Recovery))
                return None
            frame.require(Purpose.GENESIS, self._cell)
            return self._begin(offset, frame, frame.read(Genesis))
        except InvalidInput:
            return None

    def _keep(self, part: Recovery) -> None:
        if part.expires_ms < self._after.wall_ms:
            return
        if part.incarnation > self.sealed:
            self.sealed, self._chunks = part.incarnation, {}
        if part.incarnation == self.sealed > self._after.incarnation and part.chunk:
            self._chunks[digest_of(part.chunk)] = part.chunk

    def _begin(self, offset: int, frame: Frame, genesis: Genesis) -> Chain | None:
        salvage = genesis.salvage
        if salvage is None or (genesis.incarnation, genesis.partition) != (
            self.sealed,
            self._partition,
        ):
            return None
        if not all(digest in self._chunks for digest in salvage.chunks):
            return None
        state = snapshot.read(salvage.chunks, self._chunks)
        chain = self._blank
        chain.resume(state, Tip(0, b"", first_count(genesis.incarnation), frame.digest, offset))
        return chain
