"""Declarations, quotas, fair turns, endings and keys."""

import zlib
from collections import Counter

import pytest

from coordinator import Reason, SigningKey
from coordinator.engine.rules.status import pool_status
from coordinator.protocol import commands as c
from coordinator.protocol import tokens
from coordinator.protocol.claims import Certificate
from coordinator.protocol.codec import encode
from coordinator.protocol.declaration import Declaration
from coordinator.protocol.enums import Lane
from tests.engine.rules.test_pools import workspace
from tests.story import KEYS

RIVAL, SPARE = (SigningKey.from_seed(letter * 32) for letter in (b"r", b"s"))
BROKER = {"placement": "broker", "broker": "default", "accept_cross_workspace": True}


def share_a_pool(cell, capacity=100, **quota):
    """Workspaces x and y on replica a. The quota is x's."""
    pool = {**BROKER, "receipts": "waived", "enrolment_keys": [str(SPARE.public)]}
    tenants = {"x": workspace("p", quota=quota), "y": workspace("p")}
    assert cell.apply(pools={"p": pool}, workspaces=tenants).refusal is None
    return capacity and cell.join("a", capacity, pool="p", enrolment=SPARE)


def operate(cell, command):
    return cell.send(command, KEYS.operator)


def test_a_declaration_is_idempotent_and_a_dry_run_shows_the_same_difference(cell):
    declared = {
        "authorities": {"rival": {"keys": [str(RIVAL.public)]}},
        "workspaces": {"default": workspace("default", quota={"sessions": 5})},
    }
    before = cell.state.copy().keys
    planned = cell.apply(dry_run=True, **declared).changes
    assert cell.state.keys == before
    assert cell.apply(**declared).changes == planned
    assert [(x.action, x.kind, x.detail) for x in planned if x.action != "keep"] == [
        ("add", "authority", ""),
        ("change", "workspace", "quota.sessions: none -> 5"),
        ("add", "key", "authority rival"),
    ]
    kinds = [event.kind for event in cell.decisions()[-1].events]
    assert kinds == ["authority_declared", "workspace_declared", "key_added"]
    assert {change.action for change in cell.apply(**declared).changes} == {"keep"}
    assert cell.decisions()[-1].events == ()


@pytest.mark.parametrize(
    ("declared", "path", "why"),
    [
        ({"workspaces": {"w": workspace("absent")}}, "workspaces.w.pool", "not declared"),
        (
            {"workspaces": {"w": workspace("default", "z")}},
            "workspaces.w.authority",
            "not declared",
        ),
        (
            {"workspaces": {"default": workspace("default", "new")}},
            "workspaces.default.authority",
            "cannot change",
        ),
        (
            {"workspaces": {"default": workspace("default", namespace_uid="n")}},
            "workspaces.default.namespace_uid",
            "cannot change",
        ),
        ({"pools": {"default": {"placement": "node"}}}, "pools.default.placement", "cannot change"),
        ({"pools": {"default": {}}}, "pools.default.receipts", "cannot change"),
        ({"api_keys": [str(KEYS.operator.public)]}, "api_keys.0", "already belongs"),
        ({"cell": "other"}, "cell", "this is cell default"),
        ({"prune": True}, "operators", "key that asks"),
    ],
)
def test_one_mistake_applies_nothing(cell, declared, path, why):
    refusal = cell.apply(authorities={"new": {}}, **declared).refusal
    assert (".".join(refusal.path), why in refusal.detail) == (path, True)
    assert list(cell.state.authorities) == ["default"]


@pytest.mark.parametrize(
    "data", [b"junk", zlib.compress(bytes(50_000_000)), zlib.compress(b"\x90")], ids=len
)
def test_a_declaration_that_is_not_one_is_refused(cell, data):
    assert operate(cell, c.Configure(declaration=data)) == Reason.MALFORMED


def test_pruning_removes_for_good_what_the_file_omits(box):
    operators = {"default": {"keys": [str(KEYS.operator.public)]}}
    assert {x.action for x in box.apply(prune=True, operators=operators).changes} == {"remove"}
    assert (box.status("box").phase, box.actors("box")) == ("deleted", [])
    assert "never returns" in box.apply(authorities={"default": {}}).refusal.detail
    assert "never returns" in box.apply(api_keys=[str(KEYS.api.public)]).refusal.detail


