import pytest

from coordinator import Reason
from coordinator.engine.rules import sandboxes
from coordinator.protocol.commands import Delete, Inspect, Restart, Resume, Revise, Revoke, Suspend
from tests.story import Cell


def test_a_sandbox_waits_for_its_first_owner_for_as_long_as_it_takes(cell):
    cell.admit("box")
    cell.advance(leases=10)
    assert cell.status("box").reason == "no_replicas"
    cell.join("a")
    assert cell.where("box") == ("active", "a", 1)


def test_nobody_may_act_before_activation(cell):
    cell.join("a").activates = False
    cell.admit("box")
    assert cell.where("box") == ("reserved", "a", 1)
    assert cell.actors("box") == []


def test_a_suspended_sandbox_has_no_session_capacity_or_timer(box):
    box.do(Suspend, "box")
    assert box.where("box") == ("suspended", None, 1)
    assert box.replica("a").sessions == 0
    assert not box.state.index.releases
    assert not box.state.index.deadlines
    assert box.actors("box") == []


def test_resuming_is_a_new_assignment(box):
    box.do(Suspend, "box")
    box.advance(leases=5).do(Resume, "box")
    assert box.where("box") == ("active", "b", 2)


def test_a_resume_waits_for_the_release_that_it_overtook(box):
    box.replicas["a"].receives = False
    box.do(Suspend, "box")
    box.do(Resume, "box")
    assert box.where("box") == ("releasing", "a", 1)
    box.replicas["a"].receives = True
    assert box.run().where("box") == ("active", "b", 2)


def test_a_revoked_generation_never_runs_again(box):
    box.do(Revoke, "box", generation="1")
    assert (box.where("box"), box.status("box").reason) == (("stopped", None, 1), "revoked")
    assert box.do(Resume, "box") == Reason.GENERATION_RETIRED
    assert box.admit("box") == Reason.GENERATION_RETIRED
    assert box.do(Restart, "box", generation="1") == Reason.GENERATION_RETIRED


def test_epochs_rise_across_generations_whose_names_have_no_order(box):
    box.do(Restart, "box", generation="zz")
    box.do(Restart, "box", generation="aa")
    assert (box.status("box").generation, box.status("box").epoch) == ("aa", 3)
    assert box.do(Restart, "box", generation="zz") == Reason.GENERATION_RETIRED


def test_a_late_revocation_of_an_old_generation_spares_the_new_one(box):
    box.do(Restart, "box", generation="2")
    assert box.do(Revoke, "box", generation="1") is None
    assert box.status("box").phase == "active"


@pytest.mark.parametrize(
    ("kind", "fields", "reason"),
    [
        (Revoke, {"generation": "1"}, Reason.GENERATION_RETIRED),
        (Delete, {}, Reason.SANDBOX_DELETED),
    ],
)
def test_a_removal_that_overtakes_its_admission_still_wins(cell, kind, fields, reason):
    cell.join("a")
    assert cell.do(kind, "box", **fields) is None
    assert cell.admit("box") == reason
    assert cell.events("session_reserved") == []


def test_a_revocation_that_overtakes_its_restart_still_wins(box):
    box.do(Revoke, "box", generation="2")
    assert box.do(Restart, "box", generation="2") == Reason.GENERATION_RETIRED
    assert box.where("box") == ("active", "a", 1)


def test_revoking_one_generation_early_leaves_the_id_usable(cell):
    cell.join("a")
    cell.do(Revoke, "box", generation="1")
    assert cell.do(Restart, "box", generation="2") == Reason.UNKNOWN_SANDBOX
    assert cell.admit("box", generation="2") is None
    assert cell.do(Restart, "box", generation="1") == Reason.GENERATION_RETIRED


def test_a_deleted_id_never_returns(box):
    box.do(Delete, "box")
    assert box.where("box") == ("deleted", None, 1)
    assert box.admit("box", generation="2") == Reason.SANDBOX_DELETED
    assert box.do(Restart, "box", generation="2") == Reason.SANDBOX_DELETED
    assert box.do(Delete, "box") is None


def test_a_revocation_beats_a_reservation(cell):
    replica = cell.join("a")
    replica.receives = False
    cell.admit("box")
    cell.do(Revoke, "box", generation="1")
    replica.receives = True
    assert cell.advance(leases=1).where("box") == ("stopped", None, 1)
    assert cell.events("session_activated") == []


@pytest.mark.parametrize("kind", [Suspend, Resume, Revise, Inspect])
def test_an_unknown_sandbox_is_named(cell, kind):
    assert cell.do(kind, "box") == Reason.UNKNOWN_SANDBOX


@pytest.mark.parametrize("kind", [Suspend, Resume, Revise])
def test_a_command_for_another_generation_is_refused(box, kind):
    assert box.do(kind, "box", generation="0") == Reason.WRONG_GENERATION


def test_admitting_again_succeeds_only_on_the_same_terms(box):
    assert box.admit("box") is None
    assert box.admit("box", policy=b"other") == Reason.ALREADY_ADMITTED
    assert box.admit("box", generation="2") == Reason.ALREADY_ADMITTED
    assert box.where("box") == ("active", "a", 1)


def test_a_pool_that_requires_receipts_needs_the_runtimes_key():
    cell = Cell(receipts=True)
    assert cell.admit("box") == Reason.RUNTIME_KEY_REQUIRED
    assert cell.admit("box", runtime_key=bytes(32)) is None
    assert cell.do(Restart, "box", generation="2") == Reason.RUNTIME_KEY_REQUIRED


def test_the_generation_limit_ends_restarts_but_never_a_revocation(box, monkeypatch):
    monkeypatch.setattr("coordinator.engine.rules.evolve.sandboxes.MAX_GENERATIONS", 2)
    monkeypatch.setattr(sandboxes, "MAX_GENERATIONS", 2)
    box.do(Restart, "box", generation="2")
    box.do(Restart, "box", generation="3")
    assert box.do(Restart, "box", generation="4") == Reason.LIMIT_REACHED
    box.do(Revoke, "box", generation="3")
    assert box.status("box").phase == "stopped"
    assert box.do(Restart, "box", generation="3") == Reason.GENERATION_RETIRED
