import os

import pytest

from coordinator import SigningKey
from coordinator.log import snapshot
from coordinator.log.chain import Chain
from coordinator.model.commands import Delete, Evict, Revise, Suspend
from coordinator.model.values import digest_of
from tests.story import KEYS, Cell


def records_of(cell, key=KEYS.cell):
    written = snapshot.write(cell.state.copy(), cell.leader.chain.end, key)
    return [data for data in written if data is not None]


def through_a_snapshot(cell):
    *chunks, last = records_of(cell)
    manifest = snapshot.open_manifest(last, "default", [KEYS.cell.public])
    *_, state = snapshot.read(manifest.chunks, {digest_of(chunk): chunk for chunk in chunks})
    return state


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


def test_a_picture_is_not_changed_by_later_decisions(cell):
    picture, expected = cell.state.copy(), cell.replay().state.copy()
    cell.advance(leases=2).do(Delete, "s0")
    assert picture == expected != cell.state.copy()


def test_only_an_intact_manifest_from_the_expected_key_and_cell_opens():
    cell = Cell()
    manifest = records_of(cell)[-1]
    assert snapshot.open_manifest(manifest, "default", [KEYS.cell.public]) is not None
    assert snapshot.open_manifest(manifest, "other", [KEYS.cell.public]) is None
    forged = records_of(cell, SigningKey.generate())[-1]
    altered = manifest[:-80] + bytes([manifest[-80] ^ 1]) + manifest[-79:]
    for data in (forged, altered):
        assert snapshot.open_manifest(data, "default", [KEYS.cell.public]) is None
