"""The runner under faults that need exact timing, on the in-memory servers."""

import asyncio
import copy

import pytest

from coordinator import Unavailable
from coordinator.engine.rules.status import sandbox_status
from coordinator.replay import snapshots
from coordinator.replay.log_reader import replay
from coordinator.testing.servers import MemoryTransport, Partition
from coordinator.testing.store import MemoryStore
from coordinator.transport.ports import Message, Topic
from tests.sdk.conftest import Recorder, where


async def replayed(cell):
    return await replay(cell._connect(MemoryTransport(cell._servers)))


async def assert_redis_equals_the_log(cell):
    await cell.advance(2)
    rows = sorted((await replayed(cell)).state.sandboxes.items())
    assert await cell.authority.sandboxes() == [sandbox_status(row) for _, row in rows]


async def replace_worker(cell, **options):
    cell._tasks.pop(cell._worker).cancel()
    cell._worker = cell._start_worker(**options)
    cell._worker.control.assign(True)
    await cell._clock.advance(0.5)


async def test_a_standby_takes_over_from_silence_and_no_session_notices(cell, handler, owner):
    standby = cell._start_worker()
    await cell.advance(10)
    assert standby.role == "standby"
    cell._links[cell._worker].cut()
    await cell.advance(40)
    assert standby.role == "leader"
    assert (handler.usable(), handler.cancelled) == ([("box", 1)], [])


async def test_a_worker_that_was_cut_off_can_write_but_cannot_matter(cell, handler, owner):
    old, standby = cell._worker, cell._start_worker()
    cell._links[old].unwritable.add(Topic.LOG)
    suspend = asyncio.ensure_future(cell.authority.suspend("box"))
    await cell.advance(2)
    assert not suspend.done()
    assert handler.usable() == [("box", 1)]
    await cell.advance(6)
    await suspend
    await cell.authority.resume("box")
    await cell.advance(30)
    cell._links[old].heal()
    await cell.advance(30)
    assert (old.role, standby.role) == ("standby", "leader")
    assert handler.usable() == [("box", 2)]
    assert old.chain.state.sandboxes == standby.chain.state.sandboxes
    await assert_redis_equals_the_log(cell)


async def test_two_workers_claim_one_term_and_one_leads(cell, owner):
    rivals = [cell._start_worker(), cell._start_worker()]
    await cell.settle()
    for rival in rivals:
        cell._links[rival].unwritable.add(Topic.LOG)
        rival.control.assign(True)
    await cell.advance(0.5)
    for rival in rivals:
        cell._links[rival].heal()
    await cell.advance(20)
    assert sorted(r.role for r in [*rivals, cell._worker]) == ["leader", "standby", "standby"]
    assert (await replayed(cell)).end.term == 2
    assert await where(cell, "box") == ("active", "a", 1)


async def test_a_worker_killed_between_reserving_and_publishing_leaks_no_slot(cell, handler):
    await cell.add_replica("a", handler, capacity=1)
    link = cell._links[cell._worker]
    link.swallowed, link.redis_down = {Topic.OWNERSHIP, Topic.REPLIES}, True
    admit = asyncio.ensure_future(cell.authority.admit("box"))
    await cell.settle()
    assert (await replayed(cell)).state.sandboxes["default", "box"].phase == "reserved"
    assert handler.sessions == []
    await replace_worker(cell)
    await cell.advance(1)
    assert ((await admit).phase, handler.usable()) == ("reserved", [("box", 1)])
    assert [replica.sessions for replica in await cell.operator.replicas()] == [1]


async def test_an_append_that_lands_but_reports_failure_counts_once(cell, owner):
    link = cell._links[cell._worker]
    send = link.send

    async def lands_then_fails(messages):
        offsets = await send(messages)
        if messages[0].topic is Topic.LOG:
            link.send = send
            await send([Message(Topic.LOG, 0, b"junk in between")])
            raise Unavailable("kafka", "timed out")
        return offsets

    link.send = lands_then_fails
    revise = asyncio.ensure_future(cell.authority.revise("box"))
    await cell.advance(5)
    assert (await revise).policy_revision == 2
    assert (await replayed(cell)).end == cell._worker.chain.end
    assert cell._worker.chain.end.term == 1


