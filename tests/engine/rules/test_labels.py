"""Labels, selectors, ages, and the sender's word on who asked."""

import pytest

from coordinator import InvalidInput
from coordinator.protocol import commands as c
from coordinator.protocol.enums import Lane
from coordinator.protocol.labels import parse_selector
from tests.story import NAME, WALL_MS, Cell


@pytest.fixture
def cell():
    cell = Cell()
    cell.join("a", address="a.example:443")
    cell.admit("box", policy=b"one", labels={"team": "a", "example.com/tier": ""})
    return cell


@pytest.mark.parametrize(
    ("selector", "matches"),
    [
        *(("team=a", True), ("team == a", True), ("team=b", False), ("team=A", False)),
        *(("team!=a", False), ("other!=a", True), ("team", True), ("!team", False)),
        *(("!other", True), ("team=a, empty=", True), ("team=a,other", False)),
    ],
)
def test_a_selector_matches_as_in_kubernetes(selector, matches):
    assert parse_selector(selector).matches({"team": "a", "empty": ""}) is matches


@pytest.mark.parametrize("text", ["", " ", "a=b,", "=b", "a in (b)", "!a=b", "a=b=c", "a=*", "é"])
def test_a_selector_that_could_mean_something_else_is_refused(text):
    with pytest.raises(InvalidInput, match="a selector is KEY=VALUE"):
        parse_selector(text)


def test_a_change_of_labels_is_a_revision_but_not_of_the_policy(cell):
    cell.do(c.Revise, "box", labels={"team": None, "new": "x"})
    status = cell.status("box")
    assert (status.labels, status.policy_revision) == ({"example.com/tier": "", "new": "x"}, 1)
    assert cell.replicas["a"].handler_runs["box"].loaded == 2
    cell.do(c.Revise, "box", labels={"team": None, "new": "x"})
    assert cell.status("box") == status
    assert cell.replay().state.copy() == cell.state.copy()


def test_labels_are_bounded_however_they_are_added(cell):
    assert cell.do(c.Revise, "box", labels={f"k{n}": "" for n in range(31)}) == "limit_reached"
    long = {f"{n}{'k' * 300}": "" for n in range(14)}
    assert cell.admit("other", labels=long) == "limit_reached"


def test_a_policy_that_it_already_has_is_not_a_change(cell):
    for policy, revision in ((b"one", 1), (b"two", 2), (b"two", 2)):
        cell.do(c.Revise, "box", policy=policy, if_changed=True)
        assert cell.status("box").policy_revision == revision


@pytest.mark.parametrize("kind", [c.Suspend, c.Revise, c.Revoke, c.Delete])
def test_the_cell_checks_a_commands_selector(cell, kind):
    fields, before = {"current": True} if kind is c.Revoke else {}, cell.status("box")
    assert cell.do(kind, "box", selector="team=b", **fields) == "not_selected"
    assert cell.do(kind, "other", selector="!team", **fields) == "unknown_sandbox"
    assert cell.status("box") == before
    assert cell.do(kind, "box", selector="team=a", **fields) is None
    assert cell.status("box") != before


def test_a_copy_of_a_refused_removal_stays_refused_when_the_labels_change(cell):
    request = cell.request(c.Delete(workspace=NAME, sandbox="box", selector="team=b"))
    cell.deliver(request, Lane.REVOCATIONS)
    cell.do(c.Revise, "box", labels={"team": "b"})
    assert cell.deliver(request, Lane.REVOCATIONS).refusal.reason == "not_selected"
    assert cell.status("box").phase == "active"


def test_a_status_says_since_when_and_where_its_owner_is(cell):
    began_ms = cell.now_ms
    cell.advance(5000).do(c.Revise, "box")
    status = cell.status("box")
    assert (status.since_ms - WALL_MS, status.owner_address) == (began_ms, "a.example:443")
    cell.do(c.Suspend, "box")
    status = cell.status("box")
    assert (status.since_ms - WALL_MS, status.owner_address) == (began_ms + 5000, None)


def test_failed_attempts_do_not_reset_the_age_of_a_wait(cell):
    cell.replicas["a"].unreachable, began_ms = "far", cell.now_ms
    cell.admit("far")
    cell.advance(3 * cell.timing.activation_ms)
    assert (cell.status("far").epoch > 2, cell.status("far").since_ms) == (True, WALL_MS + began_ms)
    assert cell.take_over().status("far").since_ms == WALL_MS + began_ms


@pytest.mark.parametrize("level", [1, 2])
def test_the_log_keeps_who_and_why_only_from_level_2(level):
    cell = Cell(level=level)
    refusal = cell.admit("box", actor="on call", reason="a drill")
    asked = [decision.asked for decision in cell.decisions() if decision.asked][-1]
    expected = (None, "on call", "a drill") if level == 2 else ("unknown_format", None, None)
    assert (refusal, asked.actor, asked.reason) == expected
