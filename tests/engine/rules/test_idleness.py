"""Idle time, the advice to suspend, and a suspend that new work calls off."""

import pytest

from coordinator.protocol import commands as c
from tests.engine.log.test_snapshot import through_a_snapshot
from tests.engine.rules.test_pools import workspace
from tests.story import WALL_MS, Cell


@pytest.fixture
def idle(box):
    box.replicas["a"].table.reports_activity = True
    box.active_at_ms = WALL_MS + box.now_ms
    return box.advance(3000)


def use(cell):
    fake = cell.replicas["a"]
    (run := fake.handler_runs["box"]).used_at = fake.now
    if run.assignment.is_idle:
        fake.table.work.note_use(run.assignment)


def declare(cell, **terms):
    return cell.apply(workspaces={"default": workspace("default", **terms)}).refusal


def test_a_status_says_since_when_it_is_idle_and_never_while_it_has_work(idle):
    assert idle.status("box").idle_since_ms == idle.active_at_ms
    use(idle)
    idle.replicas["a"].handler_runs["box"].busy = 1
    assert idle.run().status("box").idle_since_ms is None
    assert idle.advance(60_000).status("box").idle_since_ms is None


def test_a_handler_that_reports_nothing_is_never_idle(box):
    assert box.advance(10_000).status("box").idle_since_ms is None
    assert box.do(c.Suspend, "box", if_idle_since=0) == "not_idle"


@pytest.mark.parametrize("every_ms", [3000, 12_000, 33_000])
def test_no_pattern_of_use_makes_more_than_four_reports_a_minute(idle, every_ms):
    for _ in range(300_000 // every_ms):
        use(idle.advance(every_ms))
    assert len(idle.events("activity_reported")) <= 10 + 4 * 5


def test_the_authority_is_advised_by_the_nearest_limit_and_nothing_is_suspended(idle):
    def advised():
        return idle.status("box").suspend_advised

    assert (declare(idle, suspend_after_idle="10s"), advised()) == (None, False)
    assert (idle.advance(8000) and advised(), idle.where("box")[0]) == (True, "active")
    assert through_a_snapshot(idle).copy() == idle.state.copy()
    for own, expected in ((0, False), (5, True), (60, False)):
        idle.do(c.Revise, "box", suspend_after_idle=own)
        assert advised() is expected
    assert (idle.take_over().advance(50_000) and advised(), idle.row("box").revision.number) == (
        True,
        1,
    )
    use(idle)
    assert not (idle.run() and advised())


def test_an_idle_sandbox_is_suspended_by_its_owner(idle):
    since = idle.status("box").idle_since_ms
    assert idle.do(c.Suspend, "box", if_idle_since=since - 1) == "not_idle"
    assert idle.do(c.Suspend, "box", if_idle_since=since) is None
    assert (idle.where("box"), idle.events("release_ordered")) == (("suspended", None, 1), [])
    assert idle.do(c.Suspend, "box", if_idle_since=since) is None


@pytest.mark.parametrize("report_is_lost", [False, True])
def test_work_that_the_log_has_not_heard_of_calls_the_suspend_off(idle, report_is_lost):
    since = idle.status("box").idle_since_ms
    use(idle)
    if report_is_lost:
        idle.replicas["a"].table.outbox.clear()
    assert idle.do(c.Suspend, "box", if_idle_since=since) in (None, "not_idle")
    assert (idle.where("box"), idle.status("box").reason) == (("active", "a", 1), None)


def test_a_sandbox_that_was_used_and_is_idle_again_is_not_suspended_for_the_first_time(idle):
    since, fake = idle.status("box").idle_since_ms, idle.replicas["a"]
    use(idle)
    fake.sends = False
    idle.advance(3500).replicas["a"].sends = True
    idle.do(c.Suspend, "box", if_idle_since=since)
    assert (idle.where("box")[::2], fake.may_act_on("box")) == (("active", 2), False)


def test_level_1_refuses_a_limit_and_gets_no_report():
    cell = Cell(level=1)
    cell.join("a").table.reports_activity = True
    assert "upgrade finalize" in declare(cell, suspend_after_idle=5).detail
    assert cell.admit("box", suspend_after_idle=5) == "unknown_format"
    cell.admit("box")
    assert [d for d in cell.advance(5000).decisions() if d.asked and d.asked.replica] == []


def test_a_conditional_suspend_does_not_put_off_a_drains_deadline(idle):
    idle.replicas["a"].handler_runs["box"].postponed = 1
    idle.operate(c.Drain, "a", deadline_ms=2000)
    idle.do(c.Suspend, "box", if_idle_since=idle.status("box").idle_since_ms)
    assert idle.advance(3000).where("box") == ("active", "b", 2)
