"""The five placements, failure budgets and planned work."""

import pytest

from coordinator import Reason, SigningKey
from coordinator.engine.rules.rows import bucket_of
from coordinator.engine.rules.status import pool_status
from coordinator.protocol import commands as c
from tests.engine.rules.test_placement import loads
from tests.story import KEYS

ENROL = SigningKey.from_seed(b"e" * 32)


def workspace(pool, authority="default", **more):
    return {"authority": authority, "namespace_uid": "default", "pool": pool, **more}


def use_pool(cell, bind=True, **terms):
    pools = {"p": {"receipts": "waived", "enrolment_keys": [str(ENROL.public)], **terms}}
    reply = cell.apply(pools=pools, workspaces={"default": workspace("p")} if bind else {})
    assert reply.refusal is None
    return lambda name, capacity=100, **about: cell.join(
        name, capacity, pool="p", enrolment=ENROL, **about
    )


def serves(sandbox):
    return {"serves": {"workspace": "default", "sandbox": sandbox}}


def test_the_workspace_picks_the_pool_and_earlier_sandboxes_stay_where_they_are(box):
    use_pool(box)("new")
    box.admit("later")
    assert (box.status("box").owner, box.status("later").owner) == ("a", "new")


def test_a_dedicated_replica_serves_its_own_sandbox_and_no_other(cell):
    join = use_pool(cell, placement="dedicated")
    join("mine", **serves("box"))
    cell.admit("other")
    assert cell.status("other").reason == "no_local_replica"
    cell.admit("box")
    assert (cell.status("box").owner, cell.replica("mine").capacity) == ("mine", 1)
    join("nameless")
    assert cell.advance(1500).replicas["nameless"].table.refusal.reason == Reason.WRONG_PLACEMENT


@pytest.mark.parametrize("standby", [False, True])
def test_a_second_dedicated_replica_is_a_warm_standby_or_waits_to_join(cell, standby):
    join = use_pool(cell, placement="dedicated", standby=standby)
    join("first", **serves("box"))
    cell.admit("box")
    assert pool_status(cell.state, "p").health == ("degraded" if standby else "ok")
    second = join("second", **serves("box"))
    cell.advance(3000)
    assert (second.id in cell.state.replicas, pool_status(cell.state, "p").health) == (
        standby,
        "ok",
    )
    assert cell.silence("first").advance(15_000).where("box") == ("active", "second", 2)


@pytest.mark.parametrize("fallback", [False, True])
def test_a_per_node_pool_goes_remote_only_if_told_to(cell, fallback):
    join = use_pool(cell, placement="node", remote_fallback=fallback)
    join("one", node="n1")
    join("two", node="n2")
    assert cell.admit("nowhere") == Reason.WRONG_PLACEMENT
    for name in "xyz":
        cell.admit(name, node="n1")
    assert loads(cell) == {"one": 3, "two": 0}
    cell.do(c.Suspend, "z")
    cell.do(c.Resume, "z", node="n2")
    assert cell.status("z").owner == "two"
    cell.operate(c.AttestDeath, "one")
    status = cell.status("x")
    assert (status.owner, status.reason) == (
        ("two", None) if fallback else (None, "no_local_replica")
    )


MIXING = {"accept_cross_workspace": True}


@pytest.mark.parametrize(
    ("terms", "second", "objection"),
    [
        ({"placement": "workspace", **MIXING}, "default", "serves one workspace"),
        ({"placement": "node"}, "default", "accept_cross_workspace"),
        ({"placement": "node", **MIXING}, "west", None),
        ({"placement": "dedicated"}, "west", None),
        ({"placement": "gateway-group", "group": "east"}, "east", "accept_cross_workspace"),
        ({"placement": "gateway-group", "group": "east", **MIXING}, "east", None),
        ({"placement": "gateway-group", "group": "east", **MIXING}, "west", "only gateway group"),
        ({"placement": "broker", "broker": "default", **MIXING}, "default", None),
        ({"placement": "broker", "broker": "default", **MIXING}, "east", "only broker"),
    ],
)
def test_each_placement_has_its_scope(cell, terms, second, objection):
    refusal = cell.apply(
        authorities={"default": {"group": "east"}, "east": {"group": "east"}, "west": {}},
        pools={"p": terms},
        workspaces={"one": workspace("p"), "two": workspace("p", second)},
    ).refusal
    if objection is None:
        assert refusal is None
    else:
        assert objection in refusal.detail
        assert refusal.path == ("workspaces", "two", "pool")


def test_a_pool_is_not_given_to_another_tenant_while_the_first_still_runs_there(box):
    use_pool(box)
    taking_over = {"workspaces": {"next": workspace("default")}}
    assert "serves one workspace" in box.apply(**taking_over).refusal.detail
    box.do(c.Delete, "box")
    assert box.apply(**taking_over).refusal is None


@pytest.mark.parametrize("when_short", ["refuse", "degrade"])
def test_a_pool_keeps_room_for_its_failure_budget_or_says_that_it_cannot(cell, when_short):
    join = use_pool(cell, failure_budget=1, when_short=when_short)
    for name, capacity in (("large", 5), ("b", 2), ("c", 2)):
        join(name, capacity)
    status = pool_status(cell.admit_many(4).state, "p")
    assert (status.health, status.spare) == ("ok", 0)
    assert cell.admit("one-more") == (Reason.NO_CAPACITY if when_short == "refuse" else None)
    assert pool_status(cell.state, "p").health == ("ok" if when_short == "refuse" else "degraded")
    cell.operate(c.AttestDeath, "large")
    assert pool_status(cell.state, "p").health == "degraded"
    assert loads(cell) == {"large": 0, "b": 2, "c": 2}