async def test_a_resignation_is_taken_up_at_once_with_nothing_to_replay(cell, owner):
    standby = cell._start_worker()
    await cell.advance(1)
    followed, before = standby.chain, cell.now
    await cell._worker.hand_over()
    await cell.settle()
    assert (standby.role, standby.chain, cell.now) == ("leader", followed, before)


async def test_a_reassigned_cell_moves_and_its_old_leader_stays_hot(cell, handler, owner):
    old, new = cell._worker, cell._start_worker()
    await cell.advance(1)
    followed = old.chain
    old.control.assign(False)
    new.control.assign(True)
    await cell.advance(20)
    assert (old.role, new.role, old.chain) == ("standby", "leader", followed)
    assert handler.cancelled == []


async def test_a_worker_and_a_replica_lost_together_recover_within_30_seconds(cell, owner):
    cell._start_worker()
    successor = Recorder()
    await cell.add_replica("b", successor)
    cell._links[cell._worker].cut()
    cell.isolate(owner)
    await cell.advance(16)
    assert successor.usable() == [("box", 2)]


async def test_a_log_that_is_stuck_expires_nobody(cell, handler, owner):
    cell._links[cell._worker].unwritable.add(Topic.LOG)
    await cell.advance(60)
    cell._links[cell._worker].heal()
    await cell.advance(30)
    assert handler.usable() == [("box", 1)]


@pytest.mark.parametrize("damage", ["flush", "rollback", "eviction", "forged position"])
async def test_redis_repairs_itself_and_a_revoked_owner_stays_out(cell, handler, owner, damage):
    await asyncio.gather(*(cell.authority.admit(f"s{n}") for n in range(1200)))
    await cell.settle()
    old = copy.deepcopy(cell._servers.store)
    await cell.authority.revoke("box", generation="1")
    await cell.settle()
    store = cell._servers.store
    if damage == "eviction":
        store.sandboxes.clear()
    elif damage == "forged position":
        store.checkpoint = store.checkpoint._replace(seq=10**9, stamp="forged")
    else:
        cell._servers.store = MemoryStore() if damage == "flush" else old
    await assert_redis_equals_the_log(cell)
    assert ("box", 1) not in handler.usable()
    assert [replica.sessions for replica in await cell.operator.replicas()] == [1000]


async def test_changes_made_during_a_repair_are_not_overwritten_by_it(cell, monkeypatch):
    monkeypatch.setattr("coordinator.worker.projector.ROWS_PER_WRITE", 2)
    for number in range(20):
        await cell.authority.admit(f"s{number}")
    link = cell._links[cell._worker]
    write, doomed = link.write, list(range(20))

    async def write_amid_commands(change):
        if not change.checkpoint.ready and doomed:
            await cell.authority.delete(f"s{doomed.pop()}")
        return await write(change)

    link.write, cell._servers.store = write_amid_commands, MemoryStore()
    await assert_redis_equals_the_log(cell)
    assert len(doomed) < 15


@pytest.mark.parametrize("recreated", [False, True])
async def test_a_trimmed_or_recreated_lane_is_logged_as_a_gap(cell, owner, recreated):
    cell._links[cell._worker].cut()
    topics = cell._servers.topics
    if recreated:
        topics[Topic.COMMANDS, 0] = Partition()
    else:
        topics[Topic.COMMANDS, 0] = Partition(first=50)
    calls = [asyncio.ensure_future(cell.authority.admit("new"))]
    await cell.advance(3.5)
    assert len(topics[Topic.COMMANDS, 0].records) == 3
    await replace_worker(cell)
    assert (await calls[0]).id == "new"
    log = b"".join(record.value for record in topics[Topic.LOG, 0].records)
    assert log.count(b"input_gap_found") == 1