def test_two_workspaces_use_one_id_on_one_replica_and_never_meet(cell):
    share_a_pool(cell)
    for name in "xy":
        cell.admit("box", workspace=name, policy=name.encode())
    cell.do(c.Delete, "box", "x")
    assert (cell.where("box", "x")[0], cell.where("box", "y")) == ("deleted", ("active", "a", 1))


def test_a_quota_that_is_left_out_is_kept_until_it_is_unlimited_or_pruned(cell):
    def declare(prune=False, **quota):
        operators = {"default": {"keys": [str(KEYS.operator.public)]}}
        tenants = {"default": workspace("default", quota=quota)}
        reply = cell.apply(
            prune, operators=operators, authorities={"default": {}}, workspaces=tenants
        )
        left = cell.state.workspaces["default"].terms.quota.model_dump(exclude_none=True)
        return left, [(x.action, x.detail) for x in reply.changes if x.kind == "quota"]

    declare(sandboxes=5, sessions=0)
    kept = [("keep", "sandboxes: 5"), ("keep", "sessions: 0")]
    assert declare() == ({"sandboxes": 5, "sessions": 0}, kept)
    assert declare(sessions="unlimited") == ({"sandboxes": 5}, kept[:1])
    assert declare(prune=True) == ({}, [])


def test_the_sandbox_quota_counts_everything_that_is_not_deleted(cell):
    share_a_pool(cell, sandboxes=2)
    cell.admit_many(2, "x").do(c.Revoke, "s0", "x", generation="1")
    assert cell.admit("third", workspace="x") == Reason.QUOTA_EXCEEDED
    assert cell.admit("third", workspace="y") is None
    cell.do(c.Delete, "s0", "x")
    assert cell.admit("third", workspace="x") is None


def test_the_session_quota_makes_sandboxes_wait_and_holds_up_no_neighbour(cell):
    share_a_pool(cell, sessions=2)
    cell.admit_many(4, "x").admit_many(3, "y")
    assert [cell.status(f"s{n}", "x").reason for n in range(4)] == [None, None] + [
        "session_quota"
    ] * 2
    assert cell.replica("a").sessions == 5
    cell.do(c.Suspend, "s0", "x")
    assert [cell.status(name, "x").phase for name in ("s2", "s3")] == ["active", "pending"]
    cell.operate(c.AttestDeath, "a")
    cell.join("b", pool="p", enrolment=SPARE)
    assert [cell.status(name, "x").owner for name in ("s1", "s2", "s3")] == ["b", "b", None]
    cell.apply(workspaces={"x": workspace("p", quota={"sessions": "unlimited"})})
    assert cell.status("s3", "x").phase == "active"


def test_a_flood_over_the_command_rate_costs_no_log_no_memory_and_no_neighbour(cell):
    share_a_pool(cell, commands_per_second=10)
    before = len(cell.state.outcomes), sum(map(len, cell.log))
    cell.admit_many(1000, "x")
    refused = [reply.refusal.reason for reply in cell.replies.values() if reply.refusal]
    assert refused == [Reason.RATE_LIMITED] * 990
    assert len(cell.state.outcomes) - before[0] == 10
    assert sum(map(len, cell.log)) - before[1] < 20_000
    assert cell.admit("box", workspace="y") is None
    assert cell.do(c.Revoke, "s0", "x", generation="1") is None
    assert [cell.advance(100).admit(name, workspace="x") for name in "ab"] == [None, None]
    assert cell.admit("c", workspace="x") == Reason.RATE_LIMITED


def test_workspaces_take_turns(cell):
    share_a_pool(cell, capacity=0)
    cell.admit_many(50, "x").admit_many(50, "y").join("a", 10, pool="p", enrolment=SPARE)
    for number in range(4):
        cell.do(c.Suspend, f"s{number}", "x")
    assert "".join(event.workspace for event in cell.events("session_reserved")) == "xy" * 7


