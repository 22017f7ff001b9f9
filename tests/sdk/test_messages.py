"""What an owner says about a session reaches the sandbox's status, and `wait_for`."""

import asyncio

import pytest

from coordinator import Refused, WaitTimedOut
from tests.sdk.conftest import passes


async def choosy(session):
    if session.terms.policy == b"bad":
        return session.reject("line 1: not a policy")
    await session.activate()
    async for terms in session.revisions():
        if terms.policy == b"bad":
            return session.reject("line 1: not a policy")
        session.acknowledge(terms)
    return None


async def status_of(cell):
    await cell.settle()
    return await cell.authority.inspect("box")


async def test_a_rejection_lasts_through_retries_and_a_good_revision_ends_it_at_once(cell):
    await cell.add_replica("a", choosy)
    await cell.authority.admit("box", policy=b"good")
    await cell.settle()
    await cell.authority.revise("box", policy=b"bad")
    await cell.advance(120)
    with pytest.raises(Refused, match="policy_rejected: line 1: not a policy"):
        await cell.authority.wait_for("box")
    status = await status_of(cell)
    assert (status.phase, status.reason, status.rejected) == ("pending", "policy_rejected", True)
    assert 5 < status.epoch < 20
    await cell.authority.revise("box", policy=b"good")
    status = await status_of(cell)
    assert (status.phase, status.message, status.rejected) == ("active", None, False)


async def test_a_late_rejection_does_not_blame_a_newer_revision(cell):
    decided = asyncio.Event()

    async def slow(session):
        await session.activate()
        async for _ in session.revisions():
            await decided.wait()
            session.reject("not a policy")

    await cell.add_replica("a", slow)
    await cell.authority.admit("box", policy=b"good")
    for policy in (b"bad", b"good"):
        await cell.settle()
        await cell.authority.revise("box", policy=policy)
    await cell.settle()
    decided.set()
    status = await status_of(cell)
    assert (status.epoch, status.phase, status.message) == (2, "active", None)


async def test_an_active_owner_can_report_a_fault_and_its_end(cell, owner, handler):
    [session] = handler.sessions
    session.explain("no answer\n\x1b[2J" + "x" * 1000)
    status = await status_of(cell)
    assert (status.message[:18], len(status.message)) == ("no answer\\n\\x1b[2J", 512)
    assert passes(session)
    with pytest.raises(WaitTimedOut, match="is active; its owner says: no answer"):
        await cell.authority.wait_for("box", timeout=0)
    session.explain(None)
    await cell.settle()
    assert (await cell.authority.wait_for("box")).message is None


async def test_the_last_word_outlasts_a_timeout_but_not_a_suspension(cell):
    async def stuck(session):
        if session.epoch == 1:
            session.explain("cannot reach its runtime")
        await asyncio.Event().wait()

    await cell.add_replica("a", stuck)
    await cell.authority.admit("box")
    await cell.advance(30)
    status = await status_of(cell)
    assert (status.epoch > 1, status.message) == (True, "cannot reach its runtime")
    assert (await cell.authority.suspend("box")).message is None


async def test_a_handlers_error_is_named_without_its_text(cell):
    async def broken(session):
        raise ValueError("the password is hunter2")

    await cell.add_replica("a", broken)
    await cell.authority.admit("box")
    assert (await status_of(cell)).message == "the handler failed with ValueError"


async def test_watching_a_misspelt_workspace_is_refused(cell):
    with pytest.raises(Refused, match="out_of_scope"):
        await anext(cell.authority.watch(workspace="defualt"))