async def test_a_cold_start_needs_only_the_snapshot_and_the_tail(cell, handler, owner):
    await replace_worker(cell, snapshot_events=10)
    for _ in range(12):
        await cell.authority.revise("box")
        await cell.settle()
    expected = (await replayed(cell)).state.sandboxes
    covered = (await snapshots.load(cell._worker.context, [cell._keys.cell.public])).offset
    await MemoryTransport(cell._servers).trim(Topic.LOG, 0, covered)
    cell._servers.topics[Topic.SNAPSHOTS, 0].append(b"the first chunk of one that was cut short")
    cell._servers.store = MemoryStore()
    await replace_worker(cell)
    assert cell._worker.chain.state.sandboxes == expected
    assert (await cell.authority.lookup("box")).policy_revision == 13
    assert len(cell._servers.topics[Topic.SNAPSHOTS, 0].records) == 3


async def test_a_trimmed_log_with_no_snapshot_halts(cell, owner):
    await MemoryTransport(cell._servers).trim(Topic.LOG, 0, 3)
    await replace_worker(cell)
    assert "no snapshot covers" in cell._worker.halted


@pytest.mark.parametrize("witness", ["redis", "replica", "snapshot", "the worker itself"])
async def test_a_log_that_lost_its_tail_halts(cell, owner, witness):
    log = cell._servers.topics[Topic.LOG, 0]
    kept = len(log.records)
    await replace_worker(cell, snapshot_events=5 if witness == "snapshot" else 10**6)
    await cell.authority.revoke("box", generation="1")
    await cell.advance(20)
    if witness != "replica":
        cell.isolate(owner)
        cell._servers.topics[Topic.REPORTS, 0] = Partition()
    if witness != "redis":
        cell._servers.store = MemoryStore()
    del log.records[kept:]
    if witness != "the worker itself":
        await replace_worker(cell)
    await cell._clock.advance(3)
    assert "is halted at log offset" in cell._worker.halted
    assert cell._servers.store.checkpoint.halted == cell._worker.halted


async def test_an_idle_cell_with_no_replicas_writes_nothing(cell):
    await cell.authority.admit("box")
    await cell.advance(5)
    log = cell._servers.topics[Topic.LOG, 0]
    before = log.end
    await cell.advance(60)
    assert log.end == before


async def test_a_leader_that_cannot_read_its_lanes_makes_way(cell, handler, owner):
    standby = cell._start_worker()
    cell._links[cell._worker].unreadable = {Topic.COMMANDS, Topic.REVOCATIONS, Topic.REPORTS}
    await cell.advance(9)
    assert (standby.role, standby.ready) == ("leader", True)
    await cell.advance(30)
    assert handler.cancelled == []


async def test_a_cell_that_nobody_takes_up_is_taken_back(cell):
    cell._worker.control.assign(False)
    await cell.advance(5)
    assert cell._worker.role == "leader"


async def test_a_redis_that_keeps_losing_rows_does_not_flood_the_log(cell):
    await cell.authority.admit("box")
    link, log = cell._links[cell._worker], cell._servers.topics[Topic.LOG, 0]
    write, before = link.write, log.end

    async def evicting(change):
        cell._servers.store.sandboxes.clear()
        return await write(change)

    link.write = evicting
    await cell.advance(60)
    assert 3 < log.end - before < 20


async def test_a_worker_is_ready_only_while_its_state_is_current(cell):
    standby = cell._start_worker()
    assert not standby.ready
    await cell.advance(1)
    assert (cell._worker.ready, standby.ready) == (True, True)
    for worker in (cell._worker, standby):
        cell._links[worker].cut()
    await cell.advance(7)
    assert (cell._worker.ready, standby.ready) == (False, False)


async def test_a_standby_that_a_trim_left_behind_goes_on_from_the_snapshot(cell, owner):
    await replace_worker(cell, snapshot_events=10)
    standby = cell._start_worker()
    await cell.advance(1)
    cell._links[standby].cut()
    for _ in range(30):
        await cell.authority.revise("box")
        await cell.settle()
    covered = (await snapshots.load(cell._worker.context, [cell._keys.cell.public])).offset
    assert covered > standby.chain.offset
    await MemoryTransport(cell._servers).trim(Topic.LOG, 0, covered)
    cell._links[standby].heal()
    await cell.advance(3)
    assert (standby.halted, standby.chain.state.sandboxes) == (
        None,
        cell._worker.chain.state.sandboxes,
    )
