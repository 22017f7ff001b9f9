import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_import_rules_in_pyproject_hold():
    command = [Path(sys.executable).with_name("lint-imports"), "--no-cache"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_the_sdk_works_beside_a_users_own_streams_and_schemas(tmp_path):
    for module in ("streams", "schemas"):
        (tmp_path / f"{module}.py").write_text("raise SystemExit('imported by the SDK')")
    code = "import sys, coordinator, coordinator.testing; sys.exit('faust' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=tmp_path).returncode == 0
