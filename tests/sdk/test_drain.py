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
