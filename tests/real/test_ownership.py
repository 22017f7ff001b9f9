"""Each line of the demo, and the faults around it, on the real servers."""

import asyncio
import signal

import pytest
from aiokafka import AIOKafkaProducer

from coordinator import Dismissed, Fence, Phase, Reason, Refused, Replica, SigningKey
from coordinator.protocol.commands import COMMANDS, Delete, Request, Requests
from coordinator.protocol.frames import Purpose, signed_bytes
from coordinator.transport.kafka.topics import topic_name
from coordinator.transport.ports import Topic
from tests.real.conftest import until
from tests.sdk.conftest import Recorder
from tests.sdk.test_fence import Attaching


async def test_a_sandbox_from_admission_to_deletion(deploy):
    async with deploy(receipts=True) as cell:
        key, authority, handler = SigningKey.generate(), cell.authority, Attaching()
        handler.fence = fence = Fence(key, root=cell.config.root, sandbox="box")
        for name in "ab":
            await cell.add_replica(name, handler)
        watch = authority.watch()

        await authority.admit("box", runtime_key=key.public, policy=b"one", pins={"svid": "p"})
        first = await authority.wait_for("box")
        await until(lambda: not fence.frozen)
        assert (await anext(watch)).owner == first.owner

        await authority.suspend("box")
        assert (await authority.wait_for("box", Phase.SUSPENDED)).owner is None
        fence.restore()
        await authority.resume("box")
        second = await authority.wait_for("box")
        assert (second.owner != first.owner, second.epoch > first.epoch) == (True, True)

        await authority.revise("box", policy=b"two")
        assert (await authority.wait_for("box")).applied_policy_revision == 2
        assert (handler.sessions[-1].terms.policy, fence.epoch) == (b"two", second.epoch)

        await authority.revoke("box", generation="1")
        await authority.wait_for("box", Phase.STOPPED)
        assert handler.usable() == []
        await authority.delete("box")
        with pytest.raises(Refused, match=Reason.SANDBOX_DELETED):
            await authority.restart("box", generation="2", runtime_key=key.public)
        await cell.redis_equals_the_log()


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM])
async def test_a_lost_replicas_sessions_move_and_the_others_stay(deploy, how):
    async with deploy(lease_ms=4000) as cell:
        (victim, child), survivor = await cell.start_replica("a"), await cell.add_replica("b")
        names = [f"s{number}" for number in range(300)]
        await asyncio.gather(*map(cell.authority.admit, names))
        before = [await cell.active(name) for name in names]
        victim.send(how)
        await until(lambda: len(survivor.usable()) == len(names))
        assert dict(survivor.usable()) == {s.id: s.epoch + (s.owner == "a") for s in before}
        assert survivor.cancelled == []
        victim.send(signal.SIGCONT)

        async def states():
            return sorted(r.state for r in await cell.operator.replicas() if r.name == "a")

        expected = {signal.SIGKILL: ["expired"], signal.SIGSTOP: ["expired", "live"]}

        async def as_expected():
            return await states() == expected.get(how, ["left"])

        await until(as_expected)
        if how is signal.SIGTERM:
            assert await asyncio.to_thread(child.wait) == 0


async def test_junk_of_every_kind_stalls_no_lane(deploy):
    async with deploy() as cell:
        handler = await cell.add_replica("a")
        await cell.authority.admit("box")
        await cell.active("box")
        delete = Request(
            id="x", command=COMMANDS.encode(Delete(workspace="default", sandbox="box"))
        )
        body = Requests(client=bytes(16), reply_partition=999, requests=(delete,))
        forged = signed_bytes(SigningKey.generate(), Purpose.REVOCATIONS, "default", body)
        producer = AIOKafkaProducer(
            bootstrap_servers=cell.config.kafka.bootstrap, compression_type="gzip"
        )
        async with producer:
            for topic in (Topic.COMMANDS, Topic.REVOCATIONS, Topic.REPORTS, Topic.LOG):
                name = topic_name(cell.config.kafka, topic)
                for value in (b"garbage", None, bytes(900_000), forged):
                    await producer.send_and_wait(name, value, key=b"k", partition=0)
        await cell.authority.revise("box")
        await cell.authority.revoke("box", generation="1")
        assert (await cell.authority.wait_for("box", Phase.STOPPED)).policy_revision == 2
        assert handler.usable() == []
        await cell.redis_equals_the_log()


async def test_a_revocation_overtakes_an_admission_that_was_sent_first(deploy):
    async with deploy(workers=0) as cell:
        admit = asyncio.ensure_future(cell.authority.admit("box"))

        async def sent(topic):
            return (await cell.connection.bus.bounds(topic, 0))[1]

        await until(lambda: sent(Topic.COMMANDS))
        revoke = asyncio.ensure_future(cell.authority.revoke("box", generation="1"))
        await until(lambda: sent(Topic.REVOCATIONS))
        await cell.add_worker()
        await asyncio.gather(admit, revoke, return_exceptions=True)
        handler = await cell.add_replica("a")
        assert ((await cell.authority.inspect("box")).phase, handler.sessions) == ("stopped", [])


async def test_a_replica_is_told_why_it_cannot_join_or_stay(deploy):
    async with deploy() as cell:
        with pytest.raises(Refused, match="for pool default, not other"):
            async with Replica.connect(cell.config, pool="other", timeout=60):
                pass
        async with Replica.connect(cell.config, timeout=60) as replica:
            await cell.operator.evict(replica.id)
            with pytest.raises(Dismissed, match="evicted"):
                await replica.serve(Recorder())


@pytest.mark.timeout(480)
@pytest.mark.long
async def test_ten_thousand_sessions_move_and_the_other_replica_is_undisturbed(deploy):
    async with deploy(lease_ms=14_000) as cell:
        doomed, _ = await cell.start_replica("doomed", "--capacity", "10000")

        async def active_on(name):
            [pool], replicas = (
                (await cell.operator.describe()).pools,
                await cell.operator.replicas(),
            )
            return pool.pending == 0 and {r.name: r.sessions for r in replicas}[name] >= 10_000

        for start in range(0, 10_000, 2000):
            await asyncio.gather(
                *(cell.authority.admit(f"s{n}") for n in range(start, start + 2000))
            )
        await until(lambda: active_on("doomed"))
        successor = await cell.add_replica("heir", capacity=20_000)
        await cell.authority.admit("bystander")
        await cell.active("bystander")
        doomed.send(signal.SIGKILL)
        await until(lambda: len(successor.sessions) > 10_000 and len(successor.usable()) == 10_001)
        assert ({epoch for _, epoch in successor.usable()}, successor.cancelled) == ({1, 2}, [])
