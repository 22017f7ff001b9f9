"""A program's hash is held to that of its first use, whichever replica asks."""

import asyncio

from coordinator.protocol.program_pins import MAX_PROGRAM_PINS

OLD, NEW = bytes(32), bytes([1]) * 32


async def answers(cell, handler, *asked):
    await cell.settle()
    asking = asyncio.gather(*(handler.sessions[-1].pin_program(*each) for each in asked))
    await cell.advance(1)
    return asking.result()


async def test_a_pin_outlasts_the_session_and_not_the_generation(cell, owner, handler):
    assert await answers(cell, handler, ("/bin/a", OLD), ("/bin/a", NEW)) == [True, False]
    await cell.authority.suspend("box")
    await cell.authority.resume("box")
    asked = ("/bin/a", NEW), ("/bin/a", OLD), ("/bin/b", NEW)
    assert await answers(cell, handler, *asked) == [False, True, True]
    await cell.authority.restart("box", generation="2")
    assert await answers(cell, handler, ("/bin/a", NEW)) == [True]


async def test_a_program_beyond_the_limit_is_refused(cell, owner, handler):
    asked = [(f"/bin/{number}", OLD) for number in range(MAX_PROGRAM_PINS + 1)]
    assert await answers(cell, handler, *asked) == [True] * MAX_PROGRAM_PINS + [False]
