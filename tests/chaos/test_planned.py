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


@pytest.mark.parametrize(("quiet_ms", "found"), [(0, 1), (4000, 1), (10_000, 0)])
@pytest.mark.parametrize(
    "change",
    [
        {"kind": "replica_joined"},
        {"kind": "replica_ended", "standing": "left"},
        {"kind": "session_released", "cause": "drained", "epoch": 1},
    ],
)
def test_sessions_may_spread_during_a_deploy_only_if_it_has_paused(change, quiet_ms, found):
    plans, about = PlanModel(), {"workspace": "w", "sandbox": "box", "replica": "a"}
    spread = {"kind": "move_planned", "cause": "rebalanced", "epoch": 2, "successor": "b"}
    for seq, (at_ms, event) in enumerate([(50_000, change), (50_000 + quiet_ms, spread)]):
        decisions = [{"events": [about | event]}]
        plans.add(SimpleNamespace(seq=seq, landed=5, connected_ms=at_ms, decisions=decisions))
    history = SimpleNamespace(
        deploys=[(0, 9)], lease_s=10, work=[], requests=[], seen_dead=[], final_state=None
    )
    assert len(list(check_plans(history, SimpleNamespace(replicas={}), plans))) == found


def test_a_replica_that_expired_and_joined_again_is_judged_by_its_last_id():
    plans, history = PlanModel(), SimpleNamespace(deploys=[], work=[], requests=[], seen_dead=["a"])
    model = SimpleNamespace(replicas={"old": {"name": "a"}, "new": {"name": "a"}})
    for standing, found in (("dead", 0), ("expired", 1)):
        plans.standing = {"old": "expired", "new": standing}
        assert len(list(check_plans(history, model, plans))) == found
