"""The message in which a supervisor sends one session's decision records to the audit.

It is signed by the replica's key and holds the session's grant, which names that key. So a replica
can write records only for a sandbox and an epoch that the cell gave it.
"""

import zlib
from collections.abc import Iterable

from coordinator.errors import InvalidInput
from coordinator.protocol.values import Bytes, Count, OpenModel, Token, digest_of

LEVEL = 2
MAX_RECORDS = 256
MAX_BYTES = 256 * 1024
"""Of a batch's records, before compression."""
MAX_PARTITIONS = 16


class RequestBatch(OpenModel):
    grant: Token
    run: Count
    """Rises each time that the replica starts a handler, which it can do twice in one epoch."""
    number: Count
    """Counts the run's batches from 0. The first is sent as the run begins, and may be empty."""
    last: bool
    records: Bytes
    """OCSF events as JSON lines, compressed with zlib."""

    def lines(self) -> list[bytes]:
        inflater = zlib.decompressobj()
        try:
            lines = inflater.decompress(self.records, MAX_BYTES + 1).splitlines()
        except zlib.error:
            raise InvalidInput("the records are not compressed with zlib") from None
        if not inflater.eof or len(lines) > MAX_RECORDS:
            raise InvalidInput(f"a batch has at most {MAX_RECORDS} records and {MAX_BYTES} bytes")
        return lines


def compressed(lines: Iterable[bytes]) -> bytes:
    return zlib.compress(b"".join(lines), 1)


def message_key(cell: str, *names: str) -> bytes:
    """Return the Kafka key for a workspace and a sandbox. With fewer names, return its start."""
    return "".join(f"{name}\0" for name in (cell, *names)).encode()


def partition_of(key: bytes, partitions: int) -> int:
    return int.from_bytes(digest_of(key)[:4]) % min(partitions, MAX_PARTITIONS)
