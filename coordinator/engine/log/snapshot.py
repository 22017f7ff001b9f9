"""Store a cell's tables as chunks and a signed manifest, so that a cold start replays little.

The chunks, joined, are one zlib stream of msgpack values: the small tables first, then pages of the
large ones. The manifest follows the chunks and names their hashes, so a snapshot that was cut short
is never found. Both directions work a page at a time, so that other tasks can run in between.
"""

import zlib
from collections import OrderedDict, deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from typing import Any, TypeVar

import msgpack
import msgspec

from coordinator.engine.log.chain import Tip
from coordinator.engine.rules.rows import (
    Attempts,
    Drain,
    Outcome,
    PendingDirective,
    Replica,
    Sandbox,
    Session,
    share_values,
)
from coordinator.engine.rules.state import CommandKey, State, Tables
from coordinator.errors import InvalidInput
from coordinator.protocol.codec import Codec, decode, fast_decoder, pack
from coordinator.protocol.fast_structs import FastStruct, Row, written
from coordinator.protocol.frames import Frame, Purpose, signed_bytes
from coordinator.protocol.keys import PublicKey, SigningKey
from coordinator.protocol.limits import require_complete
from coordinator.protocol.values import Digest, Incarnation, Model, SandboxKey, digest_of

T = TypeVar("T")

CHUNK_BYTES = 512 * 1024
PAGE_ROWS = 500
PAGE_POLICIES = 8
PAGE_BUCKETS = 16
MAX_PAGE_BYTES = 1024 * 1024 * 1024
INFLATE_STEP_BYTES = 4 * 1024 * 1024
_LEVEL_1_COLUMNS: dict[type, int] = {Sandbox: 13, Session: 9, Attempts: 5, Replica: 21, Drain: 2}
_NESTING = frozenset([tuple, Outcome, PendingDirective, *_LEVEL_1_COLUMNS])


class Manifest(Model):
    incarnation: Incarnation
    tip: Tip
    chunks: tuple[Digest, ...]


class Page(FastStruct):
    policies: tuple[tuple[bytes, bytes], ...] = written(())
    orders: tuple[tuple[str, PendingDirective], ...] = written(())
    sandboxes: tuple[Sandbox, ...] = written(())
    outcomes: tuple[tuple[CommandKey, Outcome], ...] = written(())
    deleted: tuple[tuple[SandboxKey, int], ...] = written(())
    digests: tuple[tuple[str, bytes], ...] = written(())
    """A workspace, and the next bucket of its set."""


# A cell's state has no bound on its values, and a chunk is read only if a trusted key names it.
TABLES: Codec[Tables] = Codec(Tables, limits=None)
_PAGES = fast_decoder(Page)
_UNREADABLE = (
    *(zlib.error, msgpack.UnpackException, msgspec.MsgspecError, ValueError, TypeError),
    *(LookupError, ArithmeticError, RuntimeError),  # from rows that do not fit together
)


def write(tables: Tables, tip: Tip, key: SigningKey) -> Iterator[bytes | None]:
    """Yield the records to append, and None after each page so that the caller can pause."""
    digests = []
    for chunk in chunks(tables):
        if chunk is not None:
            digests.append(digest_of(chunk))
        yield chunk
    manifest = Manifest(incarnation=tables.incarnation, tip=tip, chunks=tuple(digests))
    yield signed_bytes(key, Purpose.SNAPSHOT, tables.cell, manifest, tables.level)


def chunks(tables: Tables) -> Iterator[bytes | None]:
    compressor, held = zlib.compressobj(1), b""
    pages = _pages(tables)
    finished = False
    while not finished:
        page = next(pages, None)
        finished = page is None
        held += compressor.flush() if page is None else compressor.compress(msgpack.packb(page))
        while len(held) >= CHUNK_BYTES or (finished and held):
            chunk, held = held[:CHUNK_BYTES], held[CHUNK_BYTES:]
            yield chunk
        yield None


