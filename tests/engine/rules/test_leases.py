import pytest

from coordinator import Reason
from coordinator.protocol import reports as r
from coordinator.protocol.commands import AttestDeath, Evict, Resume, Revise, Revoke, Suspend
from coordinator.protocol.enums import Lane
from coordinator.protocol.timing import Timing
from tests.story import KEYS

SESSION = {"workspace": "default", "sandbox": "box", "epoch": 1}


def never_two(cell):
    def watch():
        assert len(cell.actors("box")) <= 1

    cell.watch = watch


def test_a_missed_heartbeat_proves_nothing(box):
    box.silence("a").advance(12_000)
    assert box.where("box") == ("active", "a", 1)
    assert box.replica("a").state == "silent"


@pytest.mark.parametrize("dropped", ["sends", "receives"])
@pytest.mark.parametrize("rate", [1.0, 0.991])
def test_a_replica_whose_renewals_vanish_stops_before_any_takeover(box, dropped, rate):
    slow = box.replicas["a"]
    slow.rate = rate
    never_two(box.advance(leases=1))
    setattr(slow, dropped, False)
    assert box.advance(box.timing.drift_ms - 1, leases=1).actors("box") == []
    assert box.status("box").owner == "a"
    assert box.advance(leases=2).where("box") == ("active", "b", 2)


def test_a_lease_counts_from_the_heartbeat_and_not_from_its_arrival(box):
    late = box.replicas["a"]
    late.receives = False
    box.advance(1500)
    late.sends = False
    box.advance(12_000)
    late.receives = True
    assert box.run().actors("box") == ["a"]
    late.receives = False
    never_two(box)
    assert box.advance(3000).actors("box") == ["b"]


def test_a_grant_delayed_past_its_recipients_lease_is_never_acted_on(cell):
    late = cell.join("a")
    cell.silence("a").admit("box")
    cell.join("b")
    cell.advance(leases=2)
    for post in late.inbox[:1]:
        late.read(post.data)
    assert late.table.applied == 1
    assert not late.table.changed
    assert cell.actors("box") == ["b"]


def test_leases_without_their_directives_cannot_outlast_a_revocation(box):
    owner = box.replicas["a"]
    owner.receives = False
    box.do(Revoke, "box", generation="1")
    for _ in range(28):
        box.advance(500)
        for post in [post for post in owner.inbox if post.last_directive is None]:
            owner.read(post.data)
    assert box.actors("box") == []
    assert box.advance(500).status("box").phase == "stopped"


def test_lost_directives_are_sent_again(box):
    owner = box.replicas["a"]
    owner.receives = False
    box.do(Suspend, "box")
    owner.inbox.clear()
    owner.receives = True
    assert box.advance(3000).status("box").phase == "suspended"


def test_directives_apply_in_order_whatever_order_they_come_in(box):
    owner = box.replicas["a"]
    owner.receives = False
    box.do(Revise, "box")
    box.do(Suspend, "box")
    owner.inbox = owner.inbox[::-1] * 2
    owner.receives = True
    assert box.run().status("box").phase == "suspended"


@pytest.mark.parametrize(
    "report",
    [r.Release(**SESSION), r.Activate(**SESSION), r.Acknowledge(**SESSION, revision=2)],
    ids=lambda report: report.kind,
)
@pytest.mark.parametrize("reason", [Reason.STALE_EPOCH, Reason.REPLICA_ENDED])
def test_the_previous_owner_is_refused_and_audited(box, report, reason):
    if reason is Reason.STALE_EPOCH:
        box.do(Suspend, "box")
        box.do(Resume, "box")
    else:
        box.silence("a").advance(leases=2)
    before = box.row("box")
    box.replicas["a"].send(report)
    last = box.run().decisions()[-1]
    assert (last.asked.kind, last.asked.replica) == (report.kind, box.replicas["a"].id)
    assert last.refusal.reason == reason
    assert (box.row("box"), box.actors("box")) == (before, ["b"])


def test_a_replica_cannot_report_on_anothers_session(box):
    box.replicas["b"].send(r.Release(**SESSION, runtime_gone=True))
    assert box.run().where("box") == ("active", "a", 1)


def test_replaying_a_dead_replicas_join_and_heartbeats_leaves_it_dead(box):
    box.silence("a").advance(leases=2).take_over()
    for data in box.replicas["a"].said:
        box.put(Lane.REPORTS, data)
    box.replicas["a"].send(r.Heartbeat(number=10**6, applied=0, leased=True))
    assert box.run().replica("a").state == "expired"
    assert len(box.events("replica_joined")) == 2


def test_an_id_stays_dead_after_its_row_is_no_longer_listed(box, monkeypatch):
    monkeypatch.setattr("coordinator.engine.rules.state.ENDED_REPLICAS_LISTED", 0)
    box.silence("a").advance(leases=2)
    dead = box.replicas["a"]
    assert dead.id not in box.state.replicas
    box.put(Lane.REPORTS, dead.said[0])
    assert dead.id not in box.run().state.replicas
    assert box.operate(Evict, "a") is None
    assert box.replay().state.copy() == box.state.copy()
    monkeypatch.undo()
    box.take_over()


