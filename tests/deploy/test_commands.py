"""The commands of the chart, the example sandbox and the Compose file, run as plain processes."""

import asyncio
import json
import os
import re
import signal
import ssl
import sys
from ipaddress import ip_address
from itertools import count
from pathlib import Path

import httpx
import pytest
import yaml

from coordinator import Authority, Config, Operator, SigningKey
from coordinator.dev.demo.proxy.agent import Agent
from coordinator.dev.demo.proxy.upstream import NAME, Upstream
from coordinator.dev.local.processes import HOST, ProcessGroup, free_port, python, spawn
from coordinator.proxy.credentials import roots
from tests.deploy.tools import DEPLOY, render, run, sandbox_example
from tests.real.conftest import answers, coordinator_json, until
from tests.real.test_security import secured  # noqa: F401

pytestmark = [
    pytest.mark.deploy,
    pytest.mark.asyncio(loop_scope="module"),
    pytest.mark.timeout(900),
]

PLACEMENTS = {
    "acme": {"placement": "workspace"},
    "east": {"placement": "gateway-group", "group": "east"},
    "everyone": {"placement": "broker", "broker": "default", "accept_cross_workspace": True},
    "nodes": {"placement": "node"},
    "acme-dedicated": {"placement": "dedicated", "standby": True},
}
SANDBOX = "$(POD_NAME)"
"""An id that Kubernetes would expand, if the chart let it."""


class Kubelet:
    """Starts a pod's first container as a process, with its files, at a loopback address."""

    def __init__(self, folder, sources):
        self.folder, self.sources, self.processes = folder, sources, ProcessGroup(folder)
        self.addresses = (str(ip_address("127.88.0.1") + n) for n in count())

    def start(self, name, spec, address=None, **replacements):
        [container, *_] = [*spec.get("initContainers", ()), *spec["containers"]]
        root, address = self.folder / name, address or next(self.addresses)
        volumes = {volume["name"]: volume for volume in spec["volumes"]}
        for mount in container["volumeMounts"]:
            (place := Path(f"{root}{mount['mountPath']}")).mkdir(parents=True)
            volume = volumes[mount["name"]]
            for source in volume.get("projected", {}).get("sources", [volume]):
                named = source.get("configMap") or source.get("secret") or {}
                for file, data in self.sources.get(
                    named.get("name") or named.get("secretName"), {}
                ).items():
                    (place / file).write_text(data)
                    (place / file).chmod(volume.get("projected", named)["defaultMode"])
        fields = {"status.podIP": address, "metadata.name": name, "spec.nodeName": "node-1"}
        env = {}

        def expand(text):
            text = re.sub(r"\$\$|\$\((\w+)\)", lambda m: env.get(m[1], m[0]) if m[1] else "$", text)
            return replacements.get(text.partition("=")[0].lstrip("-"), text).replace(
                "=/", f"={root}/"
            )

        for variable in container["env"]:
            source = variable.get("valueFrom", {})
            if field := source.get("fieldRef"):
                env[variable["name"]] = fields[field["fieldPath"]]
            elif entry := source.get("configMapKeyRef"):
                env[variable["name"]] = self.sources[entry["name"]][entry["key"]]
            else:
                env[variable["name"]] = expand(variable["value"])
        command = python("coordinator", *map(expand, container["args"]))
        log = Path(f"{root}{container['workingDir']}") / "log"
        self.processes[name], _ = spawn(name, command, log, dies_with_parent=True, variables=env)
        return address

    async def ready(self, name, spec, address):
        [container] = spec["containers"]
        ports = {port["name"]: port["containerPort"] for port in container["ports"]}
        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            get = container[probe]["httpGet"]
            url = f"http://{address}:{ports[get['port']]}{get['path']}"
            await until(lambda url=url: self.processes.require_running(name) or answers(url, 200))