def _pages(tables: Tables) -> Iterator[bytes]:
    tombstones = replace(tables.tombstones, recent=OrderedDict(), digests={})
    small = replace(tables, policies={}, directives={}, sandboxes={}, outcomes={})
    stored = _at_level_1 if tables.level < 2 else lambda rows: rows
    plain = TABLES.to_plain(replace(small, tombstones=tombstones))
    if tables.level < 2:
        plain["replicas"] = {name: _at_level_1(row) for name, row in tables.replicas.items()}
    yield pack(plain)
    for policies in _groups(tables.policies.items(), PAGE_POLICIES):
        yield pack({"policies": policies})
    orders = ((replica, order) for replica, queue in tables.directives.items() for order in queue)
    for some_orders in _groups(orders, PAGE_ROWS):
        yield pack({"orders": stored(some_orders)})
    for sandboxes in _groups(tables.sandboxes.values(), PAGE_ROWS):
        yield pack({"sandboxes": stored(sandboxes)})
    for outcomes in _groups(tables.outcomes.items(), PAGE_ROWS):
        yield pack({"outcomes": stored(outcomes)})
    for deleted in _groups(tables.tombstones.recent.items(), PAGE_ROWS):
        yield pack({"deleted": deleted})
    sets = tables.tombstones.digests.items()
    for buckets in _groups(((name, one) for name, each in sets for one in each), PAGE_BUCKETS):
        yield pack({"digests": buckets})


def _at_level_1(row: tuple[Any, ...] | Row) -> Any:
    """Return a row, and the rows within it, without the columns that level 2 added."""
    columns = msgspec.structs.astuple(row) if isinstance(row, Row) else row
    kept = columns[: _LEVEL_1_COLUMNS.get(type(row))]
    return tuple([_at_level_1(each) if type(each) in _NESTING else each for each in kept])


def _groups(rows: Iterable[T], size: int) -> Iterator[tuple[T, ...]]:
    remaining = iter(rows)
    while group := tuple(islice(remaining, size)):
        yield group


def open_manifest(data: bytes, cell: str, signers: Collection[PublicKey]) -> Manifest | None:
    """Return the manifest, or None for a chunk or another key's manifest. It may raise `TooOld`."""
    try:
        frame = decode(Frame, data)
        frame.require(Purpose.SNAPSHOT, cell)
        if frame.signer not in signers:
            return None
        frame.require_readable()
        return frame.read(Manifest)
    except InvalidInput:
        return None


def read(digests: Iterable[bytes], found: Mapping[bytes, bytes]) -> State:
    """Build the state from its chunks. `found` is keyed by each chunk's own hash."""
    first = next(pages := read_pages(digests, found))
    state = load_tables(first)
    for page in pages:
        load_page(state, page)
    return state


@contextmanager
def _as_invalid_input() -> Iterator[None]:
    try:
        yield
    except _UNREADABLE as error:
        raise InvalidInput(f"the snapshot cannot be read ({error!r:.600})") from error


def read_pages(digests: Iterable[bytes], found: Mapping[bytes, bytes]) -> Iterator[bytes]:
    """Yield the page for `load_tables`, and then each page for `load_page`."""
    decompressor, inflated, used = zlib.decompressobj(), 0, 0
    pages = msgpack.Unpacker(max_buffer_size=MAX_PAGE_BYTES, max_array_len=0, max_map_len=0)
    with _as_invalid_input():
        for more in _inflate(decompressor, (found[digest] for digest in digests)):
            pages.feed(more)
            inflated += len(more)
            for page in pages:
                yield page
                used = pages.tell()
    if not used or not decompressor.eof or used != inflated:
        raise InvalidInput("the snapshot is cut short")


@_as_invalid_input()
def load_tables(data: bytes) -> State:
    tables = TABLES.decode(data)
    tables.directives = {row.id: deque() for row in tables.replicas.values() if not row.ended}
    return State.restore(tables)


def _inflate(decompressor: "zlib._Decompress", parts: Iterable[bytes]) -> Iterator[bytes]:
    """Inflate in steps, so that a bad page is refused before the rest of its chunk is unpacked."""
    for part in parts:
        while more := decompressor.decompress(part, INFLATE_STEP_BYTES):
            yield more
            part = decompressor.unconsumed_tail


@_as_invalid_input()
def load_page(state: State, data: bytes) -> None:
    require_complete(data)
    page = _PAGES.decode(data)
    state.policies.update(page.policies)
    for replica, order in page.orders:
        state.add_directive(replica, order.kind, order.sandbox)
    share_values(page.sandboxes)
    state.load_sandboxes(page.sandboxes)
    for command, outcome in page.outcomes:
        state.remember(command, outcome)
    for key, deleted_ms in page.deleted:
        state.tombstones.recent[state.sandboxes[key].key] = deleted_ms
    for workspace, bucket in page.digests:
        state.tombstones.digests.setdefault(workspace, []).append(bucket)
