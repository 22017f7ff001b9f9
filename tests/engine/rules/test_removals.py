"""Revoking the current generation in one step, and the limits on what a tenant can store."""

import pytest

from coordinator.engine.rules import quotas
from coordinator.protocol import commands as c
from coordinator.protocol.enums import Lane
from tests.engine.log.test_snapshot import through_a_snapshot
from tests.story import NAME


def set_quota(cell, **quota):
    workspace = {"authority": "default", "namespace_uid": "default", "pool": "default"}
    assert cell.apply(workspaces={NAME: {**workspace, "quota": quota}}).refusal is None


def revocation(cell, sandbox="box"):
    return cell.request(c.Revoke(workspace=NAME, sandbox=sandbox, current=True))


def test_the_current_generation_is_revoked_in_one_step_past_the_rate_limit(box):
    set_quota(box, commands_per_second=1)
    assert [box.do(c.Inspect, "box") for _ in range(2)] == [None, "rate_limited"]
    sent = len(box.topics[Lane.COMMANDS])
    assert box.deliver(revocation(box), Lane.REVOCATIONS).sandbox.generation == "1"
    assert (box.where("box")[0], len(box.topics[Lane.COMMANDS])) == ("stopped", sent)


@pytest.mark.parametrize("already_stopped", [False, True])
def test_a_repeat_spares_a_later_generation_however_late_it_comes(box, already_stopped):
    if already_stopped:
        box.do(c.Revoke, "box", generation="1")
    box.deliver(request := revocation(box), Lane.REVOCATIONS)
    box.do(c.Restart, "box", generation="2")
    assert through_a_snapshot(box).copy() == box.state.copy()
    box.take_over().advance(leases=8)
    status = box.deliver(request, Lane.REVOCATIONS).sandbox
    assert (status.generation, status.phase) == ("2", "active")
    assert box.deliver(revocation(box), Lane.REVOCATIONS).sandbox.reason == "revoked"


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        (c.Revoke(workspace=NAME, sandbox="new", current=True), "unknown_sandbox"),
        (c.Delete(workspace=NAME, sandbox="new", if_admitted=True), "unknown_sandbox"),
        (
            c.Revoke(workspace=NAME, sandbox="box", generation="2", if_admitted=True),
            "wrong_generation",
        ),
    ],
)
def test_a_removal_whose_condition_failed_stays_refused(box, command, reason):
    request = box.request(command)
    assert box.deliver(request, Lane.REVOCATIONS).refusal.reason == reason
    assert (box.admit("new"), box.do(c.Restart, "box", generation="2")) == (None, None)
    assert box.deliver(request, Lane.REVOCATIONS).refusal.reason == reason
    assert (box.where("new")[0], box.where("box")[0]) == ("active", "active")


def test_a_revocation_must_name_one_generation():
    for fields in ({}, {"generation": "1", "current": True}):
        with pytest.raises(ValueError, match="either this or `current`"):
            c.Revoke(workspace=NAME, sandbox="box", **fields)


def test_removals_of_what_was_never_admitted_are_limited_by_default(box, monkeypatch):
    monkeypatch.setattr(quotas, "DEFAULT_UNSEEN_REMOVALS", 3)
    unseen = [
        lambda n: box.do(c.Delete, f"never-{n}"),
        lambda n: box.do(c.Revoke, f"not-yet-{n}", generation="1"),
        lambda n: box.do(c.Revoke, "box", generation=f"g{n}"),
    ]
    assert [remove(1) for remove in unseen] == [None] * 3
    before = box.state.copy()
    assert [remove(2) for remove in unseen] == ["quota_exceeded"] * 3
    assert box.do(c.Revoke, "typo", current=True) == "unknown_sandbox"
    assert (box.state.sandboxes, box.state.tombstones) == (before.sandboxes, before.tombstones)
    assert [remove(1) for remove in unseen] == [None] * 3

    assert box.do(c.Revoke, "box", current=True) is None
    assert (box.do(c.Delete, "box"), box.do(c.Delete, "not-yet-1")) == (None, None)
    set_quota(box, unseen_removals="unlimited")
    assert unseen[0](2) is None


def test_a_workspaces_distinct_policies_are_limited_by_default(box, monkeypatch):
    monkeypatch.setattr(quotas, "DEFAULT_POLICY_BYTES", 25)
    first, second, third = b"1" * 10, b"2" * 10, b"3" * 10
    assert [box.admit(n, policy=p) for n, p in zip("xyz", (first, first, second), strict=True)] == [
        None
    ] * 3
    assert box.admit("more", policy=third) == "quota_exceeded"
    assert box.do(c.Revise, "x", policy=third) == "quota_exceeded"
    assert box.do(c.Revise, "z", policy=third) is None  # it frees what it replaces
    assert (box.admit("more", policy=second), box.do(c.Delete, "z")) == ("quota_exceeded", None)
    assert box.admit("more", policy=second) is None
    set_quota(box, policy_bytes=1)
    assert box.do(c.Revise, "more", policy=b"less") is None
    assert box.do(c.Revise, "x", auth_epoch=1) is None
