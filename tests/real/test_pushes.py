"""Wakes through Redis's channels, and through Kafka when those fail."""

import pytest

from coordinator import Config
from coordinator.transport.connection import connect
from coordinator.transport.ports import Topic
from tests.real.conftest import until
from tests.real.test_chaos import serving


async def wake_again(authority, handler):
    epoch = (await authority.suspend("box")).epoch
    await authority.resume("box")
    return await until(lambda: handler.usable() == [("box", epoch + 1)])


async def until_a_wake_is_pushed(authority, handler, bus):
    async def wrote_no_command():
        before = await bus.bounds(Topic.COMMANDS, 0)
        await wake_again(authority, handler)
        return await bus.bounds(Topic.COMMANDS, 0) == before

    await until(wrote_no_command)


@pytest.mark.lab(lease=60, workers=1)
async def test_wakes_are_pushed_and_every_fault_of_that_route_costs_only_time(lab):
    async with (
        serving(lab, "box") as (authority, handler),
        connect(Config.load(lab.config("observer"))) as observer,
    ):
        redis = observer.projection.client
        await until_a_wake_is_pushed(authority, handler, observer.bus)
        async with lab.tamper_with_pushes() as tampering:
            published = (await redis.info("commandstats"))["cmdstat_publish"]["calls"]
            while (await redis.info("commandstats"))["cmdstat_publish"]["calls"] < published + 2000:
                await wake_again(authority, handler)
        for party, direction in (("gateway", "down"), ("mine", "up"), (lab.leader(), "both")):
            await until_a_wake_is_pushed(authority, handler, observer.bus)
            async with lab.blackhole(party, "redis", direction):
                await wake_again(authority, handler)
        assert tampering.proof
        epochs = [session.epoch for session in handler.sessions if session.sandbox == "box"]
        assert epochs == list(range(1, (await authority.inspect("box")).epoch + 1))
