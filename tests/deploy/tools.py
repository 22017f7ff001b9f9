"""Kubernetes and its tools, from conda-forge."""

import json
import shutil
import subprocess

import yaml

from coordinator.dev.local import programs
from tests.test_docs import ROOT

DEPLOY = ROOT / "deploy"
EXAMPLE = DEPLOY / "chart" / "example-values.yaml"
PACKAGES = {
    **dict.fromkeys(
        ("kube-apiserver", "kube-scheduler", "kube-controller-manager"), "kubernetes-server==1.34.3"
    ),
    "kubectl": "kubernetes-client==1.34.3",
    "helm": "kubernetes-helm==4.2.0",
    "docker-compose": "docker-compose==5.5.1",
    "etcd": "etcd==3.4.16",
}


async def find(command):
    """Return a pinned tool, so that every run checks the same versions. promtool comes from
    PATH."""
    if command == "promtool":
        assert shutil.which(command), "promtool must be on PATH; Debian has it in prometheus"
        return command
    return str(await programs.fetch(command, PACKAGES[command]))


async def run(command, *arguments, given=None, check=True):
    words = [await find(command), *map(str, arguments)]
    done = subprocess.run(words, input=given, capture_output=True, text=True)
    assert not (check and done.returncode), done.stdout + done.stderr
    return done


async def render(values, example_pools=True):
    """Render the chart with `values` merged over the example's."""
    example = yaml.safe_load(EXAMPLE.read_text()) | ({} if example_pools else {"pools": {}})
    options = "--values", "-", "--namespace", "coordinator"
    given = json.dumps(_over(example, values))
    done = await run("helm", "template", "cell", DEPLOY / "chart", *options, given=given)
    return [each for each in yaml.safe_load_all(done.stdout) if each]


def _over(base, changes):
    if not (isinstance(base, dict) and isinstance(changes, dict)):
        return changes
    merged = base | {key: _over(base.get(key), value) for key, value in changes.items()}
    return {key: value for key, value in merged.items() if value is not None}


def sandbox_example():
    """Return the example pod and its NetworkPolicy."""
    return list(yaml.safe_load_all((DEPLOY / "sandbox.yaml").read_text()))
