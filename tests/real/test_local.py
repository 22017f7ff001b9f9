"""The local stack, when the command that manages it is killed."""

import signal
import subprocess
import sys

import psutil
import pytest

from coordinator.dev.local.processes import is_free
from coordinator.dev.local.stack import Stack
from tests.real.conftest import until

KILLED_WHILE_STARTING_REDIS = """
import asyncio, os, signal, sys
from pathlib import Path
from coordinator.dev.local.stack import Stack

save = Stack._save

def die(stack, **changes):
    if "processes" not in changes or sys.argv[2] == "after":
        save(stack, **changes)
    if "processes" in changes:
        print(changes["processes"][-1].pid, flush=True)
        os.kill(os.getpid(), signal.SIGKILL)

Stack._save = die
asyncio.run(Stack(Path(sys.argv[1])).up())
"""


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("when", ["before", "after"])
async def test_killing_up_as_it_records_a_server_leaves_no_orphan(tmp_path, when):
    command = [sys.executable, "-c", KILLED_WHILE_STARTING_REDIS, tmp_path, when]
    killed = subprocess.run(command, capture_output=True, text=True)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    stack = Stack(tmp_path, dies_with_parent=True)
    stack.down(0)
    await until(lambda: has_ended(int(killed.stdout)))
    address = stack.address("redis")
    assert is_free(int(address.rpartition(":")[2]))
    try:
        await stack.start_servers("redis")
        assert [process.address for process in stack.running()] == [address]
    finally:
        stack.down(0)
