import sys

from coordinator.engine.rules.placement import MAX_RESERVED
from coordinator.protocol.commands import AttestDeath, Drain, Resume, Suspend
from coordinator.protocol.enums import Lane
from tests.story import Cell


def loads(cell):
    return {name: cell.replica(name).sessions for name in cell.replicas}


def test_load_is_spread_in_proportion_to_capacity(cell):
    cell.join("small", capacity=10)
    cell.join("large", capacity=30)
    assert loads(cell.admit_many(20)) == {"small": 5, "large": 15}


def test_capacity_is_never_exceeded_and_waiters_are_served_in_order(cell):
    cell.join("a", capacity=2)
    cell.admit_many(4)
    assert [cell.status(f"s{n}").phase for n in range(4)] == ["active"] * 2 + ["pending"] * 2
    cell.do(Suspend, "s0")
    assert (cell.status("s2").phase, cell.status("s3").phase) == ("active", "pending")


def test_a_burst_is_spread_evenly(cell):
    for name in "abc":
        cell.join(name, capacity=400)
    assert sorted(loads(cell.admit_many(1000)).values()) == [333, 333, 334]


def test_a_replica_is_not_handed_more_than_it_can_activate_in_time(cell):
    cell.join("a", capacity=1000).activates = False
    assert loads(cell.admit_many(600)) == {"a": MAX_RESERVED}


def test_a_stalled_replica_does_not_hold_up_its_pool(cell):
    cell.join("stuck", capacity=5000).activates = False
    cell.join("good", capacity=5000)
    cell.admit_many(1500).advance(12_000)
    assert loads(cell) == {"stuck": 0, "good": 1500}


def test_a_grant_that_times_out_goes_elsewhere(cell):
    cell.join("a").activates = False
    cell.admit("box")
    cell.join("b")
    assert cell.advance(3000).where("box") == ("active", "b", 2)


def test_repeated_failures_back_off_and_say_why(cell):
    cell.join("a").activates = False
    cell.admit("box")
    cell.advance(120_000)
    while cell.status("box").phase != "pending":
        cell.advance(750)
    assert cell.status("box").reason == "activation_timed_out"
    assert cell.status("box").epoch < 15


def test_a_silent_replica_gets_nothing_new(cell):
    cell.join("a")
    cell.join("b")
    assert loads(cell.silence("a").advance(5000).admit_many(4)) == {"a": 0, "b": 4}


def test_recovery_goes_before_new_admissions(cell):
    cell.join("a", capacity=1)
    cell.admit("old")
    cell.admit("new")
    cell.operate(AttestDeath, "a")
    cell.join("b", capacity=1)
    assert (cell.status("old").phase, cell.status("new").phase) == ("active", "pending")


def test_a_drain_moves_only_what_has_somewhere_to_go(cell):
    cell.join("a")
    cell.admit_many(5).join("b", capacity=3)
    cell.operate(Drain, "a")
    assert loads(cell.advance(leases=3)) == {"a": 2, "b": 3}
    assert all(cell.status(f"s{n}").phase == "active" for n in range(5))
    cell.join("c")
    assert (loads(cell), cell.replica("a").state) == ({"a": 0, "b": 3, "c": 2}, "drained")


def test_no_step_scans_the_sandboxes():
    """Counts the lines that run, so it does not depend on the machine's speed."""

    def lines_run(population):
        cell = Cell()
        cell.join("a", capacity=population)
        cell.admit_many(population).advance(3000)
        lines = 0

        def trace(frame, event, argument):
            nonlocal lines
            lines += event == "line"
            return trace if "coordinator" in frame.f_code.co_filename else None

        previous = sys.gettrace()
        sys.settrace(trace)
        try:
            cell.do(Suspend, "s1")
            cell.do(Resume, "s1")
            cell.admit("waits")
            cell.advance(3000)
        finally:
            sys.settrace(previous)
        return lines

    assert lines_run(3000) < 1.05 * lines_run(30)


def test_replicas_that_activate_nothing_do_not_get_every_retry(box):
    box.admit("other")
    for name in ("bad", "worse"):
        box.join(name).activates = False
    box.operate(AttestDeath, "a")
    assert box.advance(9000).where("box")[:2] == ("active", "b")


def test_a_thousand_resumes_at_once_are_spread_evenly_within_capacity(cell):
    cell.admit_many(1000)

    def send_all(kind):
        commands = [kind(workspace="default", sandbox=f"s{number}") for number in range(1000)]
        for start in range(0, 1000, 250):
            cell.put(Lane.COMMANDS, cell.envelope(map(cell.request, commands[start : start + 250])))
        cell.run()

    def within_capacity():
        assert max(loads(cell).values()) <= 340

    send_all(Suspend)
    for name in "abc":
        cell.join(name, capacity=340)
    cell.watch = within_capacity
    send_all(Resume)
    assert sorted(loads(cell).values()) == [333, 333, 334]


def test_reported_load_steers_new_sessions_and_moves_none(cell):
    busy = cell.join("busy")
    cell.admit_many(2).join("calm", capacity=10)
    busy.table.load = 55
    assert loads(cell.advance(1500).admit_many(6, prefix="t")) == {"busy": 2, "calm": 6}
    busy.table.load = 100
    assert loads(cell.advance(1500).admit_many(6, prefix="u")) == {"busy": 2, "calm": 10}
    busy.table.load = 99
    assert loads(cell.advance(1500)) == {"busy": 4, "calm": 10}


def test_a_sandbox_goes_only_to_a_replica_that_speaks_its_protocol_and_says_why_it_waits(cell):
    cell.admit("box", protocol=2)
    assert cell.status("box").reason == "no_replicas"
    cell.join("old")
    assert cell.status("box").reason == "no_compatible_replica"
    cell.join("new", capacity=1, protocols=(1, 2))
    cell.admit("second", protocol=2)
    assert (cell.status("box").owner, cell.status("second").reason) == (
        "new",
        "waiting_for_capacity",
    )


def test_a_workspace_is_spread_over_failure_domains(cell):
    for name in ("a1", "a2", "a3", "b1"):
        cell.join(name, capacity=1000, domain=name[0])
    assert loads(cell.admit_many(12)) == {"a1": 2, "a2": 2, "a3": 2, "b1": 6}
