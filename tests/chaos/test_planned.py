"""The checker's rules for planned moves and reported deaths."""

from types import SimpleNamespace

import pytest

from coordinator.chaos.checker.planned import PlanModel
from coordinator.chaos.checker.planned import check as check_plans


@pytest.mark.parametrize(("asked_before", "is_legal"), [("b", True), ("c", False)])
def test_a_successor_may_have_prepared_for_a_plan_that_was_called_off(asked_before, is_legal):
    plans, session = (
        PlanModel(),
        {"workspace": "w", "sandbox": "box", "epoch": 1, "cause": "drained"},
    )
    first = [{"kind": "move_planned", "successor": asked_before}]
    second = [{"kind": "release_cancelled"}, {"kind": "move_planned", "successor": "b"}]
    for seq, events in enumerate([first, [*second, {"kind": "release_requested"}]]):
        plans.add(SimpleNamespace(seq=seq, decisions=[{"events": [session | e for e in events]}]))
    assert (plans.violations == []) == is_legal


SLOW_DRAIN = [{"kind": "session_reserved", "epoch": 1}, {"kind": "drain_started"}]


def violations_of_a_spread(at_ms, *batches):
    """Check a spread in a deploy with a lease of 10 s, after batches of a time and some events."""
    plans, about = PlanModel(), {"workspace": "w", "sandbox": "box", "replica": "a"}
    spread = {"kind": "move_planned", "cause": "rebalanced", "epoch": 2, "successor": "b"}
    for seq, (ms, events) in enumerate([*batches, (at_ms, [spread])]):
        decisions = [{"events": [about | event for event in events]}]
        plans.add(SimpleNamespace(seq=seq, landed=5, connected_ms=ms, decisions=decisions))
    history = SimpleNamespace(
        deploys=[(0, 9)], lease_s=10, work=[], requests=[], seen_dead=[], final_state=None
    )
    return len(list(check_plans(history, SimpleNamespace(replicas={}), plans)))


@pytest.mark.parametrize(("quiet_ms", "found"), [(0, 1), (4000, 1), (10_000, 0)])
@pytest.mark.parametrize(
    "change",
    [
        {"kind": "replica_ended", "standing": "left"},
        {"kind": "replica_uncordoned"},
        {"kind": "session_released", "cause": "drained", "epoch": 1},
    ],
)
def test_sessions_may_spread_only_some_time_after_a_drain(change, quiet_ms, found):
    assert violations_of_a_spread(50_000 + quiet_ms, (0, SLOW_DRAIN), (50_000, [change])) == found


@pytest.mark.parametrize(("quiet_ms", "found"), [(0, 1), (4000, 1), (10_000, 0)])
def test_sessions_may_spread_only_some_time_after_a_replica_joins(quiet_ms, found):
    joined = 50_000, [{"kind": "replica_joined"}]
    assert violations_of_a_spread(50_000 + quiet_ms, joined) == found


def test_sessions_may_not_spread_while_a_draining_replica_holds_one():
    assert violations_of_a_spread(50_000, (0, SLOW_DRAIN)) == 1


def test_a_replica_that_expired_and_joined_again_is_judged_by_its_last_id():
    plans, history = PlanModel(), SimpleNamespace(deploys=[], work=[], requests=[], seen_dead=["a"])
    model = SimpleNamespace(replicas={"old": {"name": "a"}, "new": {"name": "a"}})
    for standing, found in (("dead", 0), ("expired", 1)):
        plans.standing = {"old": "expired", "new": standing}
        assert len(list(check_plans(history, model, plans))) == found
