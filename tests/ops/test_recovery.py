"""Losing the log, and the operator's recovery. `real/test_log_loss.py` does it on Kafka."""

import asyncio
from dataclasses import replace

import pytest

from coordinator import Fenced, InvalidInput, Refused, SigningKey, Unavailable, Verifier
from coordinator.engine.log.incarnation import beginning, seal_record
from coordinator.ops.provision.cells import ProvisionSpec, _declaration
from coordinator.ops.recovery.procedure import RecoveryProcedure
from coordinator.protocol.timing import Timing
from coordinator.replay.follower import Follower
from coordinator.sdk.cellfile import CellFile
from coordinator.testing import MemoryCell
from coordinator.testing.servers import MemoryTransport, Partition
from coordinator.testing.store import MemoryStore
from coordinator.transport.ports import Topic
from tests.sdk.conftest import Recorder, passes, where
from tests.worker.test_workers import replace_worker

FIRST = 1 << 40


def log_of(cell):
    return cell._servers.topics[Topic.LOG, 0]


def procedure(cell, **options):
    options = {"root": cell._keys.root, "cell_key": cell._keys.cell.public, **options}
    connection = replace(
        cell._connect(MemoryTransport(cell._servers)), roots=options.pop("roots", ())
    )
    return RecoveryProcedure(connection, **{"timing": cell._timing, **options})


async def recover(cell, during=lambda: False, **options):
    steps = procedure(cell, **options)
    task = asyncio.create_task(steps.carry_out(await steps.plan()))
    await cell._clock.advance(200, until=lambda: during() or task.done())
    await cell._clock.advance(20)
    return task.result()


@pytest.fixture
def declared(cell, tmp_path):
    (tmp_path / "cell.yaml").write_text(
        _declaration(cell._keys, ProvisionSpec("", "", receipts=False))
    )
    return CellFile(tmp_path / "cell.yaml")


@pytest.fixture
async def truncated(cell, owner):
    """The log has lost two epochs of `box`, and the deletion of `gone`."""
    for sandbox in ("gone", "asleep"):
        await cell.authority.admit(sandbox)
    await cell.authority.suspend("asleep")
    await cell.advance(1)
    kept = log_of(cell).end
    await cell.authority.delete("gone")
    await cell.authority.revise("box", policy=b"tighter")
    for generation in "23":
        await cell.authority.restart("box", generation=generation)
        await cell.advance(1)
    del log_of(cell).records[kept:]
    await cell._clock.advance(3)
    assert "or see `recover`" in cell._worker.halted


@pytest.mark.parametrize("condition", [{"if_admitted": True}, {"selector": "team=a"}])
async def test_a_lost_deletion_holds_though_what_it_depended_on_is_lost_too(cell, owner, condition):
    await cell.advance(1)
    kept = log_of(cell).end
    await cell.authority.admit("gone", labels={"team": "a"})
    await cell.authority.delete("gone", **condition)
    await cell.advance(1)
    del log_of(cell).records[kept:]
    await cell._clock.advance(3)
    await recover(cell)
    with pytest.raises(Refused, match="sandbox_deleted"):
        await cell.authority.admit("gone", generation="2")


async def test_a_recovery_stops_everything_and_continues_at_higher_epochs(
    cell, handler, owner, truncated
):
    old_id = owner.id
    done = await recover(cell)
    assert (done.incarnation, done.generations_stopped, done.removals_restored) == (1, 2, 1)
    assert [(s.id, s.phase, s.reason) for s in await cell.authority.sandboxes()] == [
        ("asleep", "stopped", "log_lost"),
        ("box", "stopped", "log_lost"),
        ("gone", "deleted", "deleted"),
    ]
    assert (handler.usable(), owner.ready, owner.id != old_id) == ([], True, True)
    with pytest.raises(Refused, match="sandbox_deleted"):
        await cell.authority.admit("gone")
    for generation in "123":
        with pytest.raises(Refused, match="generation_retired"):
            await cell.authority.restart("box", generation=generation)
    await cell.authority.restart("box", generation="4")
    assert await where(cell, "box") == ("active", "a", FIRST + 1)
    assert handler.sessions[-1].terms.policy == b"tighter"

    cell._servers.store = MemoryStore()
    await replace_worker(cell)
    assert (await cell.authority.lookup("box")).epoch == FIRST + 1


async def test_a_plan_changes_nothing_and_finds_no_damage_in_an_intact_log(cell, owner):
    before = log_of(cell).end
    assert ((await procedure(cell).plan()).damage, log_of(cell).end) == (None, before)


