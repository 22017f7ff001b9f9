import json
import os
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import psutil
import pytest

from coordinator.dev.demo.steps import STEPS
from coordinator.dev.local.processes import python
from tests.real.conftest import until

ROOT = Path(__file__).parents[2]


def started_in(folder):
    """Whatever still runs with `folder` as its TMPDIR."""
    found = []
    for process in psutil.process_iter(["environ", "cwd", "status"]):
        marked = (process.info["environ"] or {}).get("TMPDIR") == str(folder)
        if marked or (process.info["cwd"] or "").startswith(str(folder)):
            found.append(process)
    return found


@pytest.fixture
def scratch(tmp_path):
    (tmp_path / "scratch").mkdir()
    return tmp_path / "scratch"


def test_the_demo_runs_from_a_wheel_beside_a_users_own_modules(tmp_path, scratch):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    for module in ("streams", "schemas"):
        (tmp_path / f"{module}.py").write_text("raise SystemExit('the wrong module')")
    environment = {
        **os.environ,
        "PYTHONPATH": str(tmp_path / "site"),
        "TMPDIR": str(scratch),
        "COORDINATOR_KAFKA__BOOTSTRAP": "meant for another deployment",
    }
    command = python("coordinator", "demo", "--json")
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    printed = json.loads(done.stdout)
    assert printed["ok"]
    assert [(scene["name"], scene["ok"]) for scene in printed["scenes"]] == [
        (s, True) for s in STEPS
    ]
    assert (started_in(scratch), list(scratch.iterdir())) == ([], [])


@pytest.mark.parametrize("moment", ["while Kafka starts", "while a replica is paused"])
@pytest.mark.long
async def test_ctrl_c_leaves_nothing_behind(scratch, moment):
    def reached():
        if moment == "while Kafka starts":
            return any(scratch.glob("*/logs/kafka.log"))
        return any(p.info["status"] == psutil.STATUS_STOPPED for p in started_in(scratch))

    with subprocess.Popen(
        python("coordinator", "demo"),
        env={**os.environ, "TMPDIR": str(scratch)},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    ) as demo:
        try:
            await until(reached)
        finally:
            demo.send_signal(signal.SIGINT)
        complaints = demo.communicate()[1]
    assert (demo.returncode, "Traceback" in complaints) == (130, False)
    assert (started_in(scratch), list(scratch.iterdir())) == ([], [])
