"""With no option and no code for it, SIGTERM drains a replica."""

import asyncio
import signal
import sys

import pytest

from tests.real.conftest import until

PROGRAM = """
import asyncio, signal, sys
from coordinator import Replica, run_replicas

async def supervise(session):
    await session.activate()
    await asyncio.Future()

async def main():
    async with Replica.connect(sys.argv[1], name="old", timeout=60) as replica:
        if sys.argv[2] == "own handler":
            signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
        serving = asyncio.create_task(replica.serve(supervise))
        await asyncio.Future()

if sys.argv[2] == "with a parent":
    sys.exit(run_replicas(lambda number: asyncio.run(main()), sys.argv[1]))
asyncio.run(main())
"""


@pytest.mark.parametrize(
    ("kind", "code", "cause"),
    [
        ("command", 0, "drained"),
        ("program", -signal.SIGTERM, "drained"),
        ("with a parent", 0, "drained"),
        ("own handler", 7, None),
    ],
)
async def test_sigterm_drains_a_replica_unless_its_program_handles_it(deploy, kind, code, cause):
    async with deploy() as cell:
        if kind == "command":
            process, child = await cell.start_replica("old")
        else:
            process, child = cell.spawn("old", [sys.executable, "-c", PROGRAM, cell.path, kind])
        await cell.authority.admit("box")
        await cell.active("box")
        await cell.add_replica("new")
        await until(lambda: successor_is_live(cell))

        process.send(signal.SIGTERM)
        assert await asyncio.to_thread(child.wait, 60) == code
        assert (await cell.active("box", above=1)).owner == "new"
        ordered = await cell.cli("audit", "events", "--kind", "release_requested")
        assert [event["reason"] for event in ordered] == ([cause] if cause else [])


async def successor_is_live(cell):
    return ("new", "live") in [(r.name, r.state) for r in await cell.operator.replicas()]
