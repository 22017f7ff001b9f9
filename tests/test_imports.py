import ast
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]


def test_the_import_rules_in_pyproject_hold():
    command = [Path(sys.executable).with_name("lint-imports"), "--no-cache"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def imports_of(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module.partition(".")[0]


def shipped_requirements():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    optional = (line for name, lines in extras.items() if name != "dev" for line in lines)
    found = map(Requirement, (*project["dependencies"], *optional))
    return [each for each in found if each.name != project["name"]]


def test_every_package_that_the_wheel_imports_is_declared():
    declared = {canonicalize_name(each.name) for each in shipped_requirements()}
    files = [*ROOT.glob("coordinator/**/*.py"), *ROOT.glob("streams/*.py")]
    imported = {name for file in files for name in imports_of(file)}
    # Only pytest itself loads the pytest plugin.
    imported -= {*sys.stdlib_module_names, "coordinator", "streams", "pytest"}
    providers = packages_distributions()
    assert {
        name for name in imported if declared.isdisjoint(map(canonicalize_name, providers[name]))
    } == set()


def test_every_dependency_has_a_lower_and_an_upper_bound():
    unbounded = [
        each.name
        for each in shipped_requirements()
        if {specifier.operator for specifier in each.specifier} != {">=", "<"}
    ]
    # Its major version rises with every release, and a cap would hold back security fixes.
    assert unbounded == ["cryptography"]


def test_the_sdk_works_beside_a_users_own_streams_and_schemas(tmp_path):
    for module in ("streams", "schemas"):
        (tmp_path / f"{module}.py").write_text("raise SystemExit('imported by the SDK')")
    code = "import sys, coordinator, coordinator.testing; sys.exit('faust' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=tmp_path).returncode == 0
