"""The chart and the example sandbox, on a real API server and a real scheduler."""

from collections import Counter, defaultdict
from copy import deepcopy

import pytest
import pytest_asyncio

from tests.deploy.cluster import KubernetesCluster
from tests.deploy.tools import DEPLOY, EXAMPLE, render, run, sandbox_example
from tests.real.conftest import coordinator_json

pytestmark = [
    pytest.mark.deploy,
    pytest.mark.asyncio(loop_scope="module"),
    pytest.mark.timeout(900),
]

NODES, SLOTS, REPLICAS, BATCH = 10, 100, 10, 100
ROLE = "sandbox-coordinator/role"


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def cluster(tmp_path_factory):
    made = KubernetesCluster(tmp_path_factory.mktemp("cluster"))
    try:
        await made.start()
        yield made
    finally:
        made.processes.kill_all()


def sandbox(name, group):
    pod, _ = sandbox_example()
    pod["metadata"]["name"], pod["spec"]["nodeSelector"] = name, {"group": group}
    return pod


async def test_the_chart_installs_under_the_restricted_level_and_spreads_its_pods(cluster):
    await cluster.add_namespace("coordinator")
    await cluster.add_nodes("chart", 3, SLOTS)
    await run("helm", "lint", "--strict", DEPLOY / "chart", "--values", EXAMPLE)
    into = f"--kubeconfig={cluster.config}", "--namespace=coordinator", "--values", EXAMPLE
    assert (await run("helm", "install", "cell", DEPLOY / "chart", *into)).stderr == ""
    await cluster.apply(rendered := await render({}), "coordinator")
    await cluster.apply([sandbox("box", "chart"), sandbox_example()[1]], "coordinator")

    own = {"supervisor": {"image": "mine:1", "args": ["-v"]}, "autoscaling": {"enabled": False}}
    await cluster.add_namespace("own")
    await cluster.apply(with_own := await render({"pools": {"acme": own}}), "own")
    pods = (each["spec"]["template"]["spec"] for each in with_own if each["kind"] == "Deployment")
    [(sidecar, program)] = (pod["containers"] for pod in pods if len(pod["containers"]) == 2)
    assert f"--socket={program['env'][0]['value']}" in sidecar["args"]
    assert program["volumeMounts"] == [sidecar["volumeMounts"][-1]]
    confined = DEPLOY / "confined-sandbox.yaml"
    await run(
        "kubectl", "apply", *into[:2], "--dry-run=server", "--warnings-as-errors", "-f", confined
    )

    # No autoscaler runs here, so an autoscaled pool keeps the one pod that it starts with.
    wanted = sum(
        each["spec"].get("replicas", 1) for each in rendered if each["kind"] == "Deployment"
    )
    nodes = defaultdict(list)
    for pod in await cluster.scheduled_pods("coordinator", wanted + 3 + 1):
        nodes[pod["metadata"]["labels"].get("app.kubernetes.io/component")].append(
            pod["spec"]["nodeName"]
        )
        assert not any("serviceAccountToken" in str(volume) for volume in pod["spec"]["volumes"])
    assert all(len(set(own)) == len(own) for own in nodes.values())
    assert (len(nodes["cell-worker"]), len(nodes["cell-pool-nodes"])) == (2, 3)
    budgets = await cluster.get("poddisruptionbudgets", "coordinator")
    assert len(budgets) == Counter(each["kind"] for each in rendered)["Deployment"]

    for account in await cluster.get("serviceaccounts", "coordinator"):
        who = f"--as=system:serviceaccount:coordinator:{account['metadata']['name']}"
        asked = await cluster.kubectl(
            "auth", "can-i", "get", "secrets", "-ncoordinator", who, check=False
        )
        assert asked.stdout.strip() == "no"

    capable = deepcopy(sandbox("capable", "chart"))
    capable["spec"]["containers"][0]["securityContext"]["capabilities"]["add"] = ["NET_ADMIN"]
    refused = await cluster.apply([capable], "coordinator", check=False)
    assert 'forbidden: violates PodSecurity "restricted' in refused.stderr


@pytest.mark.parametrize("layout", ["dedicated", "shared"])
async def test_the_scheduler_fits_as_many_sandboxes_as_the_plan_says(cluster, layout):
    await cluster.kubectl("delete", "daemonsets", "--all", "-A")  # each would take a slot
    await cluster.add_namespace(layout)
    await cluster.add_nodes(layout, NODES, SLOTS)
    pool = {"placement": "workspace", "replicas": REPLICAS, "autoscaling": {"enabled": False}}
    values = {part: {"enabled": False} for part in ("worker", "api", "credentials")}
    offered = fit = 0

    while fit == offered:
        offered += BATCH
        names = [f"box-{number}" for number in range(offered - BATCH, offered)]
        if layout == "dedicated":
            served = [{"workspace": "default", "sandbox": name} for name in names]
            pool = {"placement": "dedicated", "sandboxes": served}
        own = {"pools": {"own": pool | {"secret": "own", "nodeSelector": {"group": layout}}}}
        await cluster.apply(await render(values | own, example_pools=False), layout)
        supervisors = offered if layout == "dedicated" else REPLICAS
        await cluster.scheduled_pods(layout, supervisors + offered - BATCH)
        await cluster.apply([sandbox(name, layout) for name in names], layout)
        pods = await cluster.scheduled_pods(layout, supervisors + offered)
        placed = Counter(p["metadata"]["labels"][ROLE] for p in pods if "nodeName" in p["spec"])
        fit = min(placed["sandbox"], placed["supervisor"] if layout == "dedicated" else offered)

    print(f"{layout}: {fit} sandboxes and {placed['supervisor']} supervisors on {NODES} nodes")
    sizes = "--nodes", NODES, "--max-pods", SLOTS, "--reserved", 0, "--replicas", REPLICAS
    assert placed.total() == NODES * SLOTS
    assert fit == coordinator_json("plan", *sizes)[layout]
