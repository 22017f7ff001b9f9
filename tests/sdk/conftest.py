import asyncio

import pytest

from coordinator import Fenced
from coordinator.testing import MemoryCell


def passes(session):
    try:
        session.check()
    except Fenced:
        return False
    return True


class Recorder:
    """A well-behaved handler that keeps every session it was given."""

    def __init__(self):
        self.sessions, self.cancelled = [], []

    async def __call__(self, session):
        self.sessions.append(session)
        try:
            await self.attach(session)
            async for terms in session.revisions():
                session.acknowledge(terms)
        except asyncio.CancelledError:
            self.cancelled.append(session)
            raise

    async def attach(self, session):
        await session.activate()

    def usable(self):
        return [(s.sandbox, s.epoch) for s in self.sessions if passes(s)]


async def where(cell, sandbox):
    await cell.settle()
    status = await cell.authority.inspect(sandbox)
    return status.phase, status.owner, status.epoch


@pytest.fixture
def handler():
    return Recorder()


@pytest.fixture
async def cell():
    async with MemoryCell() as cell:
        yield cell


@pytest.fixture
async def owner(cell, handler):
    """Replica a, on which `box` is active at epoch 1."""
    replica = await cell.add_replica("a", handler)
    await cell.authority.admit("box", policy=b"first")
    assert await where(cell, "box") == ("active", "a", 1)
    return replica
