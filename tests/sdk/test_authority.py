import asyncio
import uuid

import pytest

from coordinator import (
    InvalidInput,
    OutcomeUnknown,
    Reason,
    Refused,
    SigningKey,
    Unavailable,
    WaitTimedOut,
)
from coordinator.engine.leader import commands
from coordinator.protocol.replies import Reply
from coordinator.testing.store import MemoryStore
from coordinator.transport.ports import Topic


async def after(cell, seconds, call):
    task = asyncio.ensure_future(call)
    await cell.advance(seconds)
    assert task.done()
    return task.result()


async def test_the_reply_names_the_owner_and_a_lookup_is_never_older(cell, owner):
    admitted = await cell.authority.admit(str(uuid.uuid4()))
    assert (admitted.phase, admitted.owner, admitted.receipts_waived) == ("reserved", "a", True)
    assert (await after(cell, 1, cell.authority.lookup(admitted.id))).version >= admitted.version


async def test_a_lost_reply_is_retried_with_no_second_effect(cell, owner):
    cell._links[cell._worker].swallowed.add(Topic.REPLIES)
    call = asyncio.ensure_future(cell.authority.revise("box"))
    await cell.advance(2)
    cell._links[cell._worker].heal()
    assert (await after(cell, 2, call)).policy_revision == 2
    assert (await cell.authority.inspect("box")).policy_revision == 2


async def test_no_reply_is_unknown_and_the_command_id_settles_it(cell, owner):
    cell._links[cell._worker].swallowed.add(Topic.REPLIES)
    with pytest.raises(OutcomeUnknown, match="no worker") as unknown:
        await after(cell, 10.5, cell.authority.revise("box"))
    cell._links[cell._worker].heal()
    again = await cell.authority.revise("box", command_id=unknown.value.command_id)
    assert again.policy_revision == 2


async def test_each_outage_is_named_and_affects_only_its_own_calls(cell, owner):
    link = cell._links[cell.authority]
    link.redis_down = True
    with pytest.raises(Unavailable, match="Redis"):
        await cell.authority.lookup("box")
    assert (await cell.authority.revise("box")).policy_revision == 2
    link.cut()
    link.redis_down = False
    with pytest.raises(OutcomeUnknown, match="Kafka") as failure:
        await after(cell, 10.5, cell.authority.suspend("box"))
    assert failure.value.service == "kafka"
    assert (await cell.authority.lookup("box")).phase == "active"


async def test_a_flushed_redis_never_passes_for_an_unknown_sandbox(cell, owner):
    cell._links[cell._worker].redis_down = True
    cell._servers.store = MemoryStore()
    with pytest.raises(Unavailable, match="not caught up"):
        await after(cell, 10.5, cell.authority.lookup("box"))
    cell._links[cell._worker].heal()
    assert (await after(cell, 2, cell.authority.lookup("box"))).owner == "a"
    assert await cell.authority.lookup("never-admitted") is None


async def test_a_key_that_the_cell_does_not_know_is_refused_by_name(cell):
    stranger = cell._authority(SigningKey.generate())
    cell._hold(stranger, stranger._cells.open())
    with pytest.raises(Refused) as refused:
        await after(cell, 2, stranger.admit("box"))
    assert refused.value.reason == Reason.UNKNOWN_KEY


@pytest.mark.parametrize(
    ("sandbox", "options", "named"),
    [
        ("", {}, "sandbox"),
        ("a\nb", {}, "whitespace"),
        ("a\u00a0b", {}, "whitespace"),
        ("\udc80", {}, "sandbox"),
        ("x" * 257, {}, "256"),
        ("box", {"generation": "x" * 65}, "generation"),
        ("box", {"policy": "text"}, "policy"),
        ("box", {"policy_hash": "abc"}, "64 hex"),
        ("box", {"provider_revision": 2**64}, "provider_revision"),
        ("box", {"runtime_key": b"raw"}, "PublicKey"),
        ("box", {"command_id": ""}, "id"),
    ],
)
async def test_bad_arguments_are_named_and_never_sent(cell, sandbox, options, named):
    with pytest.raises(InvalidInput, match=named):
        await cell.authority.admit(sandbox, **options)
    assert cell._servers.topics[Topic.COMMANDS, 0].records == []