def test_a_cordoned_replica_keeps_its_sessions_and_gets_no_more(box):
    box.operate(c.Cordon, "a")
    assert (loads(box.admit_many(3)), box.replica("a").state) == ({"a": 1, "b": 3}, "cordoned")
    box.operate(c.Uncordon, "a")
    assert loads(box.admit_many(2, prefix="t")) == {"a": 3, "b": 3}


def test_a_drain_never_has_more_than_its_batch_between_owners(cell):
    cell.join("a")
    cell.admit_many(40).join("b")
    most = 0

    def watch():
        nonlocal most
        most = max(most, sum(not cell.actors(f"s{number}") for number in range(40)))

    cell.watch = watch
    cell.replicas["b"].activates = False
    cell.operate(c.Drain, "a", batch=5)
    assert (most, loads(cell)) == (5, {"a": 35, "b": 5})
    cell.replicas["b"].activates = True
    assert loads(cell.advance(4000)) == {"a": 0, "b": 40}
    assert most <= 10  # one batch is told to begin as the next is told to drop


def test_a_forced_drain_lets_go_at_its_deadline_with_nowhere_to_go(cell):
    cell.join("a")
    cell.admit_many(3).operate(c.Drain, "a", force_after_ms=5000)
    assert loads(cell.advance(4000)) == {"a": 3}
    assert loads(cell.advance(2000)) == {"a": 0}
    assert cell.status("s0").recovering


@pytest.mark.parametrize(("per_minute", "moved"), [(0, [0, 0]), (6, [3, 5])])
def test_healthy_sessions_stay_put_unless_the_pool_rebalances_at_its_rate(cell, per_minute, moved):
    join = use_pool(cell, rebalance_per_minute=per_minute)
    join("a")
    cell.admit_many(11)
    join("b")
    assert [loads(cell.advance(ms))["b"] for ms in (25_000, 120_000)] == moved
    assert len(cell.events("session_released")) == moved[1]


def canary(cell, pool, percent=0):
    return cell.send(c.SetCanary(workspace="default", pool=pool, percent=percent), KEYS.operator)


def test_a_canary_moves_its_share_as_new_generations_and_rolls_back_only_with_room(cell):
    cell.join("old", capacity=40)
    join = use_pool(cell, bind=False)
    names = [f"s{number}" for number in range(40)]
    chosen = [name for name in names if bucket_of(name) < 25]
    cell.admit_many(40).do(c.Suspend, chosen[0])
    assert canary(cell, "p", 25) == Reason.NO_CAPACITY
    join("new")
    assert canary(cell, "p", 25) is None
    for name in names:
        assert cell.do(c.Migrate, name, generation="2") is None
    moved = [n for n in names if (cell.status(n).pool, cell.status(n).generation) == ("p", "2")]
    assert (moved, cell.status(chosen[0]).phase) == (chosen, "suspended")
    assert loads(cell) == {"old": 40 - len(chosen), "new": len(chosen) - 1}
    assert cell.do(c.Restart, chosen[1], generation="1") == Reason.GENERATION_RETIRED

    cell.operate(c.Cordon, "old")
    assert canary(cell, None) == Reason.NO_CAPACITY
    cell.operate(c.Uncordon, "old")
    assert canary(cell, None) is None
    cell.operate(c.Cordon, "old")
    assert cell.do(c.Migrate, chosen[1], generation="3") == Reason.NO_CAPACITY
    assert cell.status(chosen[1]).phase == "active"
    cell.operate(c.Uncordon, "old")
    for name in names:
        cell.do(c.Migrate, name, generation="3")
    assert loads(cell) == {"old": 39, "new": 0}


def test_a_canary_obeys_the_pools_scope_and_ends_when_its_pool_is_declared(cell):
    use_pool(cell, bind=False)
    cell.apply(pools={"theirs": {}}, workspaces={"other": workspace("theirs")})
    assert canary(cell, "theirs", 10) == Reason.WRONG_PLACEMENT
    assert canary(cell, "absent", 10) == Reason.UNKNOWN_NAME
    canary(cell, "p", 100)
    cell.apply(workspaces={"default": workspace("p")})
    assert cell.state.workspaces["default"].canary_pool is None


@pytest.mark.parametrize("rival", ["another protocol", "another node", "a newcomer"])
def test_a_drain_promises_each_free_slot_to_one_session(cell, rival):
    join = use_pool(cell, placement="node", remote_fallback=True)
    old = join("old", node="n1", protocols=(1, 2))
    cell.admit("x", node="n1")
    cell.admit("y", node="n2" if rival == "another node" else "n1", protocol=1 + ("prot" in rival))
    join("new", 1, node="n3", protocols=(1, 2))
    old.receives = False
    cell.operate(c.Drain, "old")
    if rival == "a newcomer":
        cell.admit("z", node="n3")
    old.receives = True
    cell.advance(leases=4)
    assert {cell.where(name)[:2] for name in "xy"} == {("active", "old"), ("active", "new")}
