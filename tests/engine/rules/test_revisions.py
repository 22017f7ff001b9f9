import pytest

from coordinator import Reason
from coordinator.protocol.commands import Delete, Restart, Revise
from coordinator.protocol.values import digest_of


@pytest.mark.parametrize(
    "change",
    [{}, {"policy": b"new"}, {"provider_revision": 7}, {"config_revision": 7}, {"auth_epoch": 1}],
)
def test_any_revision_stops_the_owner_until_it_acknowledges(box, change):
    owner = box.replicas["a"]
    owner.acknowledges = False
    box.do(Revise, "box", **change)
    assert (box.actors("box"), box.status("box").acknowledged) == ([], False)
    owner.table.acknowledge(owner.handler_runs["box"], 2)
    assert (box.run().actors("box"), box.status("box").acknowledged) == (["a"], True)
    assert box.status("box").epoch == 1


def test_an_owner_that_never_acknowledges_loses_the_session(box):
    box.replicas["a"].acknowledges = False
    box.do(Revise, "box")
    assert box.advance(1000, leases=1).where("box") == ("active", "b", 2)
    assert box.status("box").applied_policy_revision == 2


def test_an_older_revision_never_returns(box):
    box.do(Revise, "box", policy=b"five", policy_revision=5, auth_epoch=9)
    box.do(Restart, "box", generation="2")
    assert box.do(Revise, "box", policy=b"four", policy_revision=4) == Reason.STALE_REVISION
    assert box.do(Revise, "box", policy=b"other", policy_revision=5) == Reason.STALE_REVISION
    assert box.do(Revise, "box", auth_epoch=8) == Reason.STALE_REVISION
    assert box.do(Revise, "box", policy=b"five", policy_revision=5) is None
    assert box.row("box").revision.number == 2


def test_fingerprints_are_compared_only_for_equality(box):
    box.do(Revise, "box", provider_revision=2**64 - 1)
    assert box.do(Revise, "box", provider_revision=3) is None
    revision = box.row("box").revision
    assert (revision.provider_revision, revision.policy_revision, revision.number) == (3, 1, 3)


def test_the_last_policy_revision_has_no_next(box):
    box.do(Revise, "box", policy_revision=2**32 - 1)
    assert box.do(Revise, "box") == Reason.LIMIT_REACHED


def test_a_policy_hash_does_not_outlive_its_document(box):
    box.do(Revise, "box", policy=b"one", policy_hash="a" * 64)
    box.do(Revise, "box")
    assert box.row("box").revision.policy_hash == "a" * 64
    box.do(Revise, "box", policy=b"two")
    assert box.row("box").revision.policy_hash is None


@pytest.mark.parametrize("moment", ["before the expiry", "while reserved"])
def test_an_identical_policy_published_during_a_failover_is_acknowledged(box, moment):
    box.do(Revise, "box", policy=b"same")
    box.silence("a").advance(5000)
    if moment == "while reserved":
        box.replicas["b"].activates = False
        assert box.advance(10_000).where("box") == ("reserved", "b", 2)
        box.replicas["b"].activates = True
    box.do(Revise, "box", policy=b"same")
    assert box.status("box").applied_policy_revision in (2, 3)
    status = box.advance(leases=1).status("box")
    assert (status.owner, status.applied_policy_revision, status.acknowledged) == ("b", 3, True)


def test_a_policy_is_stored_once_and_dropped_with_its_last_user(cell):
    for sandbox in ("x", "y"):
        cell.admit(sandbox, policy=b"shared")
    assert len(cell.events("policy_stored")) == 1
    cell.do(Revise, "x", policy=b"own")
    assert set(cell.state.policies) == {digest_of(b"shared"), digest_of(b"own")}
    cell.do(Delete, "y")
    assert cell.state.policies == {digest_of(b"own"): b"own"}


@pytest.mark.parametrize(("keeps_up", "owner"), [(False, "b"), (True, "a")])
def test_more_revisions_buy_time_only_for_an_owner_that_is_keeping_up(box, keeps_up, owner):
    slow = box.replicas["a"]
    slow.acknowledges = False
    for number in range(1, 5):
        box.do(Revise, "box")
        if keeps_up:
            slow.table.acknowledge(slow.handler_runs["box"], number)
        box.advance(10_000)
    assert box.status("box").owner == owner
