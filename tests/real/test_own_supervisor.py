"""The Go supervisor passes the conformance run, and copies that break a rule fail it."""

import shutil
import subprocess
from pathlib import Path

import pytest

from tests.real.conftest import coordinator_json

GO = Path(__file__).parents[2] / "examples" / "go"
SHORT = "--scenario", "pause-sidecar", "--lease", 4, "--duration", 9, "--rate", 30
BROKEN = {
    "skips its check": (
        "supervisor/main.go",
        "terms, err := session.Check()",
        "terms, err := session.Info.GetTerms(), error(nil)",
    ),
    "ignores the deadline": ("replica/session.go", "Now() >= s.replica.deadline.Load()", "false"),
}


def built(folder, file=None, old="", new=""):
    shutil.copytree(GO, source := folder / "go")
    if file:
        text = (source / file).read_text()
        assert old in text
        (source / file).write_text(text.replace(old, new))
    subprocess.run(["go", "build", "-o", folder / "mine", "./supervisor"], cwd=source, check=True)
    return "--supervisor", "./mine"


@pytest.mark.clients
@pytest.mark.long
def test_the_go_supervisor_stops_while_its_sidecar_is_paused(tmp_path):
    done = coordinator_json("chaos", "run", *SHORT, *built(tmp_path), cwd=tmp_path)
    assert (done["verdict"], done["faults"]) == ("passed", 1)


@pytest.mark.long
@pytest.mark.timeout(600)
@pytest.mark.parametrize("fault", [None, *BROKEN])
def test_mixed_passes_the_go_supervisor_and_fails_a_broken_copy(tmp_path, fault):
    options = "--lease", 6, "--duration", 20 if fault else 120, "--rate", 50
    program = built(tmp_path, *BROKEN.get(fault, ()))
    done = coordinator_json("chaos", "run", *options, *program, cwd=tmp_path, code=int(bool(fault)))
    assert done["verdict"] == ("violated" if fault else "passed")
    broken = [each for each in done["findings"] if each["guarantee"] in (1, 4)]
    assert bool(broken) == bool(fault)
    assert all(
        "supervisor-" in each["text"] and "--supervisor ./mine" in each["repeat"] for each in broken
    )