async def test_a_recovery_waits_for_a_lease_whose_record_was_lost(cell, handler):
    kept = log_of(cell).end
    forgotten = await cell.add_replica("a", handler)
    await cell.authority.admit("box")
    await cell.advance(2)
    cell.isolate(forgotten)
    del log_of(cell).records[kept:]

    def never_both():
        assert not (handler.usable() and b"genesis" in log_of(cell).records[-1].value[:40])

    assert handler.usable()
    await recover(cell, during=never_both)
    cell.heal(forgotten)
    await cell.advance(10)
    await cell.authority.admit("box", generation="2")
    assert await where(cell, "box") == ("active", "a", FIRST + 1)


async def test_a_recreated_log_starts_from_the_declaration_and_the_removals(cell, owner, declared):
    await cell.authority.delete("gone")
    await cell.authority.revoke("box", generation="1")
    cell._servers.topics[Topic.LOG, 0] = Partition()
    await cell._clock.advance(3)
    with pytest.raises(InvalidInput, match="nothing survives"):
        await procedure(cell).plan()
    assert (await recover(cell, declared=declared)).removals_restored == 2
    for sandbox, reason in (("gone", "sandbox_deleted"), ("box", "generation_retired")):
        with pytest.raises(Refused, match=reason):
            await cell.authority.admit(sandbox)
    await cell.authority.admit("box", generation="2")
    assert await where(cell, "box") == ("active", "a", FIRST + 1)

    cell._servers.topics[Topic.LOG, 0], cell._servers.store = Partition(), MemoryStore()
    await cell._clock.advance(3)
    another = SigningKey.generate().public
    assert (await procedure(cell, declared=declared, cell_key=another).plan()).incarnation == 2
    cell._servers.topics[Topic.OWNERSHIP, owner._inbox.partition] = Partition()
    assert (await recover(cell, declared=declared)).incarnation == 2, "heartbeats name the first"


async def test_a_snapshot_that_outlives_the_log_is_what_survives(cell, owner):
    await replace_worker(cell, snapshot_events=5)
    for _ in range(10):
        await cell.authority.revise("box")
    await cell.advance(10)
    del log_of(cell).records[2:]
    await recover(cell)
    await replace_worker(cell)
    assert (await cell.authority.inspect("box")).policy_revision == 11


async def test_an_interrupted_recovery_stays_halted_until_it_is_repeated(cell, truncated):
    log_of(cell).append(seal_record(cell._keys.root, "default", 1, 2**42))
    await cell._clock.advance(60)
    assert cell._worker.role == "halted"
    with pytest.raises(InvalidInput, match="1 has been used"):
        await procedure(cell).plan(1)
    assert (await recover(cell)).incarnation == 2
    assert cell._worker.role == "leader"


async def test_only_a_current_root_can_seal_the_log(cell, owner):
    successor = SigningKey.generate()
    await cell.operator.certify(successor.public, "root", cell._keys.root)
    new_cell_key = SigningKey.generate()
    await cell.operator.certify(new_cell_key.public, "cell", successor)
    await replace_worker(cell, key=new_cell_key)
    cell.authority._cells.home.commands._trust._roots[successor.public.id] = successor.public
    cell.operator._channel._trust._roots[successor.public.id] = successor.public
    for key in (cell._keys.cell, cell._keys.root):
        await cell.operator.revoke_key(key.public.id)
    for key in (SigningKey.generate(), new_cell_key, cell._keys.operator, cell._keys.root):
        log_of(cell).append(seal_record(key, "default", 1, 2**42))
        with pytest.raises(InvalidInput, match="not a current root"):
            await procedure(cell, root=key).plan()
    await cell.advance(3)
    assert (await recover(cell, root=successor)).incarnation == 1
    assert cell._worker.chain.writers == {new_cell_key.public.raw}


async def test_a_key_whose_revocation_was_lost_does_not_return(cell, owner, declared):
    kept = log_of(cell).end
    await cell.operator.revoke_key(cell._keys.authority.public.id)
    del log_of(cell).records[kept:]
    await recover(cell, declared=declared)
    call = asyncio.create_task(cell.authority.inspect("box"))
    await cell.advance(3)
    with pytest.raises(Refused, match="key_revoked"):
        await call


async def test_a_leader_that_was_cut_off_during_a_recovery_sends_nothing(cell, owner):
    """When it reconnects, its append lands at exactly the offset that it expected."""
    old_leader, link = cell._worker, cell._links[cell._worker]
    await cell.advance(40)
    link.cut()
    await cell.advance(2)
    expected, log = old_leader.chain.offset, log_of(cell)
    del log.records[2:]
    cell.isolate(owner)
    await recover(cell)
    while log.end < expected:
        log.append(b"filler")
    notices = sum(cell._servers.topics[Topic.OWNERSHIP, n].end for n in (0, 1))
    link.unwritable, link.unreadable = set(), {Topic.REPORTS, Topic.SNAPSHOTS}
    await cell._clock.advance(1)
    assert sum(cell._servers.topics[Topic.OWNERSHIP, n].end for n in (0, 1)) == notices
    assert old_leader.chain.state.incarnation == 1


