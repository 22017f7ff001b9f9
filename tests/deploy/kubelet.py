"""Do for every pod of a real API server what a kubelet does, with processes for containers.

A pod gets a loopback address, or its Service's. A path under a mount is rewritten to a folder.
"""

import asyncio
import base64
import json
import re
import signal
import subprocess
from contextlib import suppress
from http import HTTPStatus
from itertools import count

from coordinator.controller.api_server import ApiError, ignoring
from coordinator.controller.informer import Informer
from coordinator.controller.objects import Pod
from coordinator.dev.local.processes import ProcessGroup, python, spawn
from coordinator.files import write_durably
from coordinator.proxy.policy.hosts import Destination
from coordinator.tasks import background

POLL_S = 0.05
RESTART_S = 0.2


class Absent(Exception):
    """A Secret or a ConfigMap that the pod needs does not exist yet."""


class Kubelet:
    def __init__(self, cluster, api, folder, volumes, runs=lambda pod: True):
        """`volumes` has the folder for the `image` and the `csi` kinds of volume."""
        self.cluster, self.api, self.folder, self.volumes = cluster, api, folder, volumes
        self.processes, self.pods, self._runs = ProcessGroup(folder), {}, runs
        self.informer, self.held, self.next_address = Informer(api, Pod), set(), None
        self._addresses = (f"{cluster.network}.{1 + n // 250}.{1 + n % 250}" for n in count())

    async def run(self):
        def on_change(pod):
            if pod.metadata.uid not in self.pods and self._runs(pod):
                self.pods[pod.metadata.uid] = running = RunningPod(self, pod.metadata)
                group.create_task(running.run())

        try:
            async with asyncio.TaskGroup() as group:
                self.informer.on_change = on_change
                await self.informer.run()
        finally:
            self.processes.kill_all()

    def named(self, start):
        """Return the newest running pod whose name starts so."""
        found = [p for p in self.pods.values() if p.name.startswith(start) and p.children]
        return found[-1] if found and not found[-1].has_gone else None

    async def call(self, method, path, body=None):
        return json.loads(await self.api.call(method, path, body))

    async def address_for(self, pod):
        services = await self.call("GET", f"/api/v1/namespaces/{pod['namespace']}/services")
        for spec in (each["spec"] for each in services["items"] if "selector" in each["spec"]):
            taken = (getattr(p, "address", None) for p in self.pods.values() if not p.has_gone)
            if spec["selector"].items() <= pod["labels"].items() and spec["clusterIP"] not in taken:
                return spec["clusterIP"]
        chosen, self.next_address = self.next_address, None
        return chosen or next(self._addresses)

    async def with_services_resolved(self, text):
        for name, namespace in re.findall(r"([a-z-]+)\.([a-z-]+)\.svc", text):
            found = await self.call("GET", f"/api/v1/namespaces/{namespace}/services/{name}")
            text = text.replace(f"{name}.{namespace}.svc", found["spec"]["clusterIP"])
        return text

    async def token(self, pod, audiences=()):
        own = pod["metadata"]
        bound = {"apiVersion": "v1", "kind": "Pod", "name": own["name"], "uid": own["uid"]}
        account = f"{own['namespace']}/serviceaccounts/{pod['spec']['serviceAccountName']}"
        asked = {"spec": {"audiences": [*audiences], "boundObjectRef": bound}}
        answer = await self.call("POST", f"/api/v1/namespaces/{account}/token", asked)
        return answer["status"]["token"]


