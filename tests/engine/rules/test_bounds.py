"""Nothing grows without a bound: deleted ids, an idle log, and lists."""

import sys

import pytest

from coordinator.engine.rules import compaction, digest_set, status
from coordinator.engine.rules.rows import short_id
from coordinator.protocol import commands as c
from coordinator.protocol.enums import Lane
from coordinator.protocol.timing import Timing
from tests.engine.log.test_snapshot import through_a_snapshot
from tests.story import KEYS, NAME, Cell

DAY_MS = 24 * 60 * 60 * 1000


@pytest.fixture
def brief():
    """A deleted sandbox keeps its status for 6 s."""
    cell = Cell(timing=Timing(deleted_ms=6000))
    cell.join("a")
    cell.admit("box", policy=b"policy")
    yield cell
    assert cell.replay().state.copy() == cell.state.copy() == through_a_snapshot(cell).copy()


def ids(cell):
    return [key.id for key in cell.state.sandboxes]


def test_a_deleted_id_loses_its_row_after_the_retention_and_still_never_returns(brief):
    brief.do(c.Delete, "box")
    assert ids(brief.advance(5000)) == ["box"]
    assert (ids(brief.advance(2000)), brief.state.policies) == ([], {})
    brief.take_over()
    assert brief.admit("box") == brief.do(c.Restart, "box", generation="2") == "sandbox_deleted"
    assert (brief.do(c.Delete, "box"), brief.do(c.Revoke, "box", current=True)) == (None, None)
    shown = brief.deliver(brief.request(c.Inspect(workspace=NAME, sandbox="box"))).sandbox
    assert (shown.phase, ids(brief), brief.admit("other")) == ("deleted", [], None)


def test_a_row_stays_for_as_long_as_its_old_owner_could_act(brief):
    brief.silence("a").do(c.Delete, "box")
    assert brief.advance(10_000).where("box")[0] == "releasing"
    assert ids(brief.advance(leases=1)) == []


def test_a_drop_may_be_confirmed_after_its_row_is_gone(brief):
    brief.replicas["a"].activates = False
    brief.admit("late")
    brief.replicas["a"].receives = False
    brief.do(c.Delete, "late")
    assert ids(brief.advance(7000)) == ["box"]
    brief.replicas["a"].receives = True
    assert brief.advance(3000).where("box") == ("active", "a", 1)
    assert not brief.state.directives[brief.replicas["a"].id]


def test_a_deleted_workspace_keeps_nothing_for_its_sandboxes(brief):
    brief.do(c.Delete, "earlier")
    assert brief.advance(7000).state.tombstones.digests
    brief.send(c.DeleteWorkspace(workspace=NAME), KEYS.operator)
    assert (ids(brief.advance(7000)), brief.state.tombstones.digests) == ([], {})
    assert brief.admit("box") == "out_of_scope"


def test_a_burst_of_deletions_is_compacted_early(cell, monkeypatch):
    monkeypatch.setattr(compaction, "MAX_ROWS_KEPT", 20)
    monkeypatch.setattr(compaction, "ROWS_AT_ONCE", 10)
    deletions = [cell.request(c.Delete(workspace=NAME, sandbox=f"s{n}")) for n in range(100)]
    cell.put(Lane.REVOCATIONS, cell.envelope(deletions, Lane.REVOCATIONS))
    assert ids(cell.run()) == [f"s{n}" for n in range(80, 100)]
    assert {cell.admit(f"s{n}") for n in (0, 79, 99)} == {"sandbox_deleted"}


def test_what_level_1_deleted_is_compacted_once_the_level_has_risen():
    cell = Cell(timing=Timing(deleted_ms=6000), level=1)
    cell.do(c.Delete, "box")
    assert ids(cell.advance(20_000)) == ["box"]
    cell.send(c.RaiseLevel(level=2), KEYS.operator)
    assert (ids(cell.advance(5000)), ids(cell.advance(2000))) == (["box"], [])
    assert cell.admit("box") == "sandbox_deleted"


def test_a_set_of_digests_is_exact_and_takes_under_24_bytes_for_each():
    buckets, count = [], 50_000
    for number in range(count):
        digest_set.add(buckets, b"%d" % number)
    found = [number for number in range(2 * count) if digest_set.contains(buckets, b"%d" % number)]
    assert found == list(range(count))
    assert sum(map(sys.getsizeof, [buckets, *buckets])) < 18 * count
    assert max(map(len, buckets)) < 4 * digest_set.BUCKET_BYTES


def test_an_idle_replica_of_a_hundred_logs_under_1_5_mb_a_day(cell):
    """Heartbeats are spread evenly, and a batch is written only when one is really due."""
    fakes = [cell.join(f"r{number}") for number in range(100)]
    cell.advance(3000)
    start, began_ms, cell.waits_for_batches = len(cell.log), cell.now_ms, True
    for fake in fakes * 4:
        cell.now_ms += cell.timing.heartbeat_ms // len(fakes)
        fake.table.send_heartbeat(fake.now)
        cell.note_lanes_read().run()
    written = sum(map(len, cell.log[start:]))
    assert written / len(fakes) * DAY_MS / (cell.now_ms - began_ms) < 1_500_000
    assert min(fake.table.lease.until - fake.now for fake in fakes) > 11.5
    cell.waits_for_batches = False
    cell.run()


def test_replicas_whose_ids_start_alike_are_each_renewed(monkeypatch):
    cell = Cell()
    for module in ("state", "evolve.renewals"):
        monkeypatch.setattr(
            f"coordinator.engine.rules.{module}.short_id", lambda id_: short_id(id_) % 2
        )
    for name in "abc":
        cell.join(name)
    cell.advance(leases=2)
    assert {cell.replica(name).state for name in "abc"} == {"live"}
    assert cell.replay().state.copy() == cell.state.copy()


def test_keys_pools_and_workspaces_come_in_pages(cell, monkeypatch):
    monkeypatch.setattr(status, "ENTRIES_PER_PAGE", 4)
    pools = {f"p{n}": {} for n in range(5)}
    workspaces = {f"w{p}": {"authority": NAME, "namespace_uid": p, "pool": p} for p in pools}
    cell.apply(pools=pools, workspaces=workspaces)
    pages, after = [], None
    while after or not pages:
        reply = cell.deliver(cell.request(c.Describe(after=after)), key=KEYS.operator)
        pages.append([*reply.cell.keys, *reply.cell.pools, *reply.cell.workspaces])
        after = reply.next
    assert list(map(len, pages)) == [4, 4, 4, 4, 2]
    assert len({repr(entry) for page in pages for entry in page}) == 18


def test_a_declarations_reply_lists_only_so_much_of_what_it_omits(cell, monkeypatch):
    monkeypatch.setattr("coordinator.engine.rules.declare.MAX_KEPT_LISTED", 1)
    assert [change.detail for change in cell.apply().changes if not change.name] == ["and 3 more"]
