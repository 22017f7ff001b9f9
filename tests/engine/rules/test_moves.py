"""Planned moves: the successor, the quiet moment, deadlines, and the spread after a deploy."""

from collections import Counter

import pytest

from coordinator.protocol import commands as c
from coordinator.protocol.enums import Lane
from tests.engine.log.test_snapshot import through_a_snapshot
from tests.engine.rules.test_placement import loads
from tests.engine.rules.test_pools import use_pool
from tests.story import Cell


def set_busy(cell, sandbox, busy):
    fake = cell.replicas[cell.status(sandbox).owner]
    (run := fake.handler_runs[sandbox]).busy = int(busy)
    fake.table.work.release_if_quiet(run.assignment)
    return cell.run()


def stop(cell, name):
    """Do as SIGTERM does."""
    fake = cell.replicas[name]
    fake.table.draining = True
    assert not loads(cell.advance(3000))[name]
    fake.table.leave(fake.now)
    del cell.run().replicas[name]


def test_a_busy_session_stays_with_its_owner_until_it_is_quiet(box):
    set_busy(box, "box", True).operate(c.Drain, "a")
    status = box.advance(leases=2).status("box")
    assert (status.phase, status.reason, box.actors("box")) == ("active", "drained", ["a"])
    assert through_a_snapshot(box).copy() == box.state.copy()
    box.take_over().advance(leases=1)
    assert set_busy(box, "box", False).where("box") == ("active", "b", 2)
    assert box.events("release_ordered") == []


def test_busy_sessions_hold_up_no_others_and_are_ordered_at_the_deadline(cell):
    cell.join("a")
    cell.admit_many(20).join("b")
    for number in range(6):
        set_busy(cell, f"s{number}", True)
    cell.operate(c.Drain, "a", batch=2, deadline_ms=30_000)
    assert loads(cell) == loads(cell.advance(19_000)) == {"a": 6, "b": 14}
    run = cell.replicas["a"].handler_runs["s0"]
    assert (run.move, cell.advance(2000) and run.move) == ("planned", "imminent")
    assert loads(cell.advance(10_000)) == {"a": 0, "b": 20}
    assert len(cell.events("release_ordered")) == 6


def test_a_drain_with_no_deadline_waits_five_minutes_however_often_it_is_repeated(box):
    set_busy(box, "box", True).operate(c.Drain, "a")
    box.advance(290_000).operate(c.Drain, "a")
    assert (box.where("box")[1], box.advance(12_000).where("box")[1]) == ("a", "b")


def test_the_owner_is_not_asked_until_a_successor_has_prepared(box):
    box.replicas["b"].prepares = False
    box.operate(c.Drain, "a")
    assert box.advance(10_000).where("box") == ("active", "a", 1)
    assert box.events("release_requested") == []
    box.silence("b").join("c")
    assert box.advance(9000).where("box") == ("active", "c", 2)


def test_the_successors_slot_is_kept_from_newcomers(cell):
    cell.join("a")
    cell.admit("box")
    cell.join("b", capacity=1)
    set_busy(cell, "box", True).operate(c.Drain, "a")
    cell.admit("new")
    assert cell.status("new").reason == "waiting_for_capacity"
    assert set_busy(cell, "box", False).where("box") == ("active", "b", 2)


def test_an_uncordon_calls_the_move_off(box):
    set_busy(box, "box", True).operate(c.Drain, "a")
    box.operate(c.Uncordon, "a")
    assert set_busy(box, "box", False).where("box") == ("active", "a", 1)
    assert (box.status("box").reason, box.replicas["a"].handler_runs["box"].move) == (None, None)


def test_a_release_that_crosses_its_cancellation_is_no_failure(box):
    set_busy(box, "box", True).operate(c.Drain, "a")
    box.replicas["a"].receives = False
    box.operate(c.Uncordon, "a")
    set_busy(box, "box", False).replicas["a"].receives = True
    assert (box.run().where("box")[::2], box.row("box").attempts.failures) == (("active", 2), 0)


