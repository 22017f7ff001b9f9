"""Input that is small to send, but costly to decode, is refused before it is decoded."""

import gzip
import struct
import tracemalloc
import zlib
from contextlib import contextmanager

import msgpack
import pytest
import zstandard
from aiokafka.record.default_records import DefaultRecordBatchBuilder
from aiokafka.record.memory_records import MemoryRecords
from aiokafka.record.util import calc_crc32c
from msgspec.structs import replace
from pydantic import ValidationError

from coordinator import InvalidInput
from coordinator.api.bodies import AdmitBody
from coordinator.config import read_config, read_toml
from coordinator.dev.local.stack import MAX_FILE_BYTES, Stack
from coordinator.engine.log import snapshot
from coordinator.engine.rules import declare
from coordinator.errors import Damaged
from coordinator.ops.audit import archive as archive_format
from coordinator.ops.audit.archive import HEADER_BYTES, Archive
from coordinator.protocol import commands as c
from coordinator.protocol import events as e
from coordinator.protocol.codec import Codec, decode, encode
from coordinator.protocol.declaration import MAX_DECLARATION_BYTES, AuthorityTerms, Declaration
from coordinator.protocol.directives import Notice
from coordinator.protocol.frames import Frame
from coordinator.protocol.limits import Limits, require_within
from coordinator.protocol.records import Batch, Decision, Head, decode_batch_fast
from coordinator.protocol.replies import Change, Replies, SandboxStatus
from coordinator.protocol.values import digest_of
from coordinator.transport.kafka.compression import uncompressed
from tests.contract.test_golden import V1
from tests.ops.audit.conftest import write_archive
from tests.story import KEYS, Cell

MB = 10**6
NIL, EMPTY_MAP, EMPTY_LIST = b"\xc0", b"\x80", b"\x90"


@contextmanager
def allocating_under(limit):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < limit
    finally:
        tracemalloc.stop()


def array_of(item, count):
    return b"\xdd" + count.to_bytes(4) + item * count


def field(name, packed):
    return b"\x81" + msgpack.packb(name) + packed


def archive_with_block(path, packed):
    """Write an archive whose checksums are all valid."""
    header, block = Archive(write_archive(path, [b""])).header, zstandard.compress(packed)
    digest = digest_of(bytes(32) + block)
    body = len(block).to_bytes(4) + block + digest
    header = header.model_copy(update={"size": HEADER_BYTES + len(body), "digest": digest})
    path.write_bytes(archive_format._packed(header) + body)
    return Archive(path)


@pytest.mark.parametrize("item", [NIL, EMPTY_MAP, EMPTY_LIST, b"\x92\x00\xc4\x00"])
def test_a_tiny_archive_of_three_million_values(tmp_path, item):
    archive = archive_with_block(tmp_path / "bomb", array_of(item, 3 * MB))
    archive.check()
    assert archive.header.size < 2000
    with allocating_under(50 * MB), pytest.raises(Damaged, match="cannot be unpacked"):
        list(archive.pages())


def test_the_block_with_the_most_records_still_opens(tmp_path):
    pages = Archive(write_archive(tmp_path / "empty-records", [b""] * 70_000)).pages()
    assert [len(page) for page in pages] == [65_536, 70_000 - 65_536]


@pytest.mark.parametrize(
    ("model", "name"),
    [
        (Batch, "decisions"),
        (Replies, "replies"),
        (Notice, "directives"),
        (SandboxStatus, "ignored"),
        (Head, "hash"),
        (Declaration, "api_keys"),
    ],
)
def test_a_record_or_a_redis_row_of_four_million_maps(model, name):
    data = field(name, array_of(EMPTY_MAP, 4 * MB))
    with allocating_under(20 * MB), pytest.raises(InvalidInput, match="within the limits"):
        decode(model, data)


def test_the_auditors_fast_reader_has_the_same_limits():
    frame = decode(Frame, Cell().join("a").cell.log[-1])
    frame = frame.model_copy(update={"body": field("decisions", array_of(EMPTY_MAP, 4 * MB))})
    with allocating_under(20 * MB), pytest.raises(InvalidInput, match="within the limits"):
        decode_batch_fast(frame)


def test_lists_that_promise_more_items_than_follow_are_not_allocated():
    data = (b"\xdd" + (100_000).to_bytes(4)) * 1000 + NIL * 100_000
    with allocating_under(MB), pytest.raises(InvalidInput, match="within the limits"):
        decode(Batch, data)