class RunningPod:
    def __init__(self, kubelet, metadata):
        self.kubelet, self.name, self.uid = kubelet, metadata.name, metadata.uid
        self.path, self.namespace = Pod.path(metadata.namespace, metadata.name), metadata.namespace
        self.folder, self.children, self.has_gone = (
            kubelet.folder / f"{self.name}-{self.uid[:8]}",
            {},
            False,
        )

    async def run(self):
        with ignoring(HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT):
            self.pod = await self.kubelet.call("GET", self.path)
            binding = {"metadata": {"name": self.name, "uid": self.uid}, "target": {"name": "node"}}
            await self.kubelet.call("POST", f"{self.path}/binding", binding)
            async with background(self._start_containers()):
                while (now := self.kubelet.informer.by_uid.get(self.uid)) and (
                    now.metadata.deletion_timestamp is None
                ):
                    await asyncio.sleep(POLL_S)
            for child in reversed(self.children.values()):
                child.send_signal(signal.SIGTERM)
                while child.poll() is None:
                    await asyncio.sleep(POLL_S)
            at_once = {"gracePeriodSeconds": 0, "preconditions": {"uid": self.uid}}
            await self.kubelet.call("DELETE", self.path, at_once)
        self.has_gone = True

    def log(self):
        return "".join(each.read_text() for each in self.folder.glob("*/log"))

    async def shell(self, command):
        """Give a command to an agent that is a shell, as `kubectl attach` would."""
        child = self.children["agent"]
        child.stdin.write(f'({command}) </dev/null 2>&1; echo; echo "status $?"\n'.encode())
        child.stdin.flush()
        lines = []
        async with asyncio.timeout(60):
            while not (line := await asyncio.to_thread(child.stdout.readline)).startswith(
                b"status"
            ):
                assert line, self.log()
                lines.append(line.decode())
        return "".join(lines).strip()

    async def write_volumes(self):
        for volume in self.pod["spec"].get("volumes", ()):
            (place := self.folder / "volumes" / volume["name"]).parent.mkdir(
                parents=True, exist_ok=True
            )
            if kind := next((each for each in ("image", "csi") if each in volume), None):
                with suppress(FileExistsError):
                    place.symlink_to(self.kubelet.volumes[kind])
                continue
            place.mkdir(exist_ok=True)
            if volume["name"].startswith("kube-api-access"):
                token = await self.kubelet.token(self.pod)
                (self.folder / "kubeconfig").write_text(self.kubelet.cluster.kubeconfig(token))
                continue
            for source in volume.get("projected", {}).get("sources", ()):
                for name, data in (await self._files(source)).items():
                    write_durably(place / name, data)

    async def _files(self, source):
        if token := source.get("serviceAccountToken"):
            return {
                token["path"]: (await self.kubelet.token(self.pod, [token["audience"]])).encode()
            }
        [(kind, named)] = source.items()
        try:
            path = f"/api/v1/namespaces/{self.namespace}/{kind.lower()}s/{named['name']}"
            data = (await self.kubelet.call("GET", path))["data"]
        except ApiError:
            if named.get("optional"):
                return {}
            raise Absent from None
        if kind == "secret":
            return {name: base64.b64decode(text) for name, text in data.items()}
        resolve = self.kubelet.with_services_resolved
        return {name: (await resolve(text)).encode() for name, text in data.items()}

    async def _start_containers(self):
        spec = self.pod["spec"]
        self.address = await self.kubelet.address_for(self.pod["metadata"])
        containers, commands = [*spec.get("initContainers", ()), *spec["containers"]], None
        while commands is None:
            try:
                await self.write_volumes()
                commands = [await self._command(each) for each in containers]
            except Absent:
                await asyncio.sleep(RESTART_S)
        await self._report(podIP=self.address, podIPs=[{"ip": self.address}])
        async with asyncio.TaskGroup() as group:
            for container, (command, variables, expand) in zip(containers, commands, strict=True):
                group.create_task(self._keep_running(container, command, variables))
                probe = container.get("startupProbe", {}).get("exec", {"command": ["true"]})
                while subprocess.run([*map(expand, probe["command"])]).returncode:
                    await asyncio.sleep(POLL_S)
            await self._report(phase="Running", conditions=[{"type": "Ready", "status": "True"}])

    async def _report(self, **status):
        changes = {"metadata": {"uid": self.uid}, "status": status}
        await self.kubelet.call("PATCH", f"{self.path}/status", changes)

    async def _command(self, container):
        mounts = {
            m["mountPath"]: self.folder / "volumes" / m["name"]
            for m in container.get("volumeMounts", ())
        }
        fields = {"status.podIP": self.address, "metadata.name": self.name, "spec.nodeName": "node"}
        variables = {}

        def expand(text):
            text = re.sub(r"\$\((\w+)\)", lambda m: variables.get(m[1], m[0]), text)
            text = re.sub(r"(?<![^=])/[^/]+", lambda m: str(mounts.get(m[0], m[0])), text)
            return text.replace("127.0.0.1:3128", str(Destination(self.address, 3128)))

        for variable in container.get("env", ()):
            source = variable.get("valueFrom", {})
            if field := source.get("fieldRef"):
                variables[variable["name"]] = fields[field["fieldPath"]]
            elif entry := source.get("configMapKeyRef"):
                files = await self._files({"configMap": entry})
                variables[variable["name"]] = files[entry["key"]].decode()
            else:
                variables[variable["name"]] = expand(variable["value"])
        words = [*map(expand, (*container.get("command", ()), *container.get("args", ())))]
        if "command" not in container:
            words = python("coordinator", *words)
        if container["name"] in ("controller", "bootstrap"):
            words.append(f"--kubeconfig={self.folder / 'kubeconfig'}")
        own = self.folder / container["name"]
        own.mkdir(parents=True, exist_ok=True)
        if workdir := mounts.get(container.get("workingDir")):
            words = ["env", "-C", str(workdir), *words]
        return words, variables, expand

    async def _keep_running(self, container, command, variables):
        name, kubelet = container["name"], self.kubelet
        policy = container.get("restartPolicy") or self.pod["spec"]["restartPolicy"]
        pipes = (
            {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE} if container.get("stdin") else {}
        )
        while True:
            while name in kubelet.held:
                await asyncio.sleep(POLL_S)
            kubelet.processes[f"{self.uid}-{name}"], self.children[name] = spawn(
                name,
                command,
                self.folder / name / "log",
                dies_with_parent=True,
                variables=variables,
                **pipes,
            )
            while (status := self.children[name].poll()) is None:
                await asyncio.sleep(POLL_S)
            if policy == "Never" or (policy == "OnFailure" and status == 0):
                return await self._report(phase="Failed" if status else "Succeeded")
            await asyncio.sleep(RESTART_S)
