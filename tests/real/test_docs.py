import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from coordinator import SigningKey
from coordinator.dev.local.processes import free_port
from coordinator.dev.local.stack import Stack
from tests.test_docs import ROOT, blocks

PATH = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"


@pytest.mark.parametrize("receipts", [True, False])
async def test_the_example_supervisor_prints_what_the_guide_says(deploy, receipts):
    async with deploy(receipts=receipts) as cell:
        environment = {**os.environ, "COORDINATOR_CONFIG": str(cell.path)}
        command = [sys.executable, ROOT / "examples" / "supervisor.py"]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert ([done.stdout], done.stderr) == (blocks("docs/supervisor.md", "text"), "")


def run_session(script, folder, config=None):
    """Run a script and return its output. Stop whatever it leaves in the background."""
    environment = {**os.environ, "PATH": PATH} | (
        {"COORDINATOR_CONFIG": str(config)} if config else {}
    )
    command = ["bash", "-ec", f"trap 'kill -KILL $(jobs -p) 2>/dev/null || true' EXIT\n{script}"]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert (done.returncode, "Traceback" in done.stderr) == (0, False), done.stdout + done.stderr
    return done.stdout


def test_the_readmes_session_runs(tmp_path):
    try:
        printed = run_session(blocks("README.md", "sh")[1], tmp_path)
    finally:
        Stack(tmp_path / "stack").down(0)
    rows = [line.split() for line in printed.splitlines()[-2:]]
    assert [(row[0], row[3]) for row in rows] == [("box-1", "suspended"), ("box-2", "active")]


async def test_the_api_guides_session_runs(deploy):
    async with deploy() as cell:
        url = await cell.start_api()
        script = blocks("docs/api.md", "sh")[1].replace("http://127.0.0.1:8420", url)
        run_session(script, cell.directory, cell.path)
        assert (await cell.authority.inspect("box-1")).phase == "suspended"


@pytest.mark.long
async def test_the_auditors_session_runs(deploy):
    async with deploy() as cell:
        await cell.start_replica("a")
        await cell.authority.admit("box-1")
        await cell.active("box-1")
        printed = run_session(blocks("docs/audit.md", "sh")[0], cell.directory, cell.path)
    assert ("was active with a " in printed, "Trimmed" in printed) == (True, True)


async def test_the_pools_and_security_guides_commands_run(deploy):
    script = "".join(blocks("docs/pools.md", "sh") + blocks("docs/security.md", "sh"))
    async with deploy(workspace="acme") as cell:
        keys = [str(SigningKey.generate().public)]
        pool = {"placement": "dedicated", "receipts": "waived", "enrolment_keys": keys}
        await cell.declare(pools={"acme-dedicated": pool})
        await cell.start_replica("first")
        printed = run_session(script, cell.directory, cell.path)
        assert [replica.state for replica in await cell.operator.replicas()] != ["live"]
    assert ("990" in printed, "SETUSER api " in printed) == (True, True)


async def test_the_gateway_guides_session_runs(deploy):
    async with deploy() as cell:
        await cell.start_replica("a")
        printed = run_session("".join(blocks("docs/gateways.md", "sh")), cell.directory, cell.path)
    assert ("+# reviewed" in printed, 'reason "ticket 4711"' in printed) == (True, True)


async def test_the_proxy_guides_session_runs(deploy):
    _, script = blocks("docs/proxy.md", "sh")
    for port in ("8443", "7443", "3128"):
        script = script.replace(port, str(free_port()))
    async with deploy(receipts=True) as cell:
        # The guide's host gets a loopback address, so that no name is looked up.
        aliased = "aliases: {api.example.com: 127.0.0.1}\ndecision_log:"
        printed = run_session(script.replace("decision_log:", aliased), cell.directory, cell.path)
    assert "no rule allows DELETE /items" in printed.splitlines()[-1]


@pytest.mark.long
def test_the_confinement_guides_session_runs(tmp_path):
    [script] = blocks("docs/confinement.md", "sh")
    try:
        printed = run_session("exec 2>&1\n" + script.replace("7443", str(free_port())), tmp_path)
    finally:
        Stack(tmp_path / "stack").down(0)
    assert ((tmp_path / "work" / "inside").exists(), (tmp_path / "keys" / "outside").exists()) == (
        True,
        False,
    )
    assert ("response 403" in printed, "the agent was ended" in printed) == (True, True)


@pytest.mark.long
def test_the_sidecar_guides_session_runs(tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    try:
        printed = run_session(blocks("docs/other-languages.md", "sh")[0], tmp_path)
    finally:
        Stack(tmp_path / "stack").down(0)
    assert ("mine" in printed, "suspended" in printed) == (True, True)


@pytest.mark.long
def test_a_users_own_test_gets_the_lab(tmp_path):
    (tmp_path / "test_mine.py").write_text(blocks("docs/chaos.md", "python")[0])
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q"], cwd=tmp_path, capture_output=True, text=True
    )
    assert "1 passed" in done.stdout, done.stdout
