import os
import subprocess
import sys
from pathlib import Path

import pytest

from coordinator.local.stack import Stack
from tests.test_docs import ROOT, blocks

PATH = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"


@pytest.mark.parametrize("receipts", [True, False])
async def test_the_example_supervisor_prints_what_the_guide_says(deploy, receipts):
    async with deploy(receipts=receipts) as cell:
        environment = {**os.environ, "COORDINATOR_CONFIG": str(cell.path)}
        command = [sys.executable, ROOT / "examples" / "supervisor.py"]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert ([done.stdout], done.stderr) == (blocks("docs/supervisor.md", "text"), "")


def test_the_readmes_session_runs(tmp_path):
    script = blocks("README.md", "sh")[1]
    try:
        done = subprocess.run(
            ["bash", "-ec", f"trap 'kill $(jobs -p) 2>/dev/null || true' EXIT\n{script}"],
            cwd=tmp_path,
            env={**os.environ, "PATH": PATH},
            capture_output=True,
            text=True,
        )
    finally:
        Stack(tmp_path / "stack").down(0)
    assert done.returncode == 0, done.stderr
    rows = [line.split() for line in done.stdout.splitlines()[-2:]]
    assert [(row[0], row[3]) for row in rows] == [("box-1", "suspended"), ("box-2", "active")]


async def test_the_api_guides_session_runs(deploy):
    async with deploy() as cell:
        script = blocks("docs/api.md", "sh")[1].replace(
            "http://127.0.0.1:8420", await cell.start_api()
        )
        environment = {**os.environ, "PATH": PATH, "COORDINATOR_CONFIG": str(cell.path)}
        done = subprocess.run(["bash", "-ec", script], env=environment, capture_output=True)
        assert done.returncode == 0, done.stderr
        assert (await cell.authority.inspect("box-1")).phase == "suspended"


async def test_the_auditors_session_runs(deploy):
    async with deploy() as cell:
        await cell.start_replica("a")
        await cell.authority.admit("box-1")
        await cell.active("box-1")
        environment = {**os.environ, "PATH": PATH, "COORDINATOR_CONFIG": str(cell.path)}
        command = ["bash", "-ec", blocks("docs/audit.md", "sh")[0]]
        done = subprocess.run(
            command, env=environment, cwd=cell.directory, capture_output=True, text=True
        )
    assert done.returncode == 0, done.stderr
    assert ("was active with a " in done.stdout, "Trimmed" in done.stdout) == (True, True)


def test_a_users_own_test_gets_the_lab(tmp_path):
    (tmp_path / "test_mine.py").write_text(blocks("docs/chaos.md", "python")[0])
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q"], cwd=tmp_path, capture_output=True, text=True
    )
    assert "1 passed" in done.stdout, done.stdout
