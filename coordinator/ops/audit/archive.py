"""Store a range of one cell's log in a file.

    header  512 bytes: magic, a length, a `Header` in msgpack, zeros, and the SHA-256 of all that
    block   a length, zstd of msgpack [[offset, record], ...], and SHA-256(previous digest + zstd)

Lengths are 4 bytes, big-endian. The header names the file's size and its last digest, so a file cut
at any byte is refused. An append writes its blocks first and the header last, so one that is
interrupted leaves the archive as it was. The checksums find accidents. Forgery is found by the
records' own signatures and chain.
"""

import fcntl
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, Literal

import msgpack
import zstandard

from coordinator.errors import Damaged, InvalidInput
from coordinator.files import write_durably
from coordinator.protocol.codec import Codec, decode, encode
from coordinator.protocol.limits import Limits
from coordinator.protocol.values import (
    MAX_RECORD_BYTES,
    Bytes,
    Count,
    Digest,
    Model,
    Name,
    Partition,
    RawKey,
    digest_of,
)
from coordinator.transport.ports import Record

MAGIC = b"sandbox-coordinator archive\n"
HEADER_BYTES = 512
BLOCK_BYTES = 1024 * 1024
MAX_BLOCK_BYTES = 2 * MAX_RECORD_BYTES
_RECORD_OVERHEAD_BYTES = 16
_NOTHING = bytes(32)
_MOST_RECORDS = BLOCK_BYTES // _RECORD_OVERHEAD_BYTES
"""The most records in one block. `Appender` ends a block there even if every record is empty."""
_BLOCK: Codec[list[tuple[int, bytes]]] = Codec(
    list[tuple[Count, Bytes]],
    limits=Limits(containers=_MOST_RECORDS + 1, items=3 * _MOST_RECORDS, map_entries=0),
)


class Header(Model):
    v: Literal[1] = 1
    cell: Name
    partition: Partition
    root: RawKey
    first: Count
    end: Count
    """The offset after its last record."""
    last: Digest | None = None
    """The SHA-256 of its last record, which shows whether Kafka still holds the same log."""
    taken_ms: Count = 0
    """The archive holds every record that the log had at this Unix time."""
    size: Count = HEADER_BYTES
    digest: Digest = _NOTHING
    appending: bool = False
    """Whether an append was in progress, so that any bytes after `size` are to be ignored."""


