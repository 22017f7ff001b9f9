"""What the leader makes of messages that reach it through Redis."""

from random import Random

import pytest

from coordinator.chaos.forgeries import forge
from coordinator.engine.leader import pushes
from coordinator.protocol import commands as c
from coordinator.protocol.enums import Lane
from coordinator.protocol.reports import Heartbeat, Reports
from tests.engine.rules.test_removals import set_quota
from tests.story import NAME


def pushed(cell, kind, number, **fields):
    request = cell.request(kind(workspace=NAME, sandbox="box", **fields))
    return request, cell.push_commands([request], number)


def refusal(cell, request, data):
    assert cell.leader.pushes.receive(data) == "queued"
    reply = cell.run().replies.pop(request.digest())
    return reply.refusal and reply.refusal.reason


def test_a_command_that_comes_by_both_routes_applies_once(box):
    request, data = pushed(box, c.Suspend, 1)
    assert (refusal(box, request, data), box.where("box")) == (None, ("suspended", None, 1))
    box.do(c.Resume, "box")
    assert box.deliver(request).refusal is None
    assert (box.status("box").phase, len(box.events("sandbox_suspended"))) == ("active", 1)


def test_a_push_that_was_refused_for_its_rate_cannot_be_replayed_later(box):
    set_quota(box, commands_per_second=1)
    box.do(c.Inspect, "box")
    request, data = pushed(box, c.Suspend, 1)
    assert refusal(box, request, data) == "rate_limited"
    assert box.advance(5000).leader.pushes.receive(data) == "repeat"
    assert box.take_over().leader.pushes.receive(data) == "unknown_ticket"
    pushed(box, c.Inspect, 1)  # the new leader gives the same sender another ticket
    assert box.leader.pushes.receive(data) == "unknown_ticket"
    assert box.advance(5000).status("box").phase == "active"


@pytest.mark.parametrize(
    ("kind", "fields"), [(c.Revoke, {"generation": "1"}), (c.Delete, {}), (c.Revise, {})]
)
def test_what_a_recovery_reads_from_a_lane_is_refused_as_a_push(box, kind, fields):
    before = box.status("box")
    assert refusal(box, *pushed(box, kind, 1, **fields)) == "misdirected"
    assert box.status("box") == before


def test_a_pushed_heartbeat_earns_no_lease(box):
    fake, renewals = box.replicas["a"], len(box.advance(3000).events("leases_renewed"))
    beat = Heartbeat(number=10**6, applied=2, leased=True)
    data = box.push(Reports(ownership_partition=0, reports=(beat,)), 1, fake.table.key, None)
    assert box.leader.pushes.receive(data) == "queued"
    assert len(box.run().events("leases_renewed")) == renewals


def test_no_forgery_is_queued_and_one_bad_signature_voids_its_ticket(box):
    random, outcomes = Random(0), set()
    for number in range(1, 200):
        _, data = pushed(box, c.Suspend, number)
        outcomes.add(outcome := box.leader.pushes.receive(forge(data, random)))
        if outcome == "bad_signature":
            assert box.leader.pushes.receive(data) == "unknown_ticket"
    assert outcomes == {"malformed", "unknown_ticket", "bad_signature"}


def test_a_flood_fills_a_bounded_queue_and_the_lane_goes_first(box, monkeypatch):
    monkeypatch.setattr(pushes, "MAX_QUEUED_PUSHES", 3)
    outcomes = [box.leader.pushes.receive(pushed(box, c.Suspend, n)[1]) for n in range(1, 6)]
    assert outcomes == ["queued"] * 3 + ["full"] * 2
    box.put(Lane.COMMANDS, box.envelope([box.request(c.Resume(workspace=NAME, sandbox="box"))]))
    assert (box.run().status("box").phase, box.leader.pushes.queued_bytes) == ("suspended", 0)


def test_the_least_recently_used_ticket_is_dropped(box, monkeypatch):
    monkeypatch.setattr(pushes, "MAX_TICKETS", 2)
    _, data = pushed(box, c.Suspend, 1)
    for client in (b"x", b"y"):
        box.leader.pushes.ticket_for((bytes(32), client))
    assert box.leader.pushes.receive(data) == "unknown_ticket"