async def test_the_largest_command_fits_an_envelope(cell):
    wide = "\N{GRINNING FACE}" * 256
    calls = [
        cell.authority.admit(
            wide[:-1] + str(n), policy=bytes([n]) * 256 * 1024, command_id=wide[n:]
        )
        for n in range(3)
    ]
    assert [status.phase for status in await asyncio.gather(*calls)] == ["pending"] * 3


async def test_concurrent_commands_share_envelopes_and_listing_pages_through_them(cell):
    names = [f"s{number:04}" for number in range(1200)]
    await asyncio.gather(*map(cell.authority.admit, names))
    await cell.settle()
    assert len(cell._servers.topics[Topic.COMMANDS, 0].records) < 20
    assert [status.id for status in await cell.authority.sandboxes()] == names


async def test_waiting_ends_with_the_phase_or_with_why_not(cell, handler):
    await cell.authority.admit("box")
    with pytest.raises(WaitTimedOut, match=r"pending \(no_replicas\)"):
        await after(cell, 2, cell.authority.wait_for("box", timeout=1))
    waiting = asyncio.ensure_future(cell.authority.wait_for("box"))
    await cell.add_replica("a", handler)
    assert (await after(cell, 1, waiting)).owner == "a"
    await cell.authority.revoke("box", generation="1")
    with pytest.raises(Refused, match="revoked"):
        await after(cell, 1, cell.authority.wait_for("box"))


async def test_a_watch_misses_no_latest_state_across_a_loss_of_redis(cell, owner):
    seen = []

    async def watch():
        async for status in cell.authority.watch():
            seen.append(status)

    cell._run("watch", watch())
    await cell.advance(1)
    cell._servers.store = MemoryStore()
    await cell.authority.suspend("box")
    await cell.advance(2)
    await cell.authority.resume("box")
    await cell.advance(1)
    story = [(status.phase, status.epoch) for status in seen]
    assert story == [("active", 1), ("suspended", 1), ("active", 2)]
    assert await anext(cell.authority.watch(after=seen[1].version)) == seen[2]


async def test_the_refusal_of_an_expired_copy_does_not_answer_a_later_call(cell, owner):
    cell._links[cell._worker].cut()
    with pytest.raises(OutcomeUnknown):
        await after(cell, 75, cell.authority.suspend("box", command_id="x"))
    again = asyncio.ensure_future(cell.authority.suspend("box", command_id="x"))
    await cell.advance(0.5)
    cell._links[cell._worker].heal()
    assert (await after(cell, 2, again)).reason == "suspended"


async def test_a_reply_with_no_status_leaves_the_outcome_unknown(cell, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(commands, "_reply", lambda cx, senders, ask, _: Reply(digest=ask.digest))
        with pytest.raises(OutcomeUnknown, match="no status"):
            await cell.operator.describe()
        with pytest.raises(OutcomeUnknown, match="no status") as unknown:
            await cell.authority.admit("box")
    assert (await cell.authority.admit("box", command_id=unknown.value.command_id)).id == "box"


async def test_a_row_under_another_id_is_not_taken_for_that_sandbox(cell):
    for name in ("box", "other"):
        await cell.authority.admit(name)
    await cell.settle()
    rows = cell._servers.store.sandboxes["default"]
    rows["box"] = rows["other"]
    for read in (cell.authority.lookup("box"), cell.authority.sandboxes()):
        with pytest.raises(Unavailable, match="another sandbox's id"):
            await read
    assert (await cell.authority.lookup("other")).id == "other"