def test_deleting_a_workspace_ends_its_sessions_at_once_and_no_others(cell):
    owner = share_a_pool(cell, capacity=5000)
    cell.admit_many(3000, "x").admit_many(3, "y", prefix="kept").do(c.Suspend, "s0", "x")
    request = cell.request(c.DeleteWorkspace(workspace="x"))
    cell.put(Lane.REVOCATIONS, cell.envelope([request], Lane.REVOCATIONS, KEYS.operator))
    cell.turn()
    owner.act()
    assert cell.state.index.tenants["x"].unfinished, "the rows take several batches"
    assert sorted(name for name in owner.handler_runs if owner.may_act_on(name)) == [
        "kept0",
        "kept1",
        "kept2",
    ]
    cell.take_over().run()
    assert +Counter(cell.state.index.tenants["x"].phases) == {"deleted": 3000}
    assert (cell.replica("a").sessions, cell.status("s0", "x").reason) == (3, "workspace_deleted")
    assert cell.admit("new", workspace="x") == Reason.OUT_OF_SCOPE
    assert "never returns" in cell.apply(workspaces={"x": workspace("p")}).refusal.detail


def test_a_deleted_workspaces_waiting_and_recovering_sandboxes_never_start(cell):
    share_a_pool(cell, capacity=2)
    cell.admit_many(1, "x").admit_many(1, "y").admit_many(2, "x", prefix="t")
    cell.operate(c.AttestDeath, "a")
    request = cell.request(c.DeleteWorkspace(workspace="x"))
    cell.put(Lane.REVOCATIONS, cell.envelope([request], Lane.REVOCATIONS, KEYS.operator))
    cell.join("b", pool="p", enrolment=SPARE)
    assert (cell.replica("b").sessions, cell.status("s0", "y").owner) == (1, "b")


def test_revoking_an_authority_stops_its_sandboxes_and_no_others(box):
    pool = {"receipts": "waived", "enrolment_keys": [str(SPARE.public)]}
    rival = {"rival": {"keys": [str(RIVAL.public)]}}
    box.apply(authorities=rival, pools={"p": pool}, workspaces={"w": workspace("p", "rival")})
    box.join("c", pool="p", enrolment=SPARE)
    box.send(c.Admit(workspace="w", sandbox="theirs", generation="1"), RIVAL)
    assert operate(box, c.RevokeAuthority(authority="rival")) is None
    assert (box.actors("theirs"), box.actors("box")) == ([], ["a"])
    assert box.status("theirs", "w").reason == "authority_revoked"
    restart = c.Restart(workspace="w", sandbox="theirs", generation="2")
    assert box.send(restart, RIVAL) == Reason.KEY_REVOKED
    assert box.apply(workspaces={"w": workspace("p")}).refusal is None
    assert (box.send(restart), box.actors("theirs")) == (None, ["c"])


def test_an_authoritys_key_rotates_with_an_overlap_and_keeps_its_retries(box):
    box.apply(authorities={"default": {"keys": [str(SPARE.public)]}})
    request = box.request(c.Revise(workspace="default", sandbox="box"))
    first = box.deliver(request)
    operate(box, c.RevokeKey(key=KEYS.authority.public.id))
    assert box.deliver(request, key=SPARE) == first
    assert box.deliver(request).refusal.reason == Reason.KEY_REVOKED


@pytest.mark.parametrize("evict", [False, True])
def test_a_revoked_enrolment_key_admits_no_replica_and_may_take_its_own_with_it(box, evict):
    pool = {"receipts": "waived", "enrolment_keys": [str(SPARE.public)]}
    box.apply(pools={"default": pool})
    box.join("new", enrolment=SPARE)
    operate(box, c.RevokeKey(key=KEYS.enrolment.public.id, evict=evict))
    late = box.join("late")
    assert box.advance(16_000).status("box").owner == ("new" if evict else "a")
    assert late.table.refusal.reason == Reason.UNKNOWN_KEY


def test_a_key_revoked_before_it_is_added_is_never_added(cell):
    operate(cell, c.RevokeKey(key=SPARE.public.id))
    assert "never returns" in cell.apply(api_keys=[str(SPARE.public)]).refusal.detail


@pytest.mark.parametrize("key", [KEYS.cell, KEYS.root, KEYS.operator])
def test_the_cell_cannot_be_locked_out(cell, key):
    assert operate(cell, c.RevokeKey(key=key.public.id)) == Reason.KEY_IN_USE


