"""Outage grace, and the verifier that never grants it."""

import asyncio

import pytest
from msgspec.structs import replace

from coordinator import Fenced, Unavailable, Verifier
from coordinator.replay.follower import Follower
from coordinator.testing import MemoryCell
from coordinator.testing.servers import MemoryTransport
from coordinator.transport.ports import Topic
from tests.sdk.test_authority import after
from tests.sdk.test_fence import KEY, Attaching


@pytest.fixture
async def cell(tmp_path):
    async with MemoryCell(receipts=True) as cell:
        (tmp_path / "c.yaml").write_text("version: 1\npools: {default: {outage_grace_ms: 60000}}")
        await cell.operator.apply(tmp_path / "c.yaml")
        yield cell


@pytest.fixture
async def handler(cell):
    handler = Attaching()
    handler.fence = cell.fence(KEY, "box")
    handler.replica = await cell.add_replica("a", handler)
    await cell.authority.admit("box", runtime_key=KEY.public)
    await cell.settle()
    return handler


@pytest.mark.parametrize(("outage", "interrupted"), [(70, False), (75, True)])
async def test_sessions_outlast_an_outage_by_the_grace_and_no_more(
    cell, handler, outage, interrupted
):
    for link in cell._links.values():
        link.cut()
    await cell.advance(outage)
    assert (handler.usable() == [], handler.replica.ready) == (interrupted, False)
    for link in cell._links.values():
        link.heal()
    await cell.advance(20)
    assert (handler.usable(), len(handler.sessions)) == ([("box", 1)], 1 + interrupted)


async def test_a_session_that_was_not_yet_active_gets_no_grace(cell, handler):
    handler.attach = lambda _: asyncio.Event().wait()
    await cell.authority.admit("new", runtime_key=KEY.public)
    await cell.settle()
    cell.isolate(handler.replica)
    await cell.advance(14.1)
    assert [session.sandbox for session in handler.cancelled] == ["new"]


async def test_during_grace_a_takeover_rests_on_the_fence(cell, handler):
    cell.isolate(handler.replica)
    await cell.add_replica("b", handler)
    await cell.advance(15)
    assert handler.usable() == [("box", 1), ("box", 2)]
    with pytest.raises(Fenced, match="shut out"):
        handler.fence.check(1)
    cell.heal(handler.replica)
    await cell.advance(1)
    assert handler.usable() == [("box", 2)]


async def test_a_replica_that_knows_it_missed_a_directive_gets_no_grace(cell, handler):
    replica = handler.replica
    receive = replica._table.receive
    replica._table.receive = lambda n, now: receive(replace(n, directives=()), now)
    await cell.authority.revoke("box", generation="1")
    await cell.advance(14.1)
    assert handler.usable() == []


@pytest.fixture
async def verify(cell, handler):
    link = cell._links["verifier"] = MemoryTransport(cell._servers)
    follower = Follower(cell._connect(link))
    cell._run("verifier", follower.run())
    await cell.advance(2)
    verifier, proof = Verifier([follower], "default", 5), handler.sessions[0].prove("fresh")
    return lambda **given: verifier.verify(
        "box", **{"epoch": 1, "challenge": "fresh", "proof": proof, **given}
    )


async def test_the_verifier_needs_the_owners_proof_of_this_challenge_at_this_epoch(
    cell, handler, verify
):
    assert (await verify()).owner == "a"
    for wrong in ({"epoch": 2}, {"challenge": "other"}, {"proof": handler.sessions[0].grant}):
        with pytest.raises(Fenced):
            await verify(**wrong)


@pytest.mark.parametrize("change", ["revoke", "revise", "evict", "delete workspace"])
async def test_the_verifier_knows_whatever_was_acknowledged_before_the_call(
    cell, handler, verify, change
):
    cell.isolate(handler.replica)
    await {
        "revoke": lambda: cell.authority.revoke("box", generation="1"),
        "revise": lambda: cell.authority.revise("box", auth_epoch=1),
        "evict": lambda: cell.operator.evict(handler.replica.id),
        "delete workspace": lambda: cell.operator.delete_workspace("default"),
    }[change]()
    with pytest.raises(Fenced):
        await verify()


async def test_the_verifier_fails_closed_when_it_is_behind_or_the_lease_has_lapsed(cell, verify):
    cell._links["verifier"].unreadable.add(Topic.LOG)
    with pytest.raises(Unavailable):
        await after(cell, 6, verify())
    cell._links["verifier"].heal()
    await cell.advance(2)
    cell._links[cell._worker].cut()
    await cell.advance(15)
    with pytest.raises(Fenced, match="lease has run out"):
        await verify()


async def test_the_verifier_refuses_the_same_replicas_proof_for_another_sandbox(
    cell, handler, verify
):
    handler.fence = cell.fence(KEY, "other")
    await cell.authority.admit("other", runtime_key=KEY.public)
    await cell.settle()
    with pytest.raises(Fenced, match="another session"):
        await verify(proof=handler.sessions[1].prove("fresh"))