async def test_a_verifier_fails_closed_and_then_follows_the_new_incarnation(cell, handler, owner):
    follower = Follower(cell._connect(MemoryTransport(cell._servers)))
    cell._run("verifier", follower.run())
    verifier = Verifier([follower], "default", 5)

    async def verify(session, proof):
        call = verifier.verify("box", epoch=session.epoch, challenge="c", proof=proof)
        task = asyncio.create_task(call)
        await cell._clock.advance(6, until=task.done)
        return task.result()

    old = handler.sessions[0], handler.sessions[0].prove("c")
    assert (await verify(*old)).owner == "a"
    log_of(cell).append(seal_record(cell._keys.root, "default", 1, 2**42))
    with pytest.raises(Unavailable, match="has sealed it"):
        await verify(*old)
    await recover(cell)
    await cell.authority.restart("box", generation="2")
    await cell.advance(2)
    with pytest.raises(Fenced):
        await verify(*old)
    new = handler.sessions[-1]
    assert (await verify(new, new.prove("c"))).epoch == 2 * FIRST + 1


async def test_the_wait_covers_outage_grace(tmp_path):
    async with MemoryCell(receipts=True) as cell:
        (tmp_path / "c.yaml").write_text("version: 1\npools: {default: {outage_grace_ms: 60000}}")
        await cell.operator.apply(tmp_path / "c.yaml")
        assert (await procedure(cell).plan()).wait_s == pytest.approx(74.74)


async def test_cell_keys_still_rotate_after_a_recovery(cell, truncated):
    await recover(cell)
    key, handler = SigningKey.generate(), Recorder()
    await cell.operator.certify(key.public, "cell", cell._keys.root)
    await replace_worker(cell, key=key)
    await cell.add_replica("b", handler, capacity=5000)
    for sandbox in ("one", "two"):
        await cell.authority.admit(sandbox)
    await cell.settle()
    assert [passes(session) for session in handler.sessions] == [True]


async def test_the_seal_is_repeated_if_the_leader_misses_it(cell, handler, owner):
    """The log has lost one record, and the seal takes its place."""
    await cell.advance(2)
    cell.isolate(owner)
    cell.heal(owner)
    del log_of(cell).records[-1:]

    def never_both():
        assert not (handler.usable() and b"genesis" in log_of(cell).records[-1].value[:40])

    await recover(cell, during=never_both)
    assert sum(b"recovery" in record.value[:40] for record in log_of(cell).records) > 2


async def test_the_wait_follows_the_leases_and_not_the_operators_own_settings(handler):
    async with MemoryCell(lease=60) as cell:
        kept = log_of(cell).end
        await cell.add_replica("a", handler)
        del log_of(cell).records[kept:]
        assert (await procedure(cell, timing=Timing()).plan()).wait_s == pytest.approx(60.6)


async def test_a_lost_rotation_of_the_root_is_finished_by_its_successor(cell):
    kept, old = log_of(cell).end, cell._keys.root
    successor, cell_key = SigningKey.generate(), SigningKey.generate()
    cell.operator._channel._trust._roots[successor.public.id] = successor.public
    await cell.operator.certify(successor.public, "root", old)
    await cell.operator.certify(cell_key.public, "cell", successor)
    await replace_worker(cell, key=cell_key)
    for key in (cell._keys.cell, old):
        await cell.operator.revoke_key(key.public.id)
    del log_of(cell).records[kept:]
    assert (await procedure(cell, cell_key=cell_key.public).plan()).removals_refused == 1
    done = await recover(cell, root=successor, cell_key=cell_key.public, roots=[successor.public])
    assert (done.removals_refused, cell._worker.chain.roots) == (0, {successor.public.raw})


async def test_a_copy_of_an_old_rehearsal_cannot_roll_the_cell_back(cell, owner):
    tables, root, then_ms = cell._worker.chain.state.copy(), cell._keys.root, cell._clock.wall_ms()
    tables.incarnation = 1
    copies = [seal_record(root, "default", 1, then_ms - 600_000)]
    copies += beginning(root, tables, 0, "a rehearsal", None, then_ms - 600_000)
    await cell.advance(5)
    for record in copies[:-1]:
        log_of(cell).append(record)
    await cell.advance(5)
    log_of(cell).append(copies[-1])
    await cell._clock.advance(5)
    assert "the start of incarnation 1 is missing" in cell._worker.halted


async def test_a_follower_notices_that_another_log_has_grown_in_its_place(cell, owner):
    link = MemoryTransport(cell._servers)
    follower = Follower(cell._connect(link))
    cell._run("follower", follower.run())
    await cell.advance(10)
    link.cut()
    end = log_of(cell).end
    del log_of(cell).records[2:]
    while log_of(cell).end <= end:
        log_of(cell).append(b"signed by a key that it has never heard of")
    link.heal()
    await cell._clock.advance(10)
    assert not follower.following
