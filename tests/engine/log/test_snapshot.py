import os
import zlib

import pytest
from msgspec.structs import replace

from coordinator import SigningKey
from coordinator.engine.log import snapshot
from coordinator.engine.log.chain import Chain
from coordinator.protocol.commands import Delete, Evict, Restart, Revise, Suspend
from coordinator.protocol.values import digest_of
from tests.story import KEYS, Cell


def records_of(cell, key=KEYS.cell):
    written = snapshot.write(cell.state.copy(), cell.leader.chain.end, key)
    return [data for data in written if data is not None]


def through_a_snapshot(cell):
    *chunks, last = records_of(cell)
    manifest = snapshot.open_manifest(last, "default", [KEYS.cell.public])
    return snapshot.read(manifest.chunks, {digest_of(chunk): chunk for chunk in chunks})


@pytest.fixture
def cell():
    cell = Cell()
    cell.join("a", capacity=600)
    cell.join("b", capacity=600)
    cell.admit_many(1100)
    for number in range(4):
        cell.do(Revise, f"s{number}", policy=os.urandom(200_000), auth_epoch=2**64 - 1)
    cell.admit("pinned", pins={"spiffe": "é"})
    cell.do(Delete, "s5")
    cell.silence("a").do(Suspend, "s6")
    cell.do(Suspend, "s7")
    cell.join("c")
    cell.operate(Evict, "c")
    return cell


def test_a_snapshot_and_the_tail_give_what_the_whole_log_gives(cell):
    assert len(records_of(cell)) > 2
    chain = Chain("default", 0, KEYS.root.public)
    chain.resume(through_a_snapshot(cell), cell.leader.chain.end)
    assert chain.state.copy() == cell.state.copy()
    assert chain.state.index.releases.ranks == cell.state.index.releases.ranks != {}
    cell.advance(leases=3).do(Revise, "s0", policy=b"smaller")
    for offset in range(chain.offset, len(cell.log)):
        chain.read(offset, cell.log[offset])
    assert chain.state.copy() == cell.replay().state.copy()


def test_a_state_copy_is_not_changed_by_later_decisions(cell):
    copied, expected = cell.state.copy(), cell.replay().state.copy()
    cell.advance(leases=2).do(Delete, "s0")
    assert copied == expected != cell.state.copy()


def test_only_an_intact_manifest_from_the_expected_key_and_cell_opens():
    cell = Cell()
    manifest = records_of(cell)[-1]
    assert snapshot.open_manifest(manifest, "default", [KEYS.cell.public]) is not None
    assert snapshot.open_manifest(manifest, "other", [KEYS.cell.public]) is None
    forged = records_of(cell, SigningKey.generate())[-1]
    altered = manifest[:-80] + bytes([manifest[-80] ^ 1]) + manifest[-79:]
    for data in (forged, altered):
        assert snapshot.open_manifest(data, "default", [KEYS.cell.public]) is None


def restarted(times):
    """Each restart leaves an outcome, and two directives that the replica never confirms."""
    cell = Cell()
    cell.join("a").receives = False
    cell.admit("box")
    for number in range(times):
        assert cell.do(Restart, "box", generation=f"run-{number}") is None
    return cell


def test_the_snapshot_of_a_restarted_sandbox_grows_in_proportion_to_its_restarts():
    def size(cell):
        return len(zlib.decompress(b"".join(records_of(cell)[:-1])))

    few, many = restarted(200), restarted(800)
    assert size(many) < 4.1 * size(few)
    assert len(many.state.directives[many.replicas["a"].id]) > 800
    assert many.do(Restart, "box", generation="run-0") == "generation_retired"


def test_copies_of_retired_generations_in_a_stored_snapshot_are_dropped_as_it_is_read():
    cell = restarted(20)
    tables, retired = cell.state.copy(), cell.row("box").retired
    for command, outcome in tables.outcomes.items():
        row = replace(outcome.sandbox, retired=retired)
        tables.outcomes[command] = replace(outcome, sandbox=row)
    chunks = {digest_of(chunk): chunk for chunk in snapshot.chunks(tables) if chunk}
    state = snapshot.read(chunks, chunks)
    assert state.copy() == cell.state.copy() != tables