async def test_the_charts_pods_serve_the_example_sandbox_in_every_placement(secured, tmp_path):  # noqa: F811
    """With the example's values, on servers that demand TLS and enforce the printed ACLs."""
    folder, config = secured.folder, Config.load(secured.paths["authority"])
    upstream, service = Upstream(tmp_path / "upstream.pem"), SigningKey.generate()
    keys = {name: SigningKey.generate() for name in PLACEMENTS}
    roots.create(tmp_path / "ca")

    def secret(user, key, **more):
        files = {"ca.crt": "ca.crt", "tls.crt": f"{user}.crt", "tls.key": f"{user}.key"}
        files |= dict.fromkeys(("kafka-password", "redis-password"), f"{user}.password")
        files |= {"api.crt": "server.crt", "api.key": "server.key"} if user == "api" else {}
        read = {name: (folder / file).read_text() for name, file in files.items()}
        return {**read, "key.pem": key.to_pem().decode(), **more}

    lending = {"roots.json": (tmp_path / "ca" / "roots.json").read_text()}
    sources = {
        "coordinator-worker": secret("worker", config.key("cell")),
        "coordinator-api": secret("api", config.key("api")),
        "coordinator-credentials": secret(
            "auditor", service, **lending, **{n: f"of-{n}" for n in keys}
        ),
        **{
            f"pool-{name}": secret(
                f"replica.{name}", key, upstream=(tmp_path / "upstream.pem").read_text()
            )
            for name, key in keys.items()
        },
        "sandbox-trust": {"root_key": config.root_key},
    }
    bound = {
        "key": "API_TOKEN",
        "sandboxes": ["*"],
        "endpoints": [{"host": NAME, "port": upstream.port}],
    }
    providers = {name: bound | {"workspace": name, "file": "{workspace}"} for name in keys}
    redis = {
        "url": f"rediss://{HOST}:{secured.ports['redis']}/0",
        "cert_file": "tls.crt",
        "key_file": "tls.key",
    }
    values = {
        "listenOn": "$(POD_IP)",
        "config": {
            "root_key": config.root_key,
            "snapshot_keys": list(config.snapshot_keys),
            "kafka": {"bootstrap": f"{HOST}:{secured.ports['SASLTLS']}"},
            "redis": redis,
            "development": True,
        },
        "credentials": {
            "publicKey": str(service.public),
            "address": "127.88.1.1:8443",
            "settings": {"providers": providers | {"github": None}},
        },
        "poolDefaults": {"settings": {"aliases": {NAME: HOST}, "upstream_roots": "upstream"}},
        "pools": {
            "acme-dedicated": {"sandboxes": [{"workspace": "acme-dedicated", "sandbox": SANDBOX}]}
        },
    }
    rendered = await render(values)
    sources |= {each["metadata"]["name"]: each["data"] for each in rendered if "data" in each}
    pods = {
        each["metadata"]["name"]: each["spec"]["template"]["spec"]
        for each in rendered
        if each["kind"] in ("Deployment", "DaemonSet")
    }
    kubelet = Kubelet(tmp_path, sources)

    async def start(*names, suffix="", address=None):
        started = [
            (n + suffix, pods[n], kubelet.start(n + suffix, pods[n], address)) for n in names
        ]
        for each in started:
            await kubelet.ready(*each)

    declared = {
        "version": 1,
        "authorities": {
            "default": {
                "group": "east",
                "http": True,
                "keys": [str(config.key("authority").public)],
            }
        },
        "pools": {
            n: each | {"enrolment_keys": [str(keys[n].public)]} for n, each in PLACEMENTS.items()
        },
        "workspaces": {n: {"authority": "default", "namespace_uid": n, "pool": n} for n in keys},
    }
    (tmp_path / "cell.yaml").write_text(yaml.safe_dump(declared))
    endpoints = [{"host": NAME, "port": upstream.port, "protocol": "rest", "access": "read-only"}]
    policy = json.dumps({"version": 1, "network_policies": {"api": {"endpoints": endpoints}}})

    async def flows(agent):
        _, echoed = await agent.call("GET", upstream.url)
        answered = echoed and "headers" in echoed  # the echo of the secret itself is masked
        sent = answered and upstream.seen[-1]["headers"].get("authorization")
        return sent == f"Bearer of-{agent.workspace}"

    try:
        async with (
            upstream.running(),
            Operator.connect(secured.paths["operator"], timeout=60) as operator,
            Authority.connect(config, timeout=60) as authority,
        ):
            await start("cell-worker")
            await start("cell-credentials", address="127.88.1.1")
            await start("cell-api", address="127.88.1.2")
            await operator.apply(tmp_path / "cell.yaml")
            asking = "acl", "replica", "--file", tmp_path / "cell.yaml"
            for rights in coordinator_json(*asking, config=secured.paths["admin"]):
                await secured.grant(rights["user"], rights)
            await start(*(name for name in pods if "pool" in name))
            agents = {}
            for name in PLACEMENTS:
                key, agent = (
                    SigningKey.generate(),
                    Agent(name, free_port(), tmp_path / "ca" / roots.BUNDLE),
                )
                sources["box-runtime"] = {"key.pem": key.to_pem().decode()}
                own = {
                    "box": SANDBOX,
                    "workspace": f"--workspace={name}",
                    "proxy": f"--proxy={agent.proxy_port}",
                }
                address = kubelet.start(f"box-{name}", sandbox_example()[0]["spec"], **own)
                await authority.admit(
                    SANDBOX,
                    workspace=name,
                    node="node-1",
                    runtime_key=key.public,
                    runtime_address=f"{address}:7443",
                    policy=policy.encode(),
                )
                await until(lambda agent=agent: flows(agent))
                agents[name] = agent

            trust = ssl.create_default_context(cafile=folder / "ca.crt")
            trust.check_hostname = False  # the certificate is for the servers' address
            async with httpx.AsyncClient(verify=trust) as http:
                assert (await http.get("https://127.88.1.2:8420/readyz")).is_success

            # On SIGTERM it keeps its session until a successor has room, and only then exits.
            (old := kubelet.processes["cell-pool-acme"]).send(signal.SIGTERM)

            async def draining():
                return [r.name for r in await operator.replicas() if r.state == "draining"]

            assert await until(draining) == ["cell-pool-acme"]
            assert await flows(agents["acme"])
            await start("cell-pool-acme", suffix="-next")
            await until(lambda: not old.find())
            await until(lambda: flows(agents["acme"]))
            status = await authority.inspect(SANDBOX, workspace="acme")
            assert (status.owner, status.generation) == ("cell-pool-acme-next", "1")
        assert await secured.denials() == []
    finally:
        kubelet.processes.kill_all()


