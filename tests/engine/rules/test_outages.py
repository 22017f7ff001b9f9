"""A sandbox that has lost its owner waits for the next, and costs its neighbours nothing."""

import pytest

from coordinator.engine.rules.placement import MAX_RESERVED
from coordinator.engine.rules.status import pool_status
from coordinator.protocol import commands as c

HOUR_MS = 3_600_000
DEFAULT = {"authority": "default", "namespace_uid": "default", "pool": "default"}


def health(cell):
    return pool_status(cell.state, "default").health


def leave(cell, name):
    cell.replicas[name].table.leave(cell.replicas[name].now)
    return cell.run()


def never_activate(cell, prefix):
    """Make every replica ignore these sandboxes, as if their runtimes could not be reached."""
    for replica in cell.replicas.values():
        replica.unreachable = prefix


@pytest.mark.parametrize("lose", [leave, lambda cell, name: cell.silence(name)])
def test_a_sandbox_waits_for_its_pool_for_as_long_as_that_takes(cell, lose):
    cell.join("a")
    cell.admit("box")
    status = lose(cell, "a").advance(HOUR_MS).take_over().advance(leases=5).status("box")
    assert (status.phase, status.reason, status.recovering) == ("pending", "no_replicas", True)
    assert health(cell) == "degraded"
    cell.join("b")
    assert (cell.where("box"), cell.status("box").generation) == (("active", "b", 2), "1")
    assert health(cell) == "ok"


def test_a_cell_whose_sandboxes_only_wait_writes_nothing(cell):
    cell.join("a")
    cell.admit("box")
    before = len(leave(cell, "a").advance(leases=1).log)
    assert len(cell.advance(leases=10).log) == before


def test_a_deadline_in_the_log_applies_only_while_the_limit_is_still_set(cell):
    cell.limit_recovery(30_000).join("a")
    cell.admit("box")
    leave(cell, "a").limit_recovery(None).advance(leases=10).join("b")
    assert cell.where("box") == ("active", "b", 2)


def test_a_pool_with_no_replicas_is_not_ok_while_a_sandbox_waits_on_its_quota(cell):
    cell.apply(workspaces={"default": DEFAULT | {"quota": {"sessions": 0}}})
    assert health(cell) == "ok"
    cell.admit("box")
    assert (cell.status("box").reason, health(cell)) == ("session_quota", "degraded")


def test_a_pool_is_not_ok_while_none_of_its_replicas_can_serve_a_sandbox(cell):
    cell.join("a")
    cell.admit("box", protocol=2)
    assert (cell.status("box").reason, health(cell)) == ("no_compatible_replica", "degraded")


def test_an_unreachable_runtime_is_tried_ever_less_often_and_goes_on_when_it_answers(box):
    never_activate(box, "box")
    before = leave(box, "a").advance(120_000).status("box").epoch
    assert 1 <= box.advance(99_000).status("box").epoch - before <= 3
    never_activate(box, "none")
    assert box.advance(34_000).where("box")[:2] == ("active", "b")


@pytest.mark.parametrize("protocol", [1, 2])
def test_sandboxes_that_cannot_recover_hold_up_no_drain(cell, protocol):
    cell.join("a", protocols=(1, 2))
    cell.admit("lost", protocol=protocol)
    cell.join("b")
    cell.admit("box")
    cell.join("c")
    never_activate(cell, "lost")
    leave(cell, "a").advance(leases=2).operate(c.Drain, "b", batch=1)
    assert (cell.where("box"), cell.status("lost").recovering) == (("active", "c", 2), True)


def test_recoveries_that_keep_failing_take_turns_with_other_sandboxes(cell):
    cell.join("a", capacity=2000)
    cell.admit_many(4 * MAX_RESERVED, prefix="lost")
    cell.join("b", capacity=2000)
    never_activate(cell, "lost")
    leave(cell, "a").advance(60_000).admit("box")
    assert cell.advance(cell.timing.activation_ms).where("box") == ("active", "b", 1)


def test_a_failing_recovery_keeps_its_place_in_the_session_quota(box):
    box.apply(workspaces={"default": DEFAULT | {"quota": {"sessions": 1}}})
    box.admit("newcomer")
    never_activate(box, "box")
    leave(box, "a").advance(60_000)
    never_activate(box, "none")
    assert box.advance(34_000).where("box")[:2] == ("active", "b")
    assert box.status("newcomer").reason == "session_quota"
