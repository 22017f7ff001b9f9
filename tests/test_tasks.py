"""`background`, when a failure and a cancellation or the block's end come together."""

import asyncio

import pytest

from coordinator.tasks import background


async def fail_when_stopped():
    try:
        await asyncio.Future()
    finally:
        raise ConnectionError


async def test_a_loop_that_retries_after_a_failure_still_stops_when_it_is_cancelled():
    attempts = []

    async def retrying():
        while len(attempts) < 2:
            try:
                async with background(fail_when_stopped()):
                    await asyncio.sleep(0)
                    attempts.append(asyncio.current_task().cancel())
                    await asyncio.Future()
            except ConnectionError:
                await asyncio.sleep(0)

    await asyncio.wait([task := asyncio.create_task(retrying())])
    assert (task.cancelled(), len(attempts)) == (True, 1)


async def test_a_failure_as_the_block_ends_is_raised_and_cancels_nothing():
    with pytest.raises(ConnectionError):
        async with background(fail_when_stopped()):
            await asyncio.sleep(0)
    assert asyncio.current_task().cancelling() == 0
