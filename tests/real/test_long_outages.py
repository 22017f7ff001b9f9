"""A real runtime with default settings, through outages far longer than any of its timers."""

import asyncio

import pytest

from coordinator.dev.demo.proxy.deployment import POOL, SANDBOX, ProxyDeployment
from coordinator.dev.local.processes import terminate
from tests.real.conftest import until

POOL_OUTAGE_S, KAFKA_OUTAGE_S = 45, 60


@pytest.mark.timeout(400)
@pytest.mark.long
async def test_a_sandbox_goes_on_after_losing_its_pool_and_after_losing_kafka(deploy):
    async with deploy(lease_ms=14_000) as cell:
        proxy = ProxyDeployment(cell.path, cell.authority, cell.operator)

        async def answers(status):
            return (await agent.call("GET", proxy.upstream.url))[0] == status

        async def stays_frozen_for(seconds):
            """The outage's length is the input here, so it is waited out in full."""
            await asyncio.sleep(seconds)
            assert (proxy.processes.children["acme"].poll(), await answers(503)) == (None, True)

        async with proxy.running():
            proxy.start_supervisor("first")
            agent = await proxy.start_sandbox("acme", proxy.policy("GET /**"), "--hold", "0")
            await proxy.serving("acme")

            proxy.processes.children["first"].terminate()
            assert await asyncio.to_thread(proxy.processes.children["first"].wait, 60) == 0
            await stays_frozen_for(POOL_OUTAGE_S)
            status = await cell.authority.lookup(SANDBOX, workspace="acme")
            [pool] = [pool for pool in (await cell.operator.describe()).pools if pool.name == POOL]
            assert (status.phase, status.reason) == ("pending", "no_replicas")
            assert pool.health == "degraded"
            proxy.start_supervisor("second")
            await until(lambda: answers(200))

            await asyncio.to_thread(terminate, cell.stack.running("kafka"), 0)
            await stays_frozen_for(KAFKA_OUTAGE_S)
            await cell.stack.start_servers("kafka")
            await until(lambda: answers(200))
            status = await proxy.serving("acme")
            assert (status.generation, status.owner) == ("1", "second")