def test_replayed_heartbeats_do_not_extend_a_lease(box):
    box.silence("a")
    for _ in range(16):
        box.put(Lane.REPORTS, box.replicas["a"].said[-1])
        box.advance(1000)
    assert box.where("box") == ("active", "b", 2)


def test_an_evicted_replicas_sessions_wait_for_its_lease(box):
    never_two(box.silence("a"))
    box.operate(Evict, "a")
    box.replicas["a"].send(r.Release(**SESSION))
    assert box.advance(13_000).where("box") == ("releasing", "a", 1)
    assert box.advance(1500).where("box") == ("active", "b", 2)


@pytest.mark.parametrize("evicted_first", [False, True])
def test_an_attested_death_moves_sessions_at_once(box, evicted_first):
    box.silence("a")
    if evicted_first:
        box.operate(Evict, "a")
    box.operate(AttestDeath, "a")
    assert (box.where("box"), box.replica("a").state) == (("active", "b", 2), "dead")


def test_a_clean_leave_hands_over_at_once(box):
    never_two(box)
    box.replicas["a"].table.leave(box.replicas["a"].now)
    assert (box.run().where("box"), box.replica("a").state) == (("active", "b", 2), "left")


def test_a_leader_that_was_disconnected_expires_nobody(box):
    box.disconnected = True
    assert box.advance(leases=3).actors("box") == []
    box.disconnected = False
    assert box.advance(leases=2).where("box") == ("active", "a", 1)
    assert box.actors("box") == ["a"]


def test_a_recovery_limit_pauses_while_the_leader_is_disconnected(cell):
    cell.limit_recovery(30_000)
    cell.join("a")
    cell.admit("box")
    cell.silence("a").advance(15_000)
    cell.disconnected = True
    cell.advance(leases=5)
    cell.disconnected = False
    cell.join("b")
    assert cell.where("box") == ("active", "b", 2)


def test_a_run_of_worker_restarts_cannot_keep_a_dead_replica_alive(box):
    box.silence("a")
    for _ in range(4):
        box.take_over().advance(5000)
    assert box.where("box") == ("active", "b", 2)


def test_a_shorter_lease_waits_for_the_longer_one(box):
    box.timing = Timing(lease_ms=2000)
    never_two(box.take_over().advance(1000).silence("a"))
    assert box.advance(10_000).where("box") == ("active", "a", 1)
    assert box.advance(5000).where("box") == ("active", "b", 2)


def test_a_generation_stops_at_a_recovery_limit_that_was_set(box):
    box.limit_recovery(30_000)
    box.replicas["b"].activates = False
    box.silence("a").advance(28_000)
    assert box.status("box").phase in ("pending", "reserved")
    assert box.status("box").epoch > 3
    status = box.advance(3000).status("box")
    assert (status.phase, status.reason) == ("stopped", "recovery_failed")
    assert box.replica("b").sessions == 0


def test_suspending_a_sandbox_in_recovery_ends_its_limit(cell):
    cell.limit_recovery(30_000)
    cell.join("a")
    cell.admit("box")
    cell.silence("a").advance(20_000).do(Suspend, "box")
    cell.do(Resume, "box")
    cell.advance(leases=5).join("b")
    assert cell.where("box") == ("active", "b", 2)


def test_a_runtime_reported_gone_stops_its_generation(box):
    owner = box.replicas["a"]
    owner.table.hand_back(owner.handler_runs["box"], owner.now, runtime_gone=True)
    assert (box.run().status("box").phase, box.status("box").reason) == ("stopped", "runtime_gone")


@pytest.mark.parametrize(
    ("options", "reason"),
    [({"pool": "other"}, Reason.OUT_OF_SCOPE), ({"enrolment": KEYS.authority}, Reason.UNKNOWN_KEY)],
)
def test_a_replica_joins_only_the_pool_that_its_enrolment_key_names(cell, options, reason):
    assert cell.join("a", **options).table.refusal.reason == reason
    assert cell.state.replicas == {}


def test_an_enrolment_cannot_be_borrowed(cell):
    lender, borrower = cell.join("a"), cell.join("b", pool="other")
    borrower.send(lender.table._join)
    assert list(cell.run().state.replicas) == [lender.id]


def test_a_handler_that_hangs_while_attaching_again_loses_the_session(box):
    box.disconnected, box.replicas["a"].activates = True, False
    box.advance(leases=2).disconnected = False
    assert box.advance(3000, leases=1).where("box") == ("active", "b", 2)


def test_a_replica_that_claims_directives_it_was_never_sent_is_not_renewed(box):
    box.silence("a")
    for number in range(100, 116):
        box.replicas["a"].send(r.Heartbeat(number=number, applied=2**50, leased=True))
        box.advance(1000)
    assert box.replica("a").state == "expired"
