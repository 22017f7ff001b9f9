import asyncio
from contextlib import nullcontext

import pytest

from coordinator import Fenced, Refused
from coordinator.tasks import background
from tests.sdk.conftest import Recorder, where


async def test_a_replica_that_drains_itself_keeps_a_session_until_there_is_room(
    cell, owner, handler
):
    in_vain = asyncio.create_task(owner.drain(5))
    await cell.advance(6)
    await cell.authority.admit("new")
    assert (in_vain.result(), handler.usable()) == (False, [("box", 1)])
    assert await where(cell, "new") == ("pending", None, 0)

    patient = asyncio.create_task(owner.drain(60))
    await cell.add_replica("b", Recorder())
    await cell.advance(1)
    assert (patient.result(), await where(cell, "box")) == (True, ("active", "b", 2))


async def test_with_no_timeout_a_drain_gives_up_soon_after_sessions_stop_moving(cell, owner):
    in_vain = asyncio.create_task(owner.drain())
    await cell.advance(4.5)
    assert not in_vain.done()
    await cell.advance(1)
    assert in_vain.result() is False


async def test_with_no_timeout_a_drain_goes_on_while_sessions_keep_moving(cell, owner):
    for name in ("second", "third"):
        await cell.authority.admit(name)
    await cell.settle()
    draining = asyncio.create_task(owner.drain())
    for name in "bcd":
        await cell.advance(4)
        await cell.add_replica(name, Recorder(), capacity=1)
    await cell.advance(1)
    assert draining.result() is True


class Worker(Recorder):
    """It is busy with `box` until it is told to rest."""

    def __init__(self):
        super().__init__()
        self.rest, self.moves = asyncio.Event(), []

    async def attach(self, session):
        async def follow():
            async for move in session.moves():
                self.moves.append(move)

        await session.activate()
        async with background(follow()):
            with session.busy():
                await self.rest.wait()


async def busy_replica(cell):
    replica = await cell.add_replica("a", worker := Worker())
    await cell.authority.admit("box", policy=b"a policy", labels={"team": "a"})
    await cell.settle()
    return replica, worker


async def test_a_successor_prepares_and_a_busy_session_moves_when_its_work_ends(cell):
    (replica, worker), prepared = await busy_replica(cell), []

    async def prepare(upcoming):
        prepared.append((upcoming.sandbox, upcoming.terms.policy, dict(upcoming.terms.labels)))
        await asyncio.Future()  # one that hangs delays the move only briefly

    await cell.add_replica("b", Recorder(), prepare=prepare)
    draining = asyncio.create_task(replica.drain())
    await cell.advance(9)
    assert (prepared, worker.moves) == ([("box", b"a policy", {"team": "a"})], ["planned"])
    await cell.advance(2)
    assert (worker.usable(), worker.moves[1:]) == ([("box", 1)], ["imminent"])
    worker.rest.set()
    await cell.advance(0.5)
    assert (draining.result(), await where(cell, "box")) == (True, ("active", "b", 2))
    assert worker.sessions[0].cause == "drained"


@pytest.mark.parametrize(("rests_at", "ends_at"), [(8, 9), (None, 16)])
async def test_with_no_room_a_drain_still_waits_for_work_in_flight(cell, rests_at, ends_at):
    replica, worker = await busy_replica(cell)
    draining = asyncio.create_task(replica.drain())
    await cell.advance(rests_at or 14)
    assert (draining.done(), worker.moves) == (False, ["imminent"])
    if rests_at:
        worker.rest.set()
    await cell.advance(ends_at - (rests_at or 14))
    assert draining.result() is False


async def test_a_conditional_suspend_returns_the_owners_answer(cell):
    await cell.add_replica("a", handler := Recorder(), reports_activity=True)
    await cell.authority.admit("box", suspend_after_idle=2)

    async def suspend(meanwhile):
        await cell.advance(6)
        status = await cell.authority.lookup("box")
        assert status.suspend_advised
        with handler.sessions[0].postpone_move():
            asked = cell.authority.suspend("box", if_idle_since=status.idle_since_ms)
            answer = asyncio.create_task(asked)
            await cell.advance(1)
            with meanwhile():
                assert not answer.done()
        await cell.advance(1)
        return answer.result()

    with pytest.raises(Refused, match="not_idle"):
        await suspend(lambda: handler.sessions[0].busy())
    assert (await suspend(nullcontext)).phase == "suspended"
    with pytest.raises(Fenced, match="suspended"), handler.sessions[0].busy():
        pass
