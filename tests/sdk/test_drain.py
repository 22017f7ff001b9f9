import asyncio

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
