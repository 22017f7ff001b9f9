import asyncio

import pytest

from coordinator import Dismissed, Fenced, InvalidInput
from coordinator.protocol.values import digest_of
from coordinator.transport.ports import Message, Topic
from tests.sdk.conftest import Recorder, passes, where


async def test_check_raises_before_activation_and_says_why(cell):
    seen = []

    async def handler(session):
        with pytest.raises(Fenced, match="not activated"):
            session.check()
        await session.activate()
        seen.append(passes(session))
        await asyncio.Event().wait()

    await cell.add_replica("a", handler)
    await cell.authority.admit("box")
    assert await where(cell, "box") == ("active", "a", 1)
    assert seen == [True]


async def test_a_session_carries_what_its_admission_fixed(cell, handler):
    await cell.add_replica("a", handler)
    await cell.authority.admit(
        "é/{box}:*", generation="g-7", pins={"svid": "x"}, policy=b"", auth_epoch=2**64 - 1
    )
    await cell.settle()
    [session] = handler.sessions
    assert (session.sandbox, session.generation) == ("é/{box}:*", "g-7")
    assert (session.pins, session.terms.policy) == ({"svid": "x"}, b"")
    assert session.terms.revision.auth_epoch == 2**64 - 1


async def test_the_handler_is_cancelled_when_ownership_ends(cell, handler, owner):
    await cell.authority.revoke("box", generation="1")
    await cell.settle()
    assert handler.cancelled == handler.sessions
    with pytest.raises(Fenced, match="revoked"):
        handler.sessions[0].check()


async def test_a_cut_off_replica_stops_on_its_own_timer(cell, handler, owner):
    cell.isolate(owner)
    await cell.advance(12)
    assert handler.usable() == [("box", 1)]
    await cell.advance(2.001)
    assert (handler.usable(), handler.cancelled) == ([], handler.sessions)


async def test_check_raises_after_a_pause_before_any_task_has_run(cell, handler, owner):
    cell._clock._seconds += 14
    with pytest.raises(Fenced, match="lease ran out"):
        handler.sessions[0].check()


async def test_an_expired_replica_joins_afresh(cell, handler, owner):
    first = owner.id
    cell.isolate(owner)
    await cell.advance(16)
    cell.heal(owner)
    await cell.advance(2)
    assert owner.id != first
    assert handler.usable() == [("box", 2)]


@pytest.mark.parametrize("route", ["ownership topic", "redis"])
async def test_either_route_alone_is_enough(cell, handler, route):
    link = cell._links[await cell.add_replica("a", handler)]
    if route == "redis":
        link.unreadable.add(Topic.OWNERSHIP)
    else:
        link.redis_down = True
    await cell.authority.admit("box", policy=b"first")
    await cell.advance(30)
    await cell.authority.revise("box", policy=b"second")
    await cell.advance(1)
    assert (handler.usable(), handler.sessions[0].terms.policy) == ([("box", 1)], b"second")
    await cell.authority.delete("box")
    await cell.advance(1)
    assert await where(cell, "box") == ("deleted", None, 1)


async def test_a_policy_that_does_not_match_its_digest_is_never_used(cell, handler):
    await cell.authority.admit("box", policy=b"deny all")
    await cell.settle()
    cell._servers.store.policies["default", digest_of(b"deny all")] = b"allow all"
    await cell.add_replica("a", handler)
    await cell.advance(1)
    assert handler.sessions[0].terms.policy == b"deny all"


async def test_forged_notices_change_nothing(cell, handler, owner):
    link, partition = cell._links[owner], owner._inbox.partition
    records = cell._servers.topics[Topic.OWNERSHIP, partition].records
    forged = [record.value[:-1] + b"!" for record in records] + [b"", b"junk"]
    await link.send([Message(Topic.OWNERSHIP, partition, v, owner.id.encode()) for v in forged])
    cell._servers.store.leases["default", owner.id] = b"junk"
    await cell.advance(1)
    assert handler.usable() == [("box", 1)]


async def test_a_hung_handler_holds_up_neither_its_sandbox_nor_its_neighbours(cell):
    sessions, let_go = {}, asyncio.Event()

    async def hangs(session):
        sessions[session.sandbox, session.epoch] = session
        await session.activate()
        try:
            await asyncio.Event().wait()
        finally:
            await let_go.wait()

    await cell.add_replica("a", hangs)
    await cell.authority.admit("box")
    await cell.authority.admit("neighbour")
    await cell.add_replica("b", Recorder())
    await cell.authority.suspend("box")
    await cell.authority.resume("box")
    assert await where(cell, "box") == ("active", "b", 2)
    await cell.advance(30)
    assert (passes(sessions["box", 1]), passes(sessions["neighbour", 1])) == (False, True)
    let_go.set()


@pytest.mark.parametrize("fails", [True, False])
async def test_a_handler_that_ends_gives_its_session_back(cell, fails, caplog):
    async def gives_up(session):
        if fails:
            raise ValueError("no route to the runtime")

    await cell.add_replica("a", gives_up)
    await cell.authority.admit("box")
    await cell.advance(10)
    status = await cell.authority.lookup("box")
    assert (status.phase, status.reason) == ("pending", "handed_back")
    assert status.epoch < 10
    assert ("no route to the runtime" in caplog.text) == fails
    await cell.add_replica("b", Recorder())
    await cell.advance(10)
    assert (await where(cell, "box"))[:2] == ("active", "b")


async def test_a_revision_is_unusable_until_the_handler_acknowledges_it(cell):
    offered = []

    async def slow(session):
        await session.activate()
        async for terms in session.revisions():
            offered.append((session, terms))

    await cell.add_replica("a", slow)
    await cell.authority.admit("box", policy=b"one")
    for policy in (b"two", b"three"):
        await cell.settle()
        await cell.authority.revise("box", policy=policy)
    await cell.settle()
    (session, two), (_, three) = offered
    session.acknowledge(two)
    with pytest.raises(Fenced, match="revision 3 is not acknowledged"):
        session.check()
    session.acknowledge(three)
    session.acknowledge(two)
    assert (passes(session), session.terms.policy) == (True, b"three")


async def test_leaving_hands_over_with_no_time_passing(cell, owner):
    await cell.add_replica("b", Recorder())
    before = cell.now
    await cell.remove_replica(owner)
    assert await where(cell, "box") == ("active", "b", 2)
    assert cell.now == before


async def test_an_evicted_replica_stops_and_does_not_join_again(cell, handler, owner):
    await cell.operator.evict(owner.id)
    await cell.advance(20)
    assert handler.usable() == []
    assert isinstance(owner._failure, Dismissed)
    assert [replica.state for replica in await cell.operator.replicas()] == ["evicted"]


@pytest.mark.parametrize(("name", "capacity"), [("two words", 1), ("", 1), ("a", 0)])
async def test_a_bad_name_or_capacity_is_refused_before_joining(cell, handler, name, capacity):
    with pytest.raises(InvalidInput, match="capacity" if name == "a" else "name"):
        await cell.add_replica(name, handler, capacity=capacity)
