"""Losing, pausing and adding workers, on the real servers."""

import asyncio
import signal

import pytest

from coordinator import OutcomeUnknown
from coordinator.dev.local.processes import terminate
from coordinator.protocol.frames import Purpose, signed_bytes
from coordinator.protocol.records import BatchTime, Claim
from coordinator.replay.log_reader import replay
from coordinator.transport.ports import Message, Topic
from tests.real.conftest import until


def output(worker, words):
    return words in worker.output()


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM, signal.SIGSTOP])
async def test_losing_the_leader_under_load_loses_no_command_and_no_session(deploy, how):
    async with deploy(workers=2, lease_ms=10_000) as cell:
        handler = await cell.add_replica("a")
        for sandbox in ("quiet", "busy"):
            await cell.authority.admit(sandbox)
            await cell.active(sandbox)
        leader, standby = await cell.leader_and_standby()

        revisions = [1]

        async def revise_until(done):
            while not done():
                revisions.append((await cell.authority.revise("busy")).policy_revision)

        load = asyncio.ensure_future(revise_until(lambda: cell.leads(standby)))
        await until(lambda: len(revisions) > 20)
        leader.send(how)
        await load
        if how is signal.SIGSTOP:
            leader.send(signal.SIGCONT)
            await until(lambda: output(leader, "is over") or output(leader, "handed over"))
        goal = len(revisions) + 20
        await revise_until(lambda: len(revisions) == goal)

        assert revisions == list(range(1, goal + 1))
        assert (("quiet", 1) in handler.usable(), handler.cancelled) == (True, [])
        if how is signal.SIGTERM:
            await until(lambda: not leader.find())
            assert output(leader, "handed over")
        await cell.redis_equals_the_log()


async def test_a_worker_frozen_for_longer_than_a_lease_expires_nobody(deploy):
    async with deploy(workers=2) as cell:
        handler = await cell.add_replica("a")
        await cell.authority.admit("box")
        await cell.active("box")
        frozen, _ = await cell.leader_and_standby()
        frozen.send(signal.SIGSTOP)
        chain = await replay(cell.connection)
        [last_deadline] = [replica.deadline_ms for replica in chain.state.replicas.values()]

        async def long_past_it():
            return (await replay(cell.connection, chain)).state.time.cell_ms > last_deadline + 2000

        await until(long_past_it)
        frozen.send(signal.SIGCONT)
        await until(lambda: output(frozen, "is over") or output(frozen, "handed over"))
        await cell.authority.admit("after")
        await cell.active("after")
        assert ((await replay(cell.connection)).state.ended, handler.cancelled) == ({}, [])


async def test_a_retry_across_a_cold_start_from_a_snapshot_gets_the_first_outcome(deploy):
    async with deploy(workers=0) as cell:
        cell.path.write_text(cell.path.read_text() + "\n[worker]\nsnapshot_events = 5\n")
        worker = await cell.add_worker()
        await cell.authority.admit("box")
        first = await cell.authority.revise("box", command_id="once")
        for _ in range(5):
            await cell.authority.revise("box")
        await until(lambda: output(worker, "wrote a snapshot"))
        terminate([worker], 0)
        worker = await cell.add_worker()
        assert await cell.authority.revise("box", command_id="once") == first
        assert (await cell.authority.inspect("box")).policy_revision == 7
        assert output(worker, "started from the snapshot")


async def test_rival_claims_on_one_term_leave_one_leader(deploy):
    async with deploy(workers=2) as cell:
        await cell.add_replica("a")
        term = (await replay(cell.connection)).end.term + 1
        claims = [
            Claim(incarnation=0, term=term, nonce=bytes([n]) * 16, worker="w") for n in (1, 2)
        ]
        records = [
            signed_bytes(cell.config.key("cell"), Purpose.CLAIM, "default", c) for c in claims
        ]
        async with cell.connection.bus.writer() as writer:
            await writer.send([Message(Topic.LOG, 0, record) for record in records])
        await cell.authority.admit("box")
        await cell.active("box")
        assert (await replay(cell.connection)).end.term > term
        await cell.leader_and_standby()


async def test_cells_spread_over_workers_and_a_halted_one_stops_no_other(deploy):
    async with deploy(workers=2, cells=("one", "two")) as cell:

        def spread():
            led = [[cell.leads(worker, name) for name in ("one", "two")] for worker in cell.workers]
            return sorted(led) == [[False, True], [True, False]]

        await until(spread)
        two = await cell.authority_of("two")
        await cell.authority.admit("box")
        assert await two.lookup("box") is None

        unreadable = signed_bytes(cell.config.key("cell"), Purpose.BATCH, "one", BatchTime())
        async with cell.connection.bus.writer() as writer:
            [offset] = await writer.send([Message(Topic.LOG, 0, unreadable)])
        impatient = await cell.authority_of("one", timeout=1)

        async def told_why():
            with pytest.raises(OutcomeUnknown) as unknown:
                await impatient.suspend("box")
            return f"halted at log offset {offset}" in str(unknown.value)

        await until(told_why)
        assert (await two.admit("box")).phase == "pending"
        terminate([worker for worker in cell.workers if cell.leads(worker, "two")], 15)
        assert (await two.suspend("box")).phase == "suspended"
