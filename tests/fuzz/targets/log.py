"""The log reader and the snapshot loader."""

import zlib
from functools import cache

import msgpack

from coordinator.engine.log.chain import Chain, Skipped
from coordinator.engine.log.incarnation import IncarnationScanner, beginning, seal_record
from coordinator.engine.rules.state import State
from coordinator.engine.rules.status import cell_status, sandbox_status
from coordinator.errors import Halted, TooOld
from coordinator.protocol.frames import Purpose
from coordinator.protocol.values import digest_of
from coordinator.replay import snapshots
from coordinator.transport.ports import Topic
from tests.engine.log.test_snapshot import records_of
from tests.fuzz import corpus
from tests.fuzz.cell import prototype
from tests.fuzz.connection import connect
from tests.fuzz.harness import target
from tests.fuzz.mutate import pack
from tests.fuzz.signing import Input, body_of, sign_frame
from tests.story import KEYS


@cache
def _reader_states():
    """Return each record of the history by purpose, with a reader's state before it."""
    chain, stops = Chain("default", 0, KEYS.root.public), {}
    for offset, data in enumerate(corpus.recorded_history().cell.log):
        stop = offset, data, chain.state.copy(), chain.tip
        stops.setdefault(msgpack.unpackb(data)["purpose"], []).append(stop)
        chain.read(offset, data)
    return stops


def _chain_at(tables, tip):
    chain = Chain("default", 0, KEYS.root.public)
    if tip is not None:
        chain.resume(State.restore(State.copy(tables)), tip)
    return chain


def _show(state):
    cell_status(state)
    for row in state.sandboxes.values():
        sandbox_status(row)


@target(Purpose.GENESIS, Purpose.CLAIM, Purpose.BATCH, rounds=16)
def records(fuzz):
    for purpose in ("genesis", "claim", *["batch"] * 14):
        offset, sample, tables, tip = fuzz.random.choice(_reader_states()[purpose])
        chain = _chain_at(tables, tip)
        given = fuzz.frame(sample, KEYS.root if purpose == "genesis" else KEYS.cell)
        try:
            entry = chain.read(offset, given.data)
        except (Halted, TooOld) as error:
            entry = error
        if isinstance(entry, Halted | TooOld):
            assert not given.forged, "a forgery halted the reader"
            assert isinstance(entry, TooOld) or f"offset {offset}:" in str(entry)
        elif isinstance(entry, Skipped):
            assert entry.foreign or not given.forged
            assert (chain.state.copy(), chain.tip) == (tables, tip)
            assert not isinstance(chain.read(offset + 1, sample), Skipped)
        else:
            assert isinstance(chain.read(offset + 1, given.data), Skipped), "it applied twice"
            _show(chain.state)
        fuzz.record(given, not isinstance(entry, Halted | TooOld | Skipped))


@cache
def _recovery():
    tables = prototype().state.copy()
    tables.incarnation = 1
    return [
        seal_record(KEYS.root, "default", 1, 2**42),
        *beginning(KEYS.root, tables, 0, "lost", None, 2**42),
    ], tables


@target(Purpose.RECOVERY, rounds=4)
def recoveries(fuzz):
    samples, tables = _recovery()
    for _ in range(16):
        *_, before, tip = _reader_states()["batch"][-1]
        chain, at = _chain_at(before, tip), fuzz.random.randrange(len(samples))
        given = fuzz.frame(samples[at], KEYS.root)
        try:
            assert isinstance(chain.read(tip.offset + 1, given.data), Skipped)
        except (Halted, TooOld):
            assert not given.forged, "a forgery halted the reader"
        scanner = IncarnationScanner(_chain_at(None, None), chain.halt(0, "lost"))
        records = [*samples[:at], given.data, *samples[at + 1 :]]
        try:
            begun = [scanner.read(offset, data) for offset, data in enumerate(records)][-1]
        except TooOld:
            assert not given.forged, "a forgery halted the reader"
            begun = None
        assert begun is None or begun.state.copy() == tables
        fuzz.record(given, begun is not None and not (given.forged and at == 0))


@cache
def _snapshot():
    chunk, manifest = records_of(prototype())
    pages = msgpack.Unpacker()
    pages.feed(zlib.decompress(chunk))
    return chunk, manifest, [msgpack.unpackb(page) for page in pages]


async def _load(*records):
    """Return the tables that a cold start finds, or None if it must read the whole log."""
    connection, servers = connect(prototype().log)
    for data in records:
        servers.topics[Topic.SNAPSHOTS, 0].append(data)
    chain = await snapshots.load(connection, [KEYS.cell.public])
    if chain.tip is None:
        assert (chain.state.copy(), chain.offset) == (State("default").copy(), 0)
        return None
    assert chain.state.cell == "default"
    return chain.state.copy()


@target(Purpose.SNAPSHOT, rounds=6)
async def manifests(fuzz):
    chunk, manifest, _ = _snapshot()
    for _ in range(16):
        given = fuzz.frame(manifest, KEYS.cell)
        try:
            tables = await _load(chunk, given.data)
        except (Halted, TooOld):  # it names a batch that the log lacks
            tables = None
            assert not given.forged, "a forgery halted the reader"
        assert tables in (None, prototype().state.copy())
        fuzz.record(given, tables)


@target(rounds=10)
async def chunks(fuzz):
    """Mutate chunks that a signed manifest lists, as a faulty or a newer writer would."""
    chunk, manifest, pages = _snapshot()
    for _ in range(16):
        packed, at = list(map(pack, pages)), fuzz.random.randrange(len(pages))
        layer = fuzz.random.choices(("page", "stream", "zlib"), (6, 1, 1))[0]
        if layer == "page":
            packed[at] = fuzz.mutate.encoded(pages[at])
        stream = b"".join(map(pack, packed))
        data = zlib.compress(fuzz.mutate.mutate_bytes(stream) if layer == "stream" else stream, 1)
        data = fuzz.mutate.mutate_bytes(data) if layer == "zlib" else data
        if fuzz.random.random() < 0.1:
            given, last = Input(data, forged=data != chunk), manifest
        else:
            body = pack({**body_of(manifest), "chunks": [digest_of(data)]})
            given, last = Input(data), pack(sign_frame(KEYS.cell, Purpose.SNAPSHOT, body))
        tables = await _load(data, last)
        if layer == "zlib":
            assert tables in (None, prototype().state.copy()), "part of a snapshot passed for all"
        fuzz.record(given, tables)
