"""Kubernetes and its tools, from conda-forge."""

import asyncio
import json
import shutil
import subprocess
import tempfile
from pathlib import Path

import yaml

from coordinator.dev.local import programs
from tests.test_docs import ROOT

DEPLOY = ROOT / "deploy"
EXAMPLE = DEPLOY / "chart" / "example-values.yaml"
AGENT_SANDBOX = "v1.0.13"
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
    done = await asyncio.to_thread(
        subprocess.run, words, input=given, capture_output=True, text=True
    )
    assert not (check and done.returncode), done.stdout + done.stderr
    return done


def agent_sandbox_source():
    """Return the folder of kubernetes-sigs/agent-sandbox, which Go fetches and verifies."""
    fetching = ["go", "mod", "download", "-json", f"sigs.k8s.io/agent-sandbox@{AGENT_SANDBOX}"]
    done = subprocess.run(fetching, cwd=tempfile.gettempdir(), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return Path(json.loads(done.stdout)["Dir"])


def agent_sandbox_controller():
    """The first build takes about five minutes."""
    program = programs.cache() / f"agent-sandbox-controller-{AGENT_SANDBOX}"
    if not program.exists():
        building = ["go", "build", "-o", program, "./cmd/agent-sandbox-controller"]
        subprocess.run(building, cwd=agent_sandbox_source(), check=True)
    return program


async def render(values, example_pools=True):
    """Render the chart with `values` merged over the example's."""
    example = yaml.safe_load(EXAMPLE.read_text()) | ({} if example_pools else {"pools": {}})
    options = "--values", "-", "--namespace", "coordinator"
    given = json.dumps(merged(example, values))
    done = await run("helm", "template", "cell", DEPLOY / "chart", *options, given=given)
    return [each for each in yaml.safe_load_all(done.stdout) if each]


def merged(base, changes):
    if not (isinstance(base, dict) and isinstance(changes, dict)):
        return changes
    both = base | {key: merged(base.get(key), value) for key, value in changes.items()}
    return {key: value for key, value in both.items() if value is not None}


def sandbox_example():
    """Return the example pod and its NetworkPolicy."""
    return list(yaml.safe_load_all((DEPLOY / "sandbox.yaml").read_text()))