def test_the_limits_count_every_level_and_no_byte_inside_a_string():
    limits = Limits(containers=4, items=6, map_entries=2)
    require_within(msgpack.packb([{"a": [1, 2]}, [EMPTY_MAP * 100]]), limits)
    for value in ([[], [], [], []], [{"a": [1, 2]}, [3, 4]]):
        with pytest.raises(ValueError, match="too many"):
            require_within(msgpack.packb(value), limits)


@pytest.mark.parametrize(
    ("shape", "value"),
    [
        (list[Decision], [{"events": [None] * 1000}] * 10),
        (snapshot.Page, {"sandboxes": [None] * 1000}),
        (dict[str, int], {str(number): None for number in range(200)}),
    ],
)
def test_validation_stops_at_the_first_bad_item_at_any_depth(shape, value):
    Decision()  # so that pydantic has a validator of its own that it could reuse
    with pytest.raises(InvalidInput) as caught:
        Codec(shape).decode(msgpack.packb(value))
    assert caught.value.__context__.error_count() == 1


def test_the_densest_batch_that_a_leader_can_write_is_within_the_limits():
    last = decode(Frame, Cell().join("a").cell.log[-1]).read(Batch)
    event = e.AuthorityDeclared(authority="a", terms=AuthorityTerms())
    change = Change(action="add", kind="authority", name="a")
    count = declare.MAX_PLAN_BYTES // (len(encode(event)) + len(encode(change)))
    ended = e.ReplicaEnded(replica="0" * 32, standing="expired", deadline_ms=0)
    decisions = (
        Decision(events=(event,) * count, changes=(change,) * count),
        Decision(events=(ended,) * 20_000),
    )
    batch = replace(last, decisions=decisions)
    assert decode(Batch, encode(batch)) == batch


