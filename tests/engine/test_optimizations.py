"""The savings that the benchmarks rest on, counted and never timed."""

import asyncio
import gc
import weakref
from types import SimpleNamespace

import msgspec
import pytest

from coordinator.engine.log import snapshot
from coordinator.engine.rules.status import StatusFields
from coordinator.protocol import commands as c
from coordinator.protocol.enums import Lane
from coordinator.protocol.replies import SandboxStatus
from coordinator.protocol.values import digest_of
from coordinator.replay import snapshots
from coordinator.testing import MemoryCell
from coordinator.testing.clock import ManualClock
from coordinator.transport.linger import AdaptiveLinger
from coordinator.transport.ports import Topic
from tests.story import WALL_MS, Cell


def test_the_struct_that_encodes_a_status_has_the_fields_and_defaults_of_its_model():
    struct = {field.name: field for field in msgspec.structs.fields(StatusFields)}
    assert struct.keys() == SandboxStatus.model_fields.keys()
    defaults = {name: field.default for name, field in struct.items() if not field.required}
    assert defaults.pop("labels") is None
    assert defaults == {name: SandboxStatus.model_fields[name].default for name in defaults}


def test_rows_share_what_they_have_in_common_after_a_snapshot_too():
    cell = Cell()
    cell.join("a").cell.admit_many(2)
    chunks = {digest_of(chunk): chunk for chunk in snapshot.chunks(cell.state.copy()) if chunk}
    loaded = snapshot.read(chunks, chunks)
    for state in (cell.state, loaded):
        one, other = state.sandboxes.values()
        assert one.admission is other.admission
        assert one.revision is other.revision
        assert one.key.workspace is other.key.workspace


def test_renewals_gather_briefly_and_a_command_never_waits_for_that():
    cell = Cell()
    fake = cell.join("a")
    gathered_ms = cell.now_ms + cell.timing.gather_ms
    fake.table.send_heartbeat(fake.now)
    fake.act()
    cell.leader.step(cell.queues, cell.now_ms, WALL_MS + cell.now_ms)
    assert [cell.leader.due(ms) for ms in (gathered_ms - 1, gathered_ms)] == [False, True]
    assert cell.leader.idle_ms(cell.now_ms) == gathered_ms - cell.now_ms

    for kind, must_not_linger in ((c.Suspend, False), (c.Delete, True)):
        lane = c.lane_of(command := kind(workspace="default", sandbox="box"))
        cell.put(lane, cell.envelope([cell.request(command)], lane))
        cell.leader.step(cell.queues, cell.now_ms, WALL_MS + cell.now_ms)
        assert (cell.leader.due(cell.now_ms), cell.leader.must_not_linger) == (
            True,
            must_not_linger,
        )
    assert lane is Lane.REVOCATIONS
    cell.run()


@pytest.mark.parametrize(("took_s", "rest_s"), [(0, 0), (0.004, 0.008), (5, 0.05)])
async def test_the_linger_follows_the_time_of_the_last_send_up_to_a_limit(took_s, rest_s):
    clock = ManualClock()
    pace = AdaptiveLinger(clock, ratio=2, longest_s=0.05)
    assert pace.left_s == 0
    with pace:
        await clock.advance(took_s)
    assert pace.left_s == pytest.approx(rest_s)
    await clock.advance(rest_s)
    assert pace.left_s == 0


@pytest.mark.parametrize(("rows", "places"), [(0, 16), (99, 16), (100, 8), (399, 4)])
def test_snapshots_fall_at_places_in_the_log_that_spread_out_as_the_state_grows(rows, places):
    tables = SimpleNamespace(sandboxes=range(rows), outcomes=())
    assert sum(snapshots.due(tables, 100, at, at + 8) for at in range(0, 1600, 8)) == places


async def test_a_deposed_leaders_state_is_freed_without_a_collection():
    async with MemoryCell() as cell:
        await cell.add_replica("a", lambda session: asyncio.Event().wait())
        old, standby = cell._worker, cell._start_worker()
        index = weakref.ref(old.chain.state.index)
        gc.disable()  # in a large cell, a full collection may be days away
        try:
            cell._links[old].unwritable.add(Topic.LOG)
            await cell.advance(10)
            cell._links[old].heal()
            await cell.advance(10)
            assert (old.role, standby.role, old.ready) == ("standby", "leader", True)
            assert index() is None
        finally:
            gc.enable()


@pytest.mark.parametrize("reachable", [True, False])
async def test_a_runner_is_warm_once_it_has_the_state_or_cannot_get_it(reachable):
    async with MemoryCell() as cell:
        await cell.authority.admit("box")
        runner = cell._start_worker()
        if not reachable:
            cell._links[runner].cut()
        assert not runner.control.warm.is_set()
        await cell._clock.advance(30, until=runner.control.warm.is_set)
        assert runner.control.warm.is_set()
        assert bool(runner.chain and runner.chain.state.sandboxes) == reachable
