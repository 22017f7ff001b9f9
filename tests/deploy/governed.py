"""The chart, installed with its bootstrap and its controller on a real API server."""

import asyncio
import base64
import json
import uuid
from contextlib import AsyncExitStack, asynccontextmanager
from copy import deepcopy
from http import HTTPStatus

import yaml

from coordinator import Config, SigningKey
from coordinator.controller import names
from coordinator.controller.api_server import ApiServer, ignoring
from coordinator.controller.objects import Sandbox, SandboxSession
from coordinator.dev import bundle
from coordinator.dev.demo.proxy.upstream import NAME, Upstream
from coordinator.dev.local.processes import HOST
from coordinator.files import write_durably
from coordinator.replay.follower import Follower
from coordinator.tasks import background
from coordinator.transport.connection import connect
from tests.deploy import tools
from tests.deploy.cluster import KubernetesCluster
from tests.deploy.kubelet import Kubelet
from tests.real.conftest import until

GUIDE = tools.DEPLOY / "kubernetes"
NAMESPACE, POLICY, SANDBOX = yaml.safe_load_all((GUIDE / "agent.yaml").read_text())


class Governed:
    def __init__(self, folder, stack):
        self.folder, self.stack, self.prefix = folder, stack, f"k{uuid.uuid4().hex[:8]}"
        for name in ("cluster", "pods", "spiffe"):
            (folder / name).mkdir()
        self.cluster, self.upstream = KubernetesCluster(folder / "cluster"), Upstream(folder / "ca")
        self.kubectl, self.on_change = self.cluster.kubectl, lambda row: None

    @asynccontextmanager
    async def running(self, has_their_controller, runs=lambda pod: True, **values):
        cluster, volumes = (
            self.cluster,
            {"image": self.folder / "bundle", "csi": self.folder / "spiffe"},
        )
        async with AsyncExitStack() as exits:
            exits.callback(cluster.processes.kill_all)
            source, *_ = await asyncio.gather(
                asyncio.to_thread(tools.agent_sandbox_source),
                asyncio.to_thread(bundle.build, volumes["image"]),
                cluster.start(has_scheduler=False),
            )
            await self.kubectl("create", "-f", source / "k8s" / "crds")
            await self.kubectl("wait", "--for=condition=Established", "crd", "--all")
            if has_their_controller:
                await self._start_their_controller()
            self.api = await exits.enter_async_context(ApiServer.connect(cluster.config))
            self.kubelet = Kubelet(cluster, self.api, self.folder / "pods", volumes, runs)
            await exits.enter_async_context(background(self.kubelet.run()))
            await exits.enter_async_context(self.upstream.running())
            await cluster.add_namespace("coordinator")
            await self.kubectl(
                *("create", "secret", "generic", "pool-shared", "-ncoordinator"),
                f"--from-file=upstream={self.folder / 'ca'}",
            )
            self.values = self._values(values)
            await self.helm("install")
            try:
                await self._follow_the_log(exits)
                await until(lambda: self.state.replicas)
                await self.controller_listens()
                yield self
            except BaseException:
                for pod in self.kubelet.pods.values():
                    print(f"== {pod.folder.name}\n{pod.log()[-3000:]}")
                raise
            logs = "".join(pod.log() for pod in self.kubelet.pods.values())
            assert "Traceback" not in logs
            assert "is forbidden: User" not in logs

    async def _start_their_controller(self):
        program = await asyncio.to_thread(tools.agent_sandbox_controller)
        no_ports = "--metrics-bind-address=0", "--health-probe-bind-address=0"
        given = f"--kubeconfig={self.cluster.config}", "--leader-elect=false", "--extensions"
        self.cluster.processes.start("agent-sandbox", [str(program), *given, *no_ports])

    def _values(self, more):
        servers = {
            "kafka": {"bootstrap": self.stack.address("kafka"), "prefix": self.prefix},
            "redis": {"url": f"redis://{self.stack.address('redis')}", "prefix": self.prefix},
        }
        settings = {"aliases": {NAME: HOST}, "upstream_roots": "upstream"}
        parts = {name: {"replicas": 1} for name in ("worker", "api", "credentials", "controller")}
        own = {
            **parts,
            "listenOn": "[$(POD_IP)]",
            "config": servers | {"development": True, "timing": {"activation_ms": 20_000}},
            "bootstrap": {"replication": 1},
            "pools": {"shared": {"replicas": 1, "secret": "pool-shared", "settings": settings}},
        }
        return tools.merged(own, more)

    async def helm(self, verb, **changes):
        self.values = tools.merged(self.values, changes)
        into = f"--kubeconfig={self.cluster.config}", "--namespace=coordinator"
        files = "--values", GUIDE / "values.yaml", "--values", "-"
        chart, given = tools.DEPLOY / "chart", json.dumps(self.values)
        assert (
            await tools.run("helm", verb, "cell", chart, *into, *files, given=given)
        ).stderr == ""

    async def _follow_the_log(self, exits):
        public = await until(
            lambda: self.read("/api/v1/namespaces/coordinator/configmaps/cell-public")
        )
        stored = await self.read("/api/v1/namespaces/coordinator/secrets/cell-controller-key")
        write_durably(key := self.folder / "key.pem", base64.b64decode(stored["data"]["key.pem"]))
        self.key = SigningKey.from_pem(key.read_bytes())
        known = {"version": 1, "root_key": public["data"]["root_key"], "keys": {"authority": key}}
        self.config = Config.model_validate(self.values["config"] | known)
        self._follower = Follower(
            await exits.enter_async_context(connect(self.config)), self._on_batch
        )
        await exits.enter_async_context(background(self._follower.run()))

    def _on_batch(self, chain, _):
        for row in filter(None, map(chain.state.sandboxes.get, chain.touched.sandboxes)):
            self.on_change(row)

    @property
    def state(self):
        return self._follower.chain.state

    async def read(self, path):
        with ignoring(HTTPStatus.NOT_FOUND):
            return await self.kubelet.call("GET", path)
        return None

    @property
    def controller(self):
        return self.kubelet.named("cell-controller")

    async def controller_listens(self, times=1):
        await until(
            lambda: self.controller and self.controller.log().count("listening on") >= times
        )

    @asynccontextmanager
    async def controller_killed(self):
        """It is down during the block, and listens again afterwards."""
        starts, child = (
            self.controller.log().count("listening on"),
            self.controller.children["controller"],
        )
        self.kubelet.held.add("controller")
        child.kill()
        await until(lambda: child.returncode)
        yield
        self.kubelet.held.clear()
        await self.controller_listens(starts + 1)

    async def add_namespace(self, name, mode="run"):
        """Return its UID."""
        labels = NAMESPACE["metadata"]["labels"] | {names.RUNTIME: mode}
        metadata = {"name": name, "labels": {key: value for key, value in labels.items() if value}}
        made = await self.kubelet.call("POST", "/api/v1/namespaces", {"metadata": metadata})
        await until(lambda: self.read(f"/api/v1/namespaces/{name}/serviceaccounts/default"))
        return made["metadata"]["uid"]

    async def set_policy(self, namespace, name="reader", binaries=True, **changes):
        policy = deepcopy(POLICY) | {"metadata": {"name": name}}
        entry = policy["spec"]["network_policies"]["example"]
        entry["endpoints"][0] |= {"host": NAME, "port": self.upstream.port, **changes}
        if not binaries:
            del entry["binaries"]
        await self.cluster.apply([policy], namespace)

    def sandbox(self, name, labels=None, annotations=None):
        """Return the guide's Sandbox, with a shell for its agent."""
        made = deepcopy(SANDBOX)
        labels = made["metadata"]["labels"] | (labels or {})
        made["metadata"] = {"name": name, "labels": labels, "annotations": annotations or {}}
        [agent] = made["spec"]["podTemplate"]["spec"]["containers"]
        agent |= {"command": ["sh"], "args": [], "stdin": True}
        return made

    async def change(self, namespace, name, **spec):
        await self.kubelet.call("PATCH", Sandbox.path(namespace, name), {"spec": spec})

    async def session(self, namespace, name, **wanted):
        """Wait until its SandboxSession says so."""
        seen = None

        async def look():
            nonlocal seen
            seen = (await self.read(SandboxSession.path(namespace, name)) or {}).get("status", {})
            return all(seen.get(key) == value for key, value in wanted.items()) and seen

        try:
            return await until(look)
        except AssertionError:
            raise AssertionError(f"{name} is {seen}, and not {wanted}") from None

    def row(self, session):
        return self.state.sandboxes[session["workspace"], session["sandbox"]]

    async def agent(self, name):
        def started():
            pod = self.kubelet.named(name)
            return pod and "agent" in pod.children and pod

        return await until(started)

    async def curl(self, name, method="GET"):
        """Return the status that the sandbox's agent gets."""
        secret = '-H "Authorization: Bearer ${API_TOKEN:-none}"'
        asking = (
            f"curl -s -o /dev/null -w '%{{http_code}}' -X {method} {secret} {self.upstream.url}"
        )
        return int(await (await self.agent(name)).shell(asking))

    async def events(self, namespace, name):
        found = await self.read(f"/api/v1/namespaces/{namespace}/events")
        about = (each for each in found["items"] if each["involvedObject"]["name"] == name)
        return [
            e["message"] for e in about if e["source"].get("component") == "sandbox-coordinator"
        ]
