"""A real Kubernetes control plane on loopback. Its nodes are declared, so no container runs."""

import json
import secrets

from cryptography.hazmat.primitives import serialization

from coordinator.dev.local.processes import HOST, ProcessGroup, free_ports
from coordinator.proxy import certificates
from tests.deploy.tools import find, run
from tests.real.conftest import until

CONTROLLERS = (
    "deployment,replicaset,daemonset,disruption,serviceaccount,job,namespace,garbagecollector"
)
UNTHROTTLED = "--kube-api-qps=2000", "--kube-api-burst=2000"


class KubernetesCluster:
    def __init__(self, folder):
        self.network = f"127.{100 + secrets.randbelow(100)}"
        """Services and pods have loopback addresses in it, so that their fixed ports are free."""
        self.folder, self.processes, self.config = (
            folder,
            ProcessGroup(folder / "logs"),
            folder / "kubeconfig",
        )

    async def start(self, has_scheduler=True):
        folder, token, (client, peer, port) = self.folder, secrets.token_hex(), free_ports(3)
        store, peers = f"http://{HOST}:{client}", f"http://{HOST}:{peer}"
        await self._start(
            *("etcd", f"--data-dir={folder / 'etcd'}", "--unsafe-no-fsync"),
            *(f"--listen-client-urls={store}", f"--advertise-client-urls={store}"),
            *(f"--listen-peer-urls={peers}", f"--initial-advertise-peer-urls={peers}"),
            f"--initial-cluster=default={peers}",
        )
        plain = serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption()
        (key := folder / "key").write_bytes(
            certificates.new_key().private_bytes(certificates.PEM, *plain)
        )
        (folder / "tokens").write_text(f"{token},admin,admin,system:masters\n")
        await self._start(
            *("kube-apiserver", f"--etcd-servers={store}", f"--cert-dir={folder}"),
            *(f"--bind-address={HOST}", f"--advertise-address={HOST}", f"--secure-port={port}"),
            *(f"--service-account-key-file={key}", f"--service-account-signing-key-file={key}"),
            *("--service-account-issuer=test", f"--token-auth-file={folder / 'tokens'}"),
            *("--authorization-mode=RBAC", "--endpoint-reconciler-type=none"),
            f"--service-cluster-ip-range={self.network}.0.0/24",
            "--feature-gates=ImageVolume=true",
            "--disable-admission-plugins=TaintNodesByCondition",  # no kubelet would lift the taint
        )
        self.url = f"https://{HOST}:{port}"
        self.config.write_text(self.kubeconfig(token))

        async def ready():
            self.processes.require_running("etcd", "kube-apiserver")
            return not (await self.kubectl("get", "--raw=/readyz", check=False)).returncode

        await until(ready)
        joining = f"--kubeconfig={self.config}", "--leader-elect=false", "--secure-port=0"
        if has_scheduler:
            await self._start("kube-scheduler", *joining, *UNTHROTTLED)
        await self._start(
            "kube-controller-manager", *joining, *UNTHROTTLED, f"--controllers={CONTROLLERS}"
        )

    def kubeconfig(self, token):
        server = {"server": self.url, "certificate-authority": str(self.folder / "apiserver.crt")}
        settings = {
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        }
        return json.dumps(settings | {"current-context": "test"})

    async def _start(self, program, *arguments):
        self.processes.start(program, [await find(program), *arguments])

    async def kubectl(self, *arguments, **options):
        own = f"--kubeconfig={self.config}", f"--cache-dir={self.folder / 'cache'}"
        return await run("kubectl", *own, *arguments, **options)

    async def apply(self, objects, namespace="default", **options):
        """Apply objects strictly. A Pod Security warning about a pod's template is a failure
        too."""
        given = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
        strictly = "--server-side", "--force-conflicts", "--validate=strict", "--warnings-as-errors"
        return await self.kubectl(
            "apply", "-n", namespace, *strictly, "-f", "-", given=given, **options
        )

    async def get(self, kind, namespace="default"):
        return json.loads((await self.kubectl("get", kind, "-n", namespace, "-ojson")).stdout)[
            "items"
        ]

    async def add_namespace(self, name):
        labels = {
            f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")
        }
        metadata = {"name": name, "labels": labels}
        await self.apply([{"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}])
        await until(lambda: self.get("serviceaccounts", name))

    async def add_nodes(self, group, count, slots):
        """Declare nodes with so much CPU and memory that only the pod slots can run out."""
        room = {"pods": str(slots), "cpu": "1000", "memory": "4Ti"}
        nodes = []
        for n in range(count):
            name, zone = f"{group}-{n}", {"topology.kubernetes.io/zone": f"zone-{n % 3}"}
            metadata = {
                "name": name,
                "labels": {"group": group, "kubernetes.io/hostname": name, **zone},
            }
            status = {"capacity": room, "allocatable": room}
            nodes.append(
                {"apiVersion": "v1", "kind": "Node", "metadata": metadata, "status": status}
            )
        given = json.dumps({"apiVersion": "v1", "kind": "List", "items": nodes})
        await self.kubectl("create", "-f", "-", given=given)

    async def scheduled_pods(self, namespace, count):
        """Return the pods, once there are `count` and the scheduler has placed or refused each."""

        async def look():
            self.processes.require_running(*self.processes)
            pods = await self.get("pods", namespace)
            decided = all("nodeName" in p["spec"] or p["status"].get("conditions") for p in pods)
            return pods if decided and len(pods) == count else None

        return await until(look)
