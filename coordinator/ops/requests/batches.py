"""Check who signed a batch of decision records, and open it."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from coordinator.errors import InvalidInput
from coordinator.ops.requests.rows import Decided, decided
from coordinator.protocol.cell_keys import CellKeys
from coordinator.protocol.claims import Grant
from coordinator.protocol.codec import decode
from coordinator.protocol.frames import Frame, Purpose
from coordinator.protocol.keys import PublicKey
from coordinator.protocol.request_records import RequestBatch, message_key
from coordinator.transport.ports import Record

GRANTS_CACHED = 4096


class VerifiedBatch(NamedTuple):
    grant: Grant
    place: tuple[int, int]
    """Its run and its number."""
    last: bool
    offset: int
    at_ms: int
    records: list[Decided]


class BatchVerifier:
    def __init__(self, roots: Sequence[PublicKey], cell: str) -> None:
        self._cell, self.refused = cell, 0
        # A grant still shows who the owner was after its cell key has been replaced, so each is
        # checked by a `CellKeys` that has seen no later key.
        self._grant = lru_cache(GRANTS_CACHED)(lambda t: CellKeys(roots, cell).token(Grant, t))

    def open(self, record: Record) -> VerifiedBatch | None:
        """Return None, and count it, unless the sandbox's owner at that epoch signed it."""
        try:
            return self._open(record)
        except InvalidInput:
            self.refused += 1
            return None

    def _open(self, record: Record) -> VerifiedBatch:
        frame = decode(Frame, record.value)
        frame.require(Purpose.REQUESTS, self._cell)
        batch = frame.read(RequestBatch)
        grant: Grant = self._grant(batch.grant)
        own_key = message_key(self._cell, grant.workspace, grant.sandbox)
        if (frame.key, record.key) != (grant.replica_key, own_key):
            raise InvalidInput("the grant is for another replica or another sandbox")
        records = [decided(line, grant) for line in batch.lines()]
        return VerifiedBatch(
            grant, (batch.run, batch.number), batch.last, record.offset, record.at_ms, records
        )