def test_the_declaration_with_the_most_workspaces_is_within_the_limits():
    terms = {"authority": "a", "namespace_uid": "n", "pool": "p", "quota": {}}
    names = (f"{number:x}" for number in range(MAX_DECLARATION_BYTES // 49))
    data = msgpack.packb({"version": 1, "workspaces": dict.fromkeys(names, terms)})
    assert len(data) > 0.97 * MAX_DECLARATION_BYTES
    require_within(data, Declaration.LIMITS)


def test_planning_stops_once_the_changes_outgrow_a_batch(monkeypatch):
    cell, planned, note = Cell(), [], declare._Planner._note
    monkeypatch.setattr(declare, "MAX_PLAN_BYTES", 10_000)
    monkeypatch.setattr(declare._Planner, "_note", lambda *a: planned.append(1) or note(*a))
    pools = {f"p{number}": {} for number in range(5000)}
    packed = zlib.compress(msgpack.packb({"version": 1, "pools": pools}))
    cell.send(c.Configure(declaration=packed), KEYS.operator)
    assert (cell.decisions()[-1].refusal.reason, len(planned) < 100) == ("limit_reached", True)


def test_a_snapshot_chunk_is_inflated_no_further_than_its_first_bad_page():
    packer = zlib.compressobj(1)
    chunk = b"".join(packer.compress(bytes(MB)) for _ in range(100)) + packer.flush()
    with allocating_under(30 * MB), pytest.raises(InvalidInput, match="cannot be read"):
        list(snapshot.read([b"chunk"], {b"chunk": chunk}))


def test_a_snapshot_that_takes_many_steps_to_inflate_is_read_whole(monkeypatch):
    cell = Cell().join("a").cell
    cell.admit("box", policy=bytes(100_000))
    monkeypatch.setattr(snapshot, "INFLATE_STEP_BYTES", 100)
    chunks = {digest_of(chunk): chunk for chunk in filter(None, snapshot.chunks(cell.state.copy()))}
    state = snapshot.read(chunks, chunks)
    assert state.copy() == cell.state.copy()


BAD_ENTRIES = {f"{number:x}": 0 for number in range(95_000)}


@pytest.mark.parametrize(
    ("more", "where"), [({"pins": BAD_ENTRIES}, "pins"), (BAD_ENTRIES, "body")]
)
def test_an_api_body_with_95000_bad_entries_is_one_mistake(more, where):
    with pytest.raises(ValidationError, match=f"{where}: must have at most 32") as caught:
        AdmitBody.model_validate({"id": "box", "generation": "1", **more})
    assert caught.value.error_count() == 1


@pytest.mark.parametrize(
    ("text", "why"),
    [
        pytest.param(f"a{'.a' * 20_000}=1\n", "dotted key", id="dotted.toml"),
        pytest.param("[a" + ' . "a"' * 20_000 + "]\n", "dotted key", id="quoted parts"),
        pytest.param(
            f"s = '''\"'''\nx = {{a{'.a' * 20_000}=1}}", "dotted key", id="after a string"
        ),
        pytest.param(
            "".join(f"[t{n}.a.a.a]\n" for n in range(60_000)), "keys, tables", id="tables"
        ),
        pytest.param(f"a = [{'[],' * 300_000}]", "keys, tables", id="lists"),
        pytest.param(f"a = 0x{'f' * MB}", "unquoted", id="number"),
        pytest.param('a = "' + '\\"' * 20_000, "Unterminated", id="open string"),
    ],
)
def test_a_configuration_that_is_costly_to_parse(tmp_path, text, why):
    (tmp_path / "c.toml").write_text(text)
    with allocating_under(20 * MB), pytest.raises(InvalidInput, match=why):
        read_toml(tmp_path / "c.toml")


def test_a_configuration_may_have_every_cell_and_any_dots_in_strings_and_comments(tmp_path):
    brokers = ",".join(f"b{number}.kafka.eu.example.test:9093" for number in range(100))
    cells = "".join(f"cells.c{number} = {number}\n" for number in range(10_000))
    (tmp_path / "c.toml").write_text(
        f"version = 1  # {'.' * 100}\nroot_key = '{KEYS.root.public}'\ncell = 'c0'\n{cells}"
        f'kafka.bootstrap = """{brokers}"""\nredis.url = "redis://a.b.c.d.e.f.g.h.i.test"\n'
    )
    config = read_config(tmp_path / "c.toml", {})
    assert (len(config.cells), config.kafka.bootstrap) == (10_000, brokers)


def test_a_list_of_a_million_empty_keys_is_one_mistake():
    with pytest.raises(InvalidInput, match=r"trusted_roots\.0") as caught:
        read_config(V1 / "coordinator.toml", {"COORDINATOR_TRUSTED_ROOTS": "," * MB})
    assert caught.value.__context__.error_count() == 1


def test_a_stack_file_of_empty_processes_is_refused_at_the_first(tmp_path):
    (tmp_path / "stack.json").write_text(f'{{"processes":[{"{}," * (MAX_FILE_BYTES // 4)}{{}}]}}')
    with pytest.raises(InvalidInput, match="damaged") as caught:
        Stack(tmp_path).running()
    assert caught.value.__context__.error_count() < 10


def record_batch(values, first=0, codec=0, payload=None):
    """Build a Kafka record batch. `payload` replaces its records, under a valid checksum."""
    builder = DefaultRecordBatchBuilder(2, 0, 0, -1, -1, -1, 2**30)
    for number, value in enumerate(values):
        builder.append(number, None, None, value, [])
    batch = builder.build()
    batch[61:] = payload or (gzip.compress(batch[61:]) if codec else batch[61:])
    struct.pack_into(">qi", batch, 0, first, len(batch) - 12)
    batch[22] |= codec
    struct.pack_into(">I", batch, 17, calc_crc32c(batch[21:]))
    return bytes(batch)


def fetched(data):
    batches, found = MemoryRecords(uncompressed(data, MB)), []
    while batches.has_next():
        batch = batches.next_batch()
        assert batch.validate_crc()
        found += [(record.offset, record.value) for record in batch]
    return found


@pytest.mark.parametrize(
    ("codec", "payload"),
    [
        pytest.param(1, lambda: gzip.compress(bytes(50 * MB), 1), id="inflates too far"),
        pytest.param(1, lambda: b"not gzip", id="corrupt"),
        pytest.param(1, lambda: gzip.compress(b"not records"), id="corrupt inside"),
        pytest.param(2, lambda: b"snappy", id="another codec"),
    ],
)
def test_a_kafka_batch_that_cannot_be_unpacked_is_one_empty_record(codec, payload):
    before, bad = record_batch([b"a"]), record_batch([b"b", b"c"], 1, codec, payload())
    with allocating_under(10 * MB):
        assert fetched(before + bad) == [(0, b"a"), (2, None)]


def test_one_fetch_inflates_little_more_than_the_limit_and_loses_nothing():
    value = bytes(400_000)
    batches = [record_batch([value], offset, codec=1) for offset in range(100)]
    assert fetched(b"".join(batches)) == [(0, value), (1, value), (2, value)]
    cut_short = batches[0] + record_batch([b"plain"], 1) + batches[2][:-1]
    assert fetched(cut_short) == [(0, value), (1, b"plain")]