def test_a_revocation_does_not_wait_for_a_quiet_moment(box):
    set_busy(box, "box", True).operate(c.Drain, "a")
    box.do(c.Revoke, "box", current=True)
    assert (box.actors("box"), box.where("box")[0]) == ([], "stopped")


def test_a_rebalance_never_cuts_a_session_and_tries_another(cell):
    join = use_pool(cell, rebalance_per_minute=60)
    join("a")
    set_busy(cell.admit_many(2), "s0", True)
    join("b")
    assert [cell.advance(40_000).where(name)[1] for name in ("s0", "s1")] == ["a", "b"]


def test_at_level_1_a_drain_orders_each_release():
    cell = Cell(level=1)
    cell.join("a")
    cell.admit("box")
    cell.join("b")
    assert cell.operate(c.Drain, "a", deadline_ms=1000) == "unknown_format"
    set_busy(cell, "box", True).operate(c.Drain, "a")
    assert cell.where("box") == ("active", "b", 2)
    assert through_a_snapshot(cell).copy() == cell.state.copy()


@pytest.mark.parametrize("surge", [1, 3, 0])
def test_a_deploy_ends_even_with_few_moves(cell, surge):
    for name in "abc":
        cell.join(name)
    cell.admit_many(60)
    new = list("def")
    for name in "abc":
        while new and len(cell.replicas) < 3 + surge:
            cell.join(new.pop(0))
        stop(cell.advance(5000), name)
        if not surge:
            cell.join(new.pop(0))
    assert loads(cell.take_over().advance(leases=2)) == dict.fromkeys("def", 20)
    counted = Counter(cell.row(f"s{number}").epoch - 1 for number in range(60))
    if surge:
        assert counted == {1: 60}
    else:  # twenty must wait on old replicas, and twenty more on new ones for the last to start
        assert (sum(n * count for n, count in counted.items()), max(counted)) == (100, 2)


def test_the_spread_waits_again_after_a_drain_that_outlasts_a_lease(cell):
    for name in "abc":
        cell.join(name)
    cell.admit_many(30).join("d")
    stop(cell, "a")
    for name in "ef":
        cell.join(name)
    busy = next(iter(cell.replicas["b"].handler_runs))
    set_busy(cell, busy, True).operate(c.Drain, "b", deadline_ms=60_000)
    set_busy(cell.advance(leases=2), busy, False).advance(cell.timing.lease_ms // 2)
    assert loads(cell) == {"b": 0, "c": 10, "d": 10, "e": 5, "f": 5}
    assert sorted(loads(cell.advance(leases=1)).values()) == [0, 7, 7, 8, 8]


def test_a_new_replica_alone_moves_nothing(cell):
    cell.join("a")
    cell.admit_many(4).join("b")
    assert loads(cell.advance(leases=2)) == {"a": 4, "b": 0}


@pytest.mark.parametrize(("level", "standing"), [(1, "left"), (2, "dead")])
def test_a_death_notice_frees_the_sessions_at_once_and_a_copy_does_nothing(level, standing):
    cell = Cell(level=level)
    notice = cell.join("a").table.death_notice()
    cell.admit("box")
    cell.silence("a").join("b")
    for _ in range(2):
        cell.put(Lane.REPORTS, notice)
        assert (cell.run().where("box"), cell.replica("a").state) == (("active", "b", 2), standing)


def test_a_recovery_takes_the_slot_that_a_plan_holds(cell):
    for name in "ac":
        cell.join(name, capacity=1)
        cell.admit(f"on-{name}")
    cell.join("b", capacity=1)
    set_busy(cell, "on-a", True).operate(c.Drain, "a")
    cell.silence("c").operate(c.AttestDeath, "c")
    assert [cell.where(name)[:2] for name in ("on-a", "on-c")] == [("active", "a"), ("active", "b")]