def test_only_a_current_root_certifies_a_cell_key(cell):
    def certify(signer, **claims):
        claims = {
            "cell": "default",
            "incarnation": 0,
            "key": SPARE.public.raw,
            "serial": 1,
            **claims,
        }
        return operate(
            cell, c.AddCertifiedKey(certificate=tokens.issue(signer, Certificate(**claims)))
        )

    assert certify(KEYS.operator) == Reason.BAD_SIGNATURE
    assert certify(KEYS.root, cell="other") == Reason.MISDIRECTED
    assert certify(KEYS.root, serial=0) == Reason.STALE_REVISION
    assert certify(KEYS.root, key=KEYS.api.public.raw) == Reason.KEY_IN_USE
    assert certify(KEYS.root) is None


def test_only_the_api_speaks_for_another_and_only_for_an_authority_that_allows_it(cell):
    def relay(signer, principal):
        request = cell.request(c.Admit(workspace="default", sandbox="box", generation="1"))
        request = request.model_copy(update={"on_behalf_of": principal and principal.public.id})
        refusal = cell.deliver(request, key=signer).refusal
        return refusal and refusal.reason

    for signer, principal in (
        (KEYS.api, None),
        (KEYS.api, KEYS.operator),
        (KEYS.operator, KEYS.authority),
    ):
        assert relay(signer, principal) == Reason.OUT_OF_SCOPE
    assert relay(KEYS.api, KEYS.authority) is None
    asked = cell.decisions()[-1].asked
    assert (asked.key, asked.via) == (KEYS.authority.public.id, KEYS.api.public.id)
    cell.apply(authorities={"default": {"http": False}})
    assert relay(KEYS.api, KEYS.authority) == Reason.OUT_OF_SCOPE


def test_a_workspace_that_is_declared_again_obeys_the_scope_rules(cell):
    cell.apply(authorities={"old": {}}, pools={"p": {}}, workspaces={"w": workspace("p", "old")})
    operate(cell, c.RevokeAuthority(authority="old"))
    assert (
        "serves one workspace" in cell.apply(workspaces={"w": workspace("default")}).refusal.detail
    )


def test_no_declaration_can_outgrow_a_batch(cell):
    def configure(count, prefix):
        workspaces = {
            f"{prefix * 250}{n}": workspace("p", namespace_uid="n" * 256) for n in range(count)
        }
        declared = Declaration(version=1, pools={"p": BROKER}, workspaces=workspaces)
        return cell.request(c.Configure(declaration=zlib.compress(encode(declared))))

    assert cell.deliver(configure(4500, "a"), key=KEYS.operator).refusal.reason == "limit_reached"
    first, second, third = (configure(2000, prefix) for prefix in "bcd")
    for requests in ([first, second], [third]):
        cell.put(Lane.COMMANDS, cell.envelope(requests, key=KEYS.operator))
    assert cell.run().replies[second.digest()].refusal.reason == Reason.RATE_LIMITED
    assert (len(cell.state.workspaces), max(map(len, cell.log)) < 3_200_000) == (4001, True)
    cell.apply()
    assert len(cell.log[-1]) < 1000


def test_sandboxes_that_wait_on_their_own_quota_take_no_room_from_others(cell):
    share_a_pool(cell, capacity=5, sessions=1)
    cell.admit_many(19, "x").admit("box", workspace="y")
    assert pool_status(cell.state, "p").spare == 3
    cell.join("b", 5, pool="p", enrolment=SPARE)
    cell.operate(c.Drain, "a")
    assert cell.replica("a").state == "drained"


def test_the_reason_for_waiting_follows_the_quota(cell):
    share_a_pool(cell, sessions=1)
    cell.admit("odd", workspace="x", protocol=2)
    cell.admit("box", workspace="x")
    assert cell.status("odd", "x").reason == "session_quota"
    cell.do(c.Suspend, "box", "x")
    assert cell.status("odd", "x").reason == "no_compatible_replica"


def test_a_removal_that_came_first_uses_no_quota(cell):
    share_a_pool(cell, sandboxes=1)
    cell.do(c.Revoke, "box", "x", generation="1")
    assert cell.admit("box", "2", workspace="x") is None


def test_a_replicas_or_a_runtimes_key_can_be_revoked_too(box):
    operate(box, c.RevokeKey(key=box.replicas["a"].id))
    assert (box.replica("a").state, box.actors("box")) == ("evicted", [])
    operate(box, c.RevokeKey(key=SPARE.public.id))
    assert box.admit("new", runtime_key=SPARE.public.raw) == Reason.KEY_REVOKED
