import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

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
    assert ([done.stdout], done.stderr) == (blocks("docs/guides/supervisor.md", "text"), "")


def run_session(script, folder, config=None):
    """Run a script and return its output. Stop whatever it leaves in the background."""
    environment = {**os.environ, "PATH": PATH} | (
        {"COORDINATOR_CONFIG": str(config)} if config else {}
    )
    command = ["bash", "-ec", f"trap 'kill -KILL $(jobs -p) 2>/dev/null || true' EXIT\n{script}"]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "start_new_session": True}
    with subprocess.Popen(command, cwd=folder, env=environment, text=True, **options) as shell:
        try:
            printed, errors = shell.communicate()
        except BaseException:  # such as the test's timeout, after which the trap does not run
            os.killpg(shell.pid, signal.SIGKILL)
            raise
    assert (shell.returncode, "Traceback" in errors) == (0, False), printed + errors
    return printed


def test_the_readmes_session_runs(tmp_path):
    try:
        printed = run_session(blocks("README.md", "sh")[1], tmp_path)
    finally:
        Stack(tmp_path / "stack").down(0)
    rows = [line.split() for line in printed.splitlines()[-2:]]
    assert [(row[0], row[3]) for row in rows] == [("box-1", "suspended"), ("box-2", "active")]


def script_of(page, *replaced_ports):
    script = "".join(blocks(f"docs/{page}.md", "sh"))
    for port in replaced_ports:
        script = script.replace(port, str(free_port()))
    return script


def on_its_own_stack(script, folder):
    try:
        return run_session(f"exec 2>&1\n{script}", folder)
    finally:
        Stack(folder / "stack").down(0)


@pytest.mark.timeout(600)
def test_the_tutorial_runs_and_shows_what_it_says(tmp_path):
    printed = on_its_own_stack(script_of("tutorial", "8000", "7443"), tmp_path)
    _, refused, answers, _, diff, _ = blocks("docs/tutorial.md", "text")
    for expected in (refused, answers.removesuffix("...\n"), diff):
        assert re.search(re.escape(expected).replace("8000", r"\d+"), printed), printed
    assert re.search(r"denied +GET http://files.test:\d+/news .* no rule allows GET /news", printed)
    assert re.search(r"^box +default +1 +active +supervisor-\d +2 ", printed, re.MULTILINE), printed
    assert re.search(r"^(\d+)\n\1$", printed, re.MULTILINE), "the suspended agent made progress"
    assert 'reason "it needs the news"' in printed
    assert "the agent was ended" in (tmp_path / "runtime.log").read_text()


@pytest.mark.long
@pytest.mark.timeout(900)
def test_the_guides_for_the_local_stack_run_one_after_another(tmp_path):
    start, stop = blocks("docs/guides/running.md", "sh")
    pages = "tenants", "gateways", "sleep", "usage", "security", "page"
    (tmp_path / "example.py").write_text(blocks("docs/guides/python.md", "python")[0])
    script = start + "".join(script_of(f"guides/{page}") for page in pages) + "python example.py\n"
    script += "until curl -sf http://127.0.0.1:8420/readyz; do sleep 0.2; done\n"
    script += blocks("docs/reference/api.md", "sh")[1] + script_of("concepts/placement")
    script = f"export COORDINATOR_API__LISTEN=8420\n{script}".replace("8420", str(free_port()))
    printed = on_its_own_stack(script + script_of("guides/audit") + stop, tmp_path)
    for words in ("+# reviewed", 'reason "ticket 4711"', "SETUSER api ", "990", "WAKES"):
        assert words in printed
    for words in ("first 1", '"phase":"releasing"', "was active with first ", "would trim"):
        assert words in printed


@pytest.mark.long
def test_the_proxy_guides_denial_is_reviewed_and_allowed(tmp_path):
    script = blocks("docs/guides/proxy.md", "sh")[0] + script_of("guides/requests")
    printed = on_its_own_stack(script, tmp_path)
    assert ("no rule allows DELETE /items" in printed, "method: DELETE" in printed) == (True, True)
    assert '"denied"' in (tmp_path / "requests.csv").read_text()


@pytest.mark.long
def test_the_guide_to_faults_runs(tmp_path):
    run_session(script_of("guides/faults"), tmp_path)
    assert "kill-replica" in (tmp_path / "chaos-report.html").read_text()


@pytest.mark.long
async def test_the_proxy_guides_session_runs(deploy):
    _, script = blocks("docs/guides/proxy.md", "sh")
    for port in ("8443", "7443", "3128"):
        script = script.replace(port, str(free_port()))
    async with deploy(receipts=True) as cell:
        # The guide's host gets a loopback address, so that no name is looked up.
        aliased = "aliases: {api.example.com: 127.0.0.1}\ndecision_log:"
        printed = run_session(script.replace("decision_log:", aliased), cell.directory, cell.path)
    assert "no rule allows DELETE /items" in printed.splitlines()[-1]


@pytest.mark.long
def test_the_confinement_guides_session_runs(tmp_path):
    printed = on_its_own_stack(script_of("guides/confinement", "7443"), tmp_path)
    assert ((tmp_path / "work" / "inside").exists(), (tmp_path / "keys" / "outside").exists()) == (
        True,
        False,
    )
    assert ("response 403" in printed, "the agent was ended" in printed) == (True, True)


@pytest.mark.long
def test_the_sidecar_guides_session_runs(tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    printed = on_its_own_stack(script_of("guides/other-languages"), tmp_path)
    assert ("mine" in printed, "suspended" in printed) == (True, True)


@pytest.mark.long
def test_a_users_own_test_gets_the_lab(tmp_path):
    (tmp_path / "test_mine.py").write_text(blocks("docs/guides/faults.md", "python")[0])
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q"], cwd=tmp_path, capture_output=True, text=True
    )
    assert "1 passed" in done.stdout, done.stdout