class Archive:
    def __init__(self, path: Path) -> None:
        """Open an archive and check its header. `check` reads the rest."""
        self.path = path
        try:
            with path.open("rb") as file:
                self.header = self._read_header(file)
                size = os.fstat(file.fileno()).st_size
                settled = not self.header.appending and self.header == self._read_header(file)
        except OSError as error:
            raise InvalidInput(f"cannot read archive {path}: {error.strerror}") from None
        if size > self.header.size and settled:
            raise self._damaged(self.header.end, f"{size - self.header.size} bytes follow its end")

    @classmethod
    def create(cls, path: Path, header: Header) -> "Archive":
        write_durably(path, _packed(header))
        return cls(path)

    def check(self) -> None:
        """Raise `Damaged` unless every checksum matches. An intact archive is not decompressed."""
        try:
            for _ in self._blocks():
                pass
        except Damaged:
            for _ in self.pages():  # slower, but its error names the offset
                pass
            raise

    def pages(self) -> Iterator[list[Record]]:
        """Yield the records, one block at a time."""
        offset = self.header.first
        try:
            for block in self._blocks():
                if not 0 <= zstandard.frame_content_size(block) <= MAX_BLOCK_BYTES:
                    raise self._damaged(offset, "a block is over the size limit")
                page = []
                for at, data in _BLOCK.decode(zstandard.decompress(block)):
                    if not offset <= at < self.header.end:
                        raise self._damaged(offset, f"a record claims offset {at}")
                    page.append(Record(at, None, data))
                    offset = at + 1
                yield page
        except Damaged as error:
            raise self._damaged(offset, error.why) from None
        except (zstandard.ZstdError, InvalidInput):
            raise self._damaged(offset, "a block cannot be unpacked") from None
        if offset != self.header.end:
            raise self._damaged(offset, f"its header promises records up to {self.header.end}")

    @contextmanager
    def appending(self, taken_ms: int) -> Iterator["Appender"]:
        """Lock the file and yield an `Appender`. Its records count only if the block succeeds."""
        with self.path.open("r+b") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InvalidInput(f"another process is appending to {self.path}") from None
            if self._read_header(file) != self.header:
                raise InvalidInput(f"{self.path} has changed since it was opened; try again")
            _commit(file, self.header.model_copy(update={"appending": True}))
            file.truncate(self.header.size)
            file.seek(self.header.size)
            yield (appender := Appender(file, self.header))
            self.header = appender.finish(taken_ms)
            _commit(file, self.header)

    def _read_header(self, file: BinaryIO) -> Header:
        data = os.pread(file.fileno(), HEADER_BYTES, 0)
        if not data.startswith(MAGIC):
            raise InvalidInput(f"{self.path} is not an archive from `coordinator audit archive`")
        if len(data) < HEADER_BYTES or digest_of(data[:-32]) != data[-32:]:
            raise self._damaged(0, "its header fails its checksum")
        start = len(MAGIC) + 4
        try:
            return decode(Header, data[start : start + int.from_bytes(data[start - 4 : start])])
        except InvalidInput as error:
            raise InvalidInput(f"{self.path} is from a newer release ({error})") from None

    def _blocks(self) -> Iterator[bytes]:
        header, digest = self.header, _NOTHING
        with self.path.open("rb") as file:
            file.seek(HEADER_BYTES)
            while (left := header.size - file.tell()) > 0:
                length = int.from_bytes(file.read(4))
                block, stored = file.read(min(length, left, MAX_BLOCK_BYTES)), file.read(32)
                if (digest := digest_of(digest + block)) != stored:
                    short = os.fstat(file.fileno()).st_size < header.size
                    why = "it is cut short" if short else "a block fails its checksum"
                    raise self._damaged(0, why)
                yield block
        if digest != header.digest:
            raise self._damaged(0, "its blocks are not those that its header names")

    def _damaged(self, offset: int, why: str) -> Damaged:
        return Damaged(f"archive {self.path}", offset, why)


class Appender:
    def __init__(self, file: BinaryIO, header: Header) -> None:
        self._file, self._header, self._digest = file, header, header.digest
        self._held: list[Record] = []
        self._held_bytes = 0
        self._last: Record | None = None

    def add(self, records: Sequence[Record]) -> None:
        for record in records:
            self._held.append(record)
            self._held_bytes += len(record.value) + _RECORD_OVERHEAD_BYTES
            if self._held_bytes >= BLOCK_BYTES:
                self._flush()

    def finish(self, taken_ms: int) -> Header:
        self._flush()
        changes = {"size": self._file.tell(), "digest": self._digest, "appending": False}
        if self._last is not None:
            changes |= {"end": self._last.offset + 1, "last": digest_of(self._last.value)}
        return self._header.model_copy(update={**changes, "taken_ms": taken_ms})

    def _flush(self) -> None:
        if self._held:
            block = zstandard.compress(msgpack.packb([(r.offset, r.value) for r in self._held]))
            self._digest = digest_of(self._digest + block)
            self._file.write(len(block).to_bytes(4) + block + self._digest)
            self._last, self._held, self._held_bytes = self._held[-1], [], 0


def _packed(header: Header) -> bytes:
    fields = encode(header)
    data = (MAGIC + len(fields).to_bytes(4) + fields).ljust(HEADER_BYTES - 32, b"\0")
    return data + digest_of(data)


def _commit(file: BinaryIO, header: Header) -> None:
    """Sync the blocks, then write the header. It is one disk sector, so that write is atomic."""
    file.flush()
    os.fsync(file.fileno())
    os.pwrite(file.fileno(), _packed(header), 0)
    os.fsync(file.fileno())