async def test_the_compose_files_services_govern_its_sandbox(tmp_path):
    from coordinator.dev.local.stack import Stack

    stack, processes, port = (
        Stack(tmp_path / "servers", dies_with_parent=True),
        ProcessGroup(tmp_path),
        free_port(),
    )
    file = DEPLOY / "compose" / "compose.yaml"
    text = (
        await run("docker-compose", "-f", file, "--profile=tools", "config", "--format=json")
    ).stdout
    path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}

    def start(name):
        service, [volume, *_] = services[name], services[name]["volumes"]
        folder = tmp_path / volume.get("volume", {}).get("subpath", "")
        command = [*(service.get("entrypoint") or ["coordinator"]), *(service.get("command") or [])]
        variables = service["environment"] | path
        processes[name], child = spawn(
            name, command, folder / f"{name}.log", dies_with_parent=True, variables=variables
        )
        return child

    async def finish(name):
        assert await asyncio.to_thread(start(name).wait) == 0, processes[name].log_tail()

    try:
        await stack.start_servers()
        for old, new in {
            "kafka:9092": stack.address("kafka"),
            "redis:6379": stack.address("redis"),
            **dict.fromkeys(("0.0.0.0:", "credentials:8443", "runtime:7443"), None),
            '"/setup.sh"': json.dumps(str(file.with_name("setup.sh"))),
            ":3128": f":{port}",
            "$$": "$",
        }.items():
            text = text.replace(old, new or f"127.88.2.1:{old.partition(':')[2]}")
        services = json.loads(text)["services"]
        for _ in range(2):
            await finish("setup")
        for name in ("worker", "api", "credentials", "supervisor", "runtime"):
            start(name)
            assert len([*(tmp_path / name).rglob("*.pem")]) == 1 + (name == "credentials")
        start("usage")
        await finish("admit")
        await until(lambda: "counting usage from" in processes["usage"].output())
        await until(lambda: answers("http://127.88.2.1:8420/readyz", 200))
        agent = Agent("default", port, tmp_path / "trust" / "bundle.pem")

        async def denied():
            """A host that the policy does not name is never looked up."""
            _, answer = await agent.call("GET", "http://elsewhere.test/")
            return answer["detail"] == "no endpoint allows elsewhere.test:80"

        await until(denied)
    finally:
        processes.kill_all()
        stack.down(0)
